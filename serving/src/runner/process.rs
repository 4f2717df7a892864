//! Runs a command as a process of this machine.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::environment::Environment;
use super::{Group, Holder, Launch, Runner};

const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(crate) struct Processes;

impl Runner for Processes {
    fn start(&self, launch: &Launch) -> io::Result<Group> {
        let (program, environment) = (&launch.program, Environment::of(launch));
        if let Some(folder) =
            program.working_dir.as_ref().filter(|folder| !Path::new(folder).is_dir())
        {
            return Err(io::Error::other(format!("its workingDir {folder:?} is no folder")));
        }
        let words: Vec<_> = program
            .command
            .iter()
            .chain(&program.args)
            .map(|word| environment.expand(word))
            .collect();
        Group::spawn(self.beside(launch, &words), &[]).map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot run {:?}: {cause}", program.command[0]))
        })
    }

    fn holder(&self, _: &Launch, group: &Group) -> Holder {
        Holder::Processes(group.family())
    }

    fn beside(&self, launch: &Launch, words: &[String]) -> Command {
        let (name, arguments) =
            words.split_first().map_or(("", words), |(name, rest)| (name, rest));
        let folder =
            launch.program.working_dir.as_ref().and_then(|folder| std::path::absolute(folder).ok());
        let mut command = Command::new(match &folder {
            Some(folder) if name.contains('/') => folder.join(name),
            _ => PathBuf::from(name),
        });
        // The process inherits only `PATH` and `HOME` from Leat, which it needs to find programs
        // and their files.
        command.env_clear().env("PATH", search_path());
        command.envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        command.args(arguments).envs(Environment::of(launch).0);
        folder.map(|folder| command.current_dir(folder));
        command
    }
}

/// Returns `PATH` with Leat's own folder added last, so that `leat listen` can be a Service however
/// Leat was started.
fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or(USUAL_PATH.into());
    if let Some(leat_folder) = std::env::current_exe().ok().as_deref().and_then(Path::parent) {
        path.extend([":".as_ref(), leat_folder.as_os_str()]);
    }
    path
}
