//! `leat verify`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use leat_apiserver::store::Store;
use leat_channel::{ChannelFolders, Inspection};
use leat_event::Printable;
use leat_platform::Folder;

use crate::data_folder::{FORMAT_VERSION, RESOURCES};
use crate::serve::DEFAULT_DATA_DIR;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A data folder that no server is using, or a copy of one
    #[arg(long, env = "LEAT_DATA_DIR", value_name = "PATH", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
}

/// What a check has found in the resources, or in one channel.
#[derive(Debug, serde::Serialize)]
pub struct Part {
    pub name: String,
    summary: String,
    #[serde(skip)]
    pub is_readable: bool,
    pub problems: Vec<String>,
}

pub fn run(Options { data_dir }: Options) -> anyhow::Result<()> {
    ensure!(
        Folder::is_marked(&data_dir),
        "{} is no data folder, or has lost its format.json; pass --data-dir",
        data_dir.display()
    );
    let parts = check(&data_dir)?;
    print(&parts)?;
    let problems: usize = parts.iter().map(|part| part.problems.len()).sum();
    ensure!(problems == 0, "{problems} problem(s); docs/deploying.md says what to do about each");
    Ok(writeln!(io::stdout(), "Nothing is damaged.")?)
}

pub fn check(data_dir: &Path) -> anyhow::Result<Vec<Part>> {
    let (_lock, mut parts) = (Folder::open(data_dir, FORMAT_VERSION)?, Vec::new());
    let mut report = |name: &str, summary: Result<String, &str>, problems: Vec<String>| {
        let is_readable = summary.is_ok();
        parts.push(Part {
            name: name.into(),
            summary: summary.unwrap_or_else(Into::into),
            is_readable,
            problems,
        });
    };
    match Store::verify(&data_dir.join(RESOURCES)) {
        Ok(0) => report(RESOURCES, Err("none"), vec!["even the default namespace is missing; restore a backup, or apply the manifests again".into()]),
        Ok(count) => report(RESOURCES, Ok(count.to_string()), Vec::new()),
        Err(cause) => report(RESOURCES, Err("unreadable"), vec![format!("{cause}; restore a backup")]),
    }
    let folders = ChannelFolders::new(data_dir);
    for folder in folders.missing().context("cannot list the channels; check the permissions")? {
        let problem = "its folder is missing, with all its events and dead letters";
        report(
            &folder.strip_prefix(data_dir)?.to_string_lossy(),
            Ok("missing".into()),
            vec![problem.into()],
        );
    }
    for (folder, inspection) in folders.verify()? {
        let name = folder.strip_prefix(data_dir)?.to_string_lossy();
        match inspection {
            Ok(Inspection { events, dead_letters, subscribers, problems }) => {
                let summary = format!(
                    "{events} event(s), {dead_letters} dead letter(s), {subscribers} subscriber(s)"
                );
                report(&name, Ok(summary), problems);
            }
            Err(why) => report(&name, Err("unreadable"), vec![why.to_string()]),
        }
    }
    Ok(parts)
}

pub fn print(parts: &[Part]) -> io::Result<()> {
    for Part { name, summary, problems, .. } in parts {
        writeln!(io::stdout(), "{}: {summary}", Printable(name))?;
        problems
            .iter()
            .try_for_each(|problem| writeln!(io::stdout(), "  problem: {}", Printable(problem)))?;
    }
    Ok(())
}
