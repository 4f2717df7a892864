use std::io::{self, Write};

use anyhow::ensure;
use jiff::Timestamp;
use leat_resources::kinds::TRIGGER;
use serde_json::{Value, json};

use super::text::{failure, mismatch, plain, time};
use super::{Answer, Common, Within, history, name_of};
use crate::client::get::align;
use crate::units;

/// A long Sequence would otherwise leave the screen.
const MOST_INDENTED: usize = 8;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The event's id
    id: String,
    #[command(flatten)]
    within: Within,
    /// Look only at what arrived from then on: an age such as 10m, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    /// Show only this subscriber, such as trigger/orders
    #[arg(long, value_name = "SUBSCRIBER", conflicts_with = "all_namespaces")]
    to: Option<String>,

    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.common.connect.connect().await?;
    let mut request = options.within.request(&client)?;
    (request["id"], request["since"]) = (json!(options.id), json!(options.since));
    request["subscriber"] =
        json!(options.to.as_ref().map(|word| name_of(word, &TRIGGER, &client)).transpose()?);
    let mut answer = Answer::to(&client, "trace", request).await?;
    if options.common.wants_json() {
        answer.print_json().await?;
    } else {
        let all = answer.all().await?;
        for first in all.iter().filter(|arrival| arrival["causedBy"]["arrival"].is_null()) {
            print(first, &all, 0)?;
            writeln!(io::stdout())?;
        }
    }
    let result = &answer.result;
    if result["more"] == true {
        eprintln!(
            "There is more; these are the latest arrivals of the id, its dead letters, and the first of what followed."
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

/// Prints an arrival, and under each of its deliveries what has followed from that.
fn print(arrival: &Value, all: &[Value], depth: usize) -> io::Result<()> {
    let [id, kind, source, channel, namespace] =
        ["id", "type", "source", "channel", "namespace"].map(|name| plain(&arrival[name]));
    let (mut out, deliveries) =
        (io::stdout(), arrival["deliveries"].as_array().map_or(&[][..], Vec::as_slice));
    let (indent, cause) = ("     ".repeat(depth.min(MOST_INDENTED)), &arrival["causedBy"]);
    let first = if depth > 0 { format!("{}└─ ", &indent[3..]) } else { String::new() };
    writeln!(out, "{first}{id} ({kind} from {source})")?;
    writeln!(
        out,
        "{indent}arrived at {} in {channel} of {namespace}",
        time(&arrival["arrivedAt"])
    )?;
    if depth == 0 && !cause.is_null() {
        writeln!(
            out,
            "it follows from the delivery of {} to {}, which is not shown",
            plain(&cause["id"]),
            plain(&cause["subscriber"])
        )?;
    }
    let rows = deliveries.iter().map(|delivery| {
        format!(
            "{}\t{}\t{}\n",
            plain(&delivery["subscriber"]),
            plain(&delivery["state"]),
            details(delivery)
        )
    });
    for (line, delivery) in align(&String::from_iter(rows))?.lines().zip(deliveries) {
        writeln!(out, "{indent}  {line}")?;
        for attempt in delivery["history"].as_array().into_iter().flatten() {
            writeln!(out, "{indent}    {}", history::cells(attempt).join("  ").trim_end())?;
        }
        let follows = |later: &&Value| {
            later["causedBy"]["arrival"] == arrival["arrival"]
                && later["causedBy"]["subscriber"] == delivery["subscriber"]
        };
        all.iter().filter(follows).try_for_each(|later| print(later, all, depth + 1))?;
    }
    if let Some(repeats @ 1..) = arrival["repeatsDropped"].as_u64() {
        writeln!(
            out,
            "{indent}  It came {repeats} more time(s) within the channel's dedup-window."
        )?;
    }
    if arrival["retained"] == false {
        writeln!(
            out,
            "{indent}  The event itself has aged out or was not searched for, so nothing is known of other subscribers."
        )?;
    } else if deliveries.is_empty() {
        writeln!(out, "{indent}  The channel has no subscriber now.")?;
    }
    Ok(())
}

fn details(delivery: &Value) -> String {
    let mut parts = Vec::new();
    if !delivery["clause"].is_null() {
        parts.push(mismatch(delivery));
    }
    if !delivery["deliveredAt"].is_null() {
        parts.push(format!(
            "at {}, by attempt {}",
            time(&delivery["deliveredAt"]),
            delivery["attempts"]
        ));
        parts.extend(
            delivery["earlierError"]
                .is_string()
                .then(|| format!("before that: {}", plain(&delivery["earlierError"]))),
        );
    } else if let Some(attempts) = delivery["attempts"].as_u64() {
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
