use std::io::{self, Write};

use leat_resources::kinds::BROKER;
use serde_json::json;

use super::text::{escape_json, plain, time};
use super::{Answer, Common, name_of};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A Broker's name, or KIND/NAME of a channel or a source
    #[arg(default_value = "default")]
    broker: String,
    /// Only events of this type; may be repeated
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only events for which this is true, such as "source LIKE '/shop/%'"
    #[arg(long, value_name = "CESQL")]
    filter: Option<String>,
    /// End after this many
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.common.connect.connect().await?;
    let channel = name_of(&options.broker, &BROKER, &client)?;
    let request = json!({
        "namespace": client.namespace,
        "channel": channel,
        "types": options.types,
        "cesql": options.filter,
    });
    let (mut answer, mut left) =
        (Answer::to(&client, "tail", request).await?, options.count.unwrap_or(u64::MAX));
    while left > 0
        && let Some(item) = answer.next().await?
    {
        match item.event_json() {
            None => {
                eprintln!("following {}", plain(&item.fields["following"]));
                continue;
            }
            Some(json) if options.common.wants_json() => {
                writeln!(io::stdout(), "{}", escape_json(json))?
            }
            Some(_) => {
                writeln!(io::stdout(), "{}\n{}", time(&item.fields["arrivedAt"]), item.event()?)?
            }
        }
        left -= 1;
    }
    Ok(())
}
