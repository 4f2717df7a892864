use std::io::{self, Write};

use leat_event::Printable;
use leat_resources::kinds::KNATIVE_SERVICE;

use super::{ConnectOptions, Lines, key_of};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A Service's name, or KIND/NAME of a Revision, Deployment, ContainerSource or Pod
    resource: String,
    /// Keep printing, also what new instances and Revisions write
    #[arg(short, long)]
    follow: bool,
    /// Begin with only the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
    /// Start each line with its instance
    #[arg(long)]
    prefix: bool,
    #[command(flatten)]
    connect: ConnectOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.connect.connect().await?;
    let request = (client.part_of(
        reqwest::Method::GET,
        &key_of(&options.resource, &KNATIVE_SERVICE, &client)?,
        "log",
    ))
    .query(&[
        ("follow", options.follow),
        ("timestamps", options.timestamps),
        ("prefix", options.prefix),
    ])
    .query(&[("tailLines", options.tail)]);
    let mut lines = Lines::of(&client, request).await?;
    while let Some(line) = lines.next().await? {
        let cells: Vec<_> = line.split('\t').map(|cell| Printable(cell).to_string()).collect();
        writeln!(io::stdout(), "{}", cells.join("\t"))?;
    }
    Ok(())
}
