//! `leat backup`.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use indicatif::{ProgressBar, ProgressStyle};
use leat_apiserver::api::{ARCHIVE_BYTES, CHANNELS_LEFT_OUT};
use leat_event::Printable;
use leat_platform::files::rename_durably;
use reqwest::Response;
use serde_json::json;

use super::ConnectOptions;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The file to write, such as leat-backup.tar.gz; one that exists is replaced only by a whole backup
    file: PathBuf,
    /// The form of the output [default: text]
    #[arg(short, long, value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    connect: ConnectOptions,
}

pub async fn run(Options { file, output, connect }: Options) -> anyhow::Result<()> {
    ensure!(connect.namespace.is_none(), "a backup has every namespace; leave -n out");
    ensure!(!file.exists() || file.is_file(), "{} is no regular file; name one", file.display());
    let client = connect.connect().await?;
    ensure!(
        !client.is_for_cluster(),
        "in a cluster, take a snapshot of Leat's volume, or back up the channels' server"
    );
    let (archive, partial) =
        (client.send(client.operation("backup")?).await?, file.with_added_extension("partial"));
    let left_out = number(&archive, CHANNELS_LEFT_OUT);
    let saved =
        async { anyhow::Ok((save(archive, &partial).await?, rename_durably(&partial, &file)?).0) }
            .await;
    let bytes = saved
        .inspect_err(|_| _ = std::fs::remove_file(&partial))
        .with_context(|| format!("cannot write {}", file.display()))?;
    if left_out > 0 {
        eprintln!(
            "warning: it has no events of {left_out} channel(s) that are in memory, or on Kafka, NATS or RabbitMQ"
        );
    }
    let name = file.to_string_lossy();
    let text = match output {
        Some(_) => json!({"file": name, "bytes": bytes, "channelsLeftOut": left_out}).to_string(),
        None => format!(
            "wrote {bytes} bytes to {}; it holds the Secrets and the API's tokens",
            Printable(&name)
        ),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn number(archive: &Response, header: &str) -> u64 {
    archive.headers().get(header).and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0)
}

/// Returns the size of the file, which is synced.
async fn save(mut archive: Response, path: &Path) -> anyhow::Result<u64> {
    let bar = ProgressBar::new(number(&archive, ARCHIVE_BYTES))
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}, {eta} left")?);
    let _ = std::fs::remove_file(path);
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    let mut compressed = GzEncoder::new(file, Compression::fast());
    while let Some(chunk) =
        archive.chunk().await.context("the server has failed or gone before it was done")?
    {
        compressed.write_all(&chunk)?;
        bar.inc(chunk.len() as u64);
    }
    bar.finish_and_clear();
    let file = compressed.finish()?;
    file.sync_all()?;
    Ok(file.metadata()?.len())
}
