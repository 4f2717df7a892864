use std::io::{self, Write};

use super::ConnectOptions;

pub async fn run(options: ConnectOptions) -> anyhow::Result<()> {
    let client = options.connect().await?;
    client.send(client.operation("rotate-tokens")?).await?;
    let said = "The kubeconfigs in the server's data folder have new tokens. Copies of them, and console links, no longer work.";
    Ok(writeln!(io::stdout(), "{said}")?)
}
