use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use serde_json::json;

use super::{ConnectOptions, full_name, load};
use crate::validate;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A file, a folder (read recursively), or - for standard input; may be repeated
    #[arg(short = 'f', long, required = true, value_name = "PATH")]
    filename: Vec<PathBuf>,
    /// Have the server check everything, and store nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connect: ConnectOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.connect.connect().await?;
    let mut manifests = load(&options.filename, &options.connect, &client);
    manifests.admit();
    validate::report(&manifests.diagnostics)?;
    ensure!(!manifests.documents.is_empty(), "there is nothing to apply");
    let documents: Vec<_> = manifests.documents.iter().map(|document| &document.value).collect();
    let request = json!({"documents": documents, "dryRun": options.dry_run});
    let answer = client.json(client.operation("apply")?.json(&request)).await?;
    if answer["shared"] == true && !options.dry_run {
        super::warn_of_other_replicas();
    }
    let note = if options.dry_run { " (dry run)" } else { "" };
    for (index, document) in manifests.documents.iter().enumerate() {
        let outcome = answer["outcomes"][index].as_str().unwrap_or_default();
        // Everything has been applied by now, so a failure to print is ignored.
        let _ = writeln!(io::stdout(), "{} {outcome}{note}", full_name(&document.key));
    }
    Ok(())
}
