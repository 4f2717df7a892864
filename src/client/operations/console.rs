use std::io::{self, Write};

use super::Common;
use super::text::plain;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
}

pub async fn run(Options { common }: Options) -> anyhow::Result<()> {
    let client = common.connect.connect()?;
    let session = client.json(client.operation("sessions")?).await?;
    let text = if common.wants_json() { session.to_string() } else { plain(&session["url"]) };
    Ok(writeln!(io::stdout(), "{text}")?)
}
