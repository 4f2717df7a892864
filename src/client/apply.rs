use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use leat_control::api::CLI_MANAGER;
use leat_control::manifests::Document;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;

use super::{Client, ConnectOptions, full_name, load};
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
    let client = options.connect.connect()?;
    let mut manifests = load(&options.filename, &options.connect, &client);
    manifests.admit();
    validate::report(&manifests.diagnostics)?;
    ensure!(!manifests.documents.is_empty(), "there is nothing to apply");
    // A trial run first, so that a refusal of one resource changes none.
    let mut outcomes = Vec::new();
    for document in &manifests.documents {
        let before = client.json_if_found(client.resource(Method::GET, &document.key)).await?;
        let after = apply(&client, document, true).await?;
        outcomes.push(match before {
            None => "created",
            Some(before) if as_written(&before) == as_written(&after) => "unchanged",
            Some(_) => "configured",
        });
    }
    for (document, outcome) in manifests.documents.iter().zip(outcomes) {
        if !options.dry_run {
            apply(&client, document, false).await?;
        }
        let note = if options.dry_run { " (dry run)" } else { "" };
        // Applying goes on even if nobody reads this.
        let _ = writeln!(io::stdout(), "{} {outcome}{note}", full_name(&document.key));
    }
    Ok(())
}

async fn apply(client: &Client, document: &Document, dry_run: bool) -> anyhow::Result<Value> {
    let request = (client.resource(Method::PATCH, &document.key))
        .query(&[
            ("fieldManager", Some(CLI_MANAGER)),
            ("fieldValidation", Some("Strict")),
            ("dryRun", dry_run.then_some("All")),
        ])
        .header(CONTENT_TYPE, "application/apply-patch+yaml")
        .body(document.value.to_string());
    // The warnings were printed already, with their lines.
    Ok(client.send_quietly(request).await?.json().await?)
}

/// What the server changes by itself does not count.
fn as_written(object: &Value) -> [&Value; 5] {
    ["generation", "labels", "annotations", "ownerReferences", "deletionTimestamp"]
        .map(|field| &object["metadata"][field])
}
