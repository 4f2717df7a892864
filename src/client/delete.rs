use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use leat_resources::{Key, Object};
use reqwest::Method;

use super::{ConnectOptions, Selection, full_name, load};
use crate::validate;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Delete what these manifests declare; may be repeated
    #[arg(short = 'f', long, value_name = "PATH", conflicts_with = "Selection")]
    filename: Vec<PathBuf>,
    /// Delete every resource of the kind
    #[arg(long)]
    all: bool,
    /// Succeed even if a resource does not exist
    #[arg(long)]
    ignore_not_found: bool,
    /// Say what would be deleted and discarded, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connect: ConnectOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (client, selection) = (options.connect.connect().await?, &options.selection);
    let mut must_exist = !options.ignore_not_found;
    let keys: Vec<Key> = if !options.filename.is_empty() {
        let manifests = load(&options.filename, &options.connect, &client);
        validate::report(&manifests.diagnostics)?;
        manifests.documents.into_iter().map(|document| document.key).collect()
    } else if let Some(named) = selection
        .targets()?
        .into_iter()
        .map(|(kind, name)| Some(Key::new(kind, &client.namespace, name?)))
        .collect()
    {
        named
    } else {
        ensure!(
            options.all || selection.selector.is_some(),
            "name what to delete, or pass -l or --all"
        );
        // Some of the listed resources may be deleted along with their owners before their turn
        // comes.
        must_exist = false;
        selection.fetch(&client).await?.iter().map(Object::key).collect()
    };
    if keys.is_empty() {
        selection.report_nothing(&client);
    }
    let mut missing = Vec::new();
    for key in keys {
        let request = client
            .resource(Method::DELETE, &key)
            .query(&[("dryRun", options.dry_run.then_some("All"))]);
        if client.json_if_found(request).await?.is_some() {
            let note = if options.dry_run { " (dry run)" } else { "" };
            let _ = writeln!(io::stdout(), "{} deleted{note}", full_name(&key));
        } else if must_exist {
            missing.push(key.to_string());
        }
    }
    ensure!(missing.is_empty(), "not found: {}", missing.join(", "));
    Ok(())
}
