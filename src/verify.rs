//! `leat verify`.

use std::io::{self, Write};
use std::path::PathBuf;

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

pub fn run(Options { data_dir }: Options) -> anyhow::Result<()> {
    ensure!(
        Folder::is_marked(&data_dir),
        "{} is no data folder, or has lost its format.json; pass --data-dir",
        data_dir.display()
    );
    let (_lock, mut problems) = (Folder::open(&data_dir, FORMAT_VERSION)?, 0);
    let mut report = |part: &str, summary: String, found: Vec<String>| {
        problems += found.len();
        writeln!(io::stdout(), "{}: {summary}", Printable(part))?;
        found
            .iter()
            .try_for_each(|problem| writeln!(io::stdout(), "  problem: {}", Printable(problem)))
    };
    match Store::verify(&data_dir.join(RESOURCES)) {
        Ok(0) => report(RESOURCES, "none".into(), vec!["even the default namespace is missing; restore a backup, or apply the manifests again".into()]),
        Ok(count) => report(RESOURCES, count.to_string(), Vec::new()),
        Err(cause) => report(RESOURCES, "unreadable".into(), vec![format!("{cause}; restore a backup")]),
    }?;
    let folders = ChannelFolders::new(&data_dir);
    let unlisted = "cannot list the channels; check the permissions";
    for folder in folders.missing().context(unlisted)? {
        let problem = "its folder is missing, with all its events and dead letters";
        let name = folder.strip_prefix(&data_dir)?.to_string_lossy();
        report(&name, "missing".into(), vec![problem.into()])?;
    }
    for (folder, inspection) in folders.verify()? {
        let name = folder.strip_prefix(&data_dir)?.to_string_lossy();
        match inspection {
            Ok(Inspection { events, dead_letters, subscribers, problems }) => {
                let summary = format!(
                    "{events} event(s), {dead_letters} dead letter(s), {subscribers} subscriber(s)"
                );
                report(&name, summary, problems)?;
            }
            Err(why) => report(&name, "unreadable".into(), vec![why.to_string()])?,
        }
    }
    ensure!(problems == 0, "{problems} problem(s); docs/deploying.md says what to do about each");
    Ok(writeln!(io::stdout(), "Nothing is damaged.")?)
}
