//! Runs a command as a process of this machine.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use super::environment::Environment;
use super::{Group, Launch, Runner};
use crate::program::Container;
use crate::source::Snapshot;

const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// What the programs reach directly, and not through Leat's proxy.
const NO_PROXY: &str = "localhost,.localhost,127.0.0.1,::1";

pub(crate) struct Processes {
    /// The URL of the proxy that knows the cluster names.
    pub proxy: String,
    pub snapshot: Option<Snapshot>,
}

impl Processes {
    /// A path within the program's code leads to the copy.
    fn relocate(&self, path: &str) -> PathBuf {
        self.snapshot
            .as_ref()
            .and_then(|snapshot| snapshot.relocate(Path::new(path)))
            .unwrap_or_else(|| path.into())
    }

    fn folder_of(&self, container: &Container) -> Option<PathBuf> {
        let given =
            container.working_dir.as_ref().and_then(|folder| std::path::absolute(folder).ok());
        let given = given.map(|folder| self.relocate(&folder.to_string_lossy()));
        given.or_else(|| Some(self.snapshot.as_ref()?.copy.clone()))
    }
}

impl Runner for Processes {
    fn start(&self, launch: &Launch, container: &Container) -> io::Result<Group> {
        let environment = Environment::of(launch, container);
        if let Some(folder) = self.folder_of(container).filter(|folder| !folder.is_dir()) {
            return Err(io::Error::other(format!("its workingDir {folder:?} is no folder")));
        }
        for mount in &container.mounts {
            launch.scratch.volume(mount, |variable| environment.value_of(variable, launch))?;
        }
        let words: Vec<_> = container
            .command
            .iter()
            .chain(&container.args)
            .map(|word| environment.expand(word))
            .collect();
        Group::spawn(self.beside(launch, container, &words), &[]).map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot run {:?}: {cause}", container.command[0]))
        })
    }

    fn beside(&self, launch: &Launch, container: &Container, words: &[String]) -> Command {
        let (name, arguments) =
            words.split_first().map_or(("", words), |(name, rest)| (name, rest));
        let folder = self.folder_of(container);
        let mut command = Command::new(match &folder {
            Some(folder) if name.contains('/') => folder.join(self.relocate(name)),
            _ => PathBuf::from(name),
        });
        // The process inherits only `PATH` and `HOME` from Leat, which it needs to find programs
        // and their files.
        command.env_clear().env("PATH", search_path());
        command.envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
        let own = Environment::of(launch, container).0;
        if !own.keys().any(|name| name.eq_ignore_ascii_case("http_proxy")) {
            command.envs([
                ("http_proxy", &*self.proxy),
                ("HTTP_PROXY", &self.proxy),
                ("no_proxy", NO_PROXY),
                ("NO_PROXY", NO_PROXY),
            ]);
        }
        command.args(arguments.iter().map(|word| self.relocate(word))).envs(own);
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
