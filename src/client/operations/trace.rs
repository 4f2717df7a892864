use std::io::{self, Write};

use anyhow::ensure;
use jiff::Timestamp;
use leat_resources::kinds::{BROKER, TRIGGER};
use serde_json::{Value, json};

use super::text::{failure, mismatch, plain, print_table, time};
use super::{Answer, Common, Everywhere, name_of};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The event's id
    id: String,
    /// Look only in this Broker, or in this KIND/NAME
    #[arg(long = "in", value_name = "CHANNEL")]
    channel: Option<String>,
    /// Look only at what arrived from then on: an age such as 10m, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    /// Show only this subscriber, such as trigger/orders
    #[arg(long, value_name = "SUBSCRIBER")]
    to: Option<String>,
    #[command(flatten)]
    everywhere: Everywhere,
    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.common.connect.connect().await?;
    let request = json!({
        "id": options.id,
        "namespace": options.everywhere.namespace(&client, options.channel.is_some() || options.to.is_some())?,
        "channel": options.channel.map(|word| name_of(&word, &BROKER, &client)).transpose()?,
        "since": options.since,
        "subscriber": options.to.as_ref().map(|word| name_of(word, &TRIGGER, &client)).transpose()?,
    });
    let mut answer = Answer::to(&client, "trace", request).await?;
    if options.common.wants_json() {
        answer.print_json().await?;
    } else {
        answer.all().await?.iter().try_for_each(print)?;
    }
    let result = &answer.result;
    if result["more"] == true {
        eprintln!(
            "The id was used more often; these are its latest arrivals, and its dead letters."
        );
    }
    let reach = match time(&result["oldest"]) {
        oldest if oldest.is_empty() => "no event is retained here".to_owned(),
        oldest => {
            format!("the {} events that were searched go back to {oldest}", result["searched"])
        }
    };
    ensure!(
        result["found"] != 0,
        "found no event {:?}: it never arrived, has aged out, is in another namespace or in a channel that cannot be read, or is part of a loss that `leat doctor` reports; {reach}",
        options.id
    );
    Ok(())
}

fn print(arrival: &Value) -> io::Result<()> {
    let [id, kind, source, channel, namespace] =
        ["id", "type", "source", "channel", "namespace"].map(|name| plain(&arrival[name]));
    let (mut out, deliveries) =
        (io::stdout(), arrival["deliveries"].as_array().map_or(&[][..], Vec::as_slice));
    writeln!(out, "{id} ({kind} from {source})")?;
    writeln!(out, "arrived at {} in {channel} of {namespace}", time(&arrival["arrivedAt"]))?;
    print_table(deliveries.iter().map(|delivery| {
        vec![
            format!("  {}", plain(&delivery["subscriber"])),
            plain(&delivery["state"]),
            details(delivery),
        ]
    }))?;
    if let Some(repeats @ 1..) = arrival["repeatsDropped"].as_u64() {
        writeln!(out, "  It came {repeats} more time(s) within the channel's dedup-window.")?;
    }
    if arrival["retained"] == false {
        writeln!(
            out,
            "  The event itself has aged out or was not searched for, so nothing is known of other subscribers."
        )?;
    } else if deliveries.is_empty() {
        writeln!(out, "  The channel has no subscriber now.")?;
    }
    writeln!(out)
}

fn details(delivery: &Value) -> String {
    let mut parts = Vec::new();
    if !delivery["clause"].is_null() {
        parts.push(mismatch(delivery));
    }
    if let Some(attempts) = delivery["attempts"].as_u64() {
        parts.push(format!(
            "after {attempts} attempt(s), {} {}",
            plain(&delivery["destination"]),
            failure(delivery)
        ));
    }
    if !delivery["due"].is_null() {
        parts.push(format!("next at {}", time(&delivery["due"])));
    }
    let controls = delivery["controls"].as_array().into_iter().flatten();
    parts.extend(controls.chain([&delivery["note"]]).filter(|note| !note.is_null()).map(plain));
    parts.join("; ")
}
