use jiff::Timestamp;
use leat_resources::kinds::TRIGGER;
use serde_json::{Value, json};

use super::answer::Answer;
use super::text::{failure, header, plain, print_table, time};
use super::{Common, name_of};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Whose attempts, such as trigger/orders
    subscriber: String,
    /// Only those for the event with this id; may be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Only those that failed
    #[arg(long)]
    failed: bool,
    /// From when: an age such as 7d, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    /// Until when [default: now]
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    until: Option<Timestamp>,
    /// The most to list, newest first
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u64,
    #[command(flatten)]
    common: Common,
}

/// So many rows are aligned at a time, which bounds the memory.
const PAGE: usize = 10_000;

pub async fn run(
    Options { subscriber, ids, failed, since, until, limit, common }: Options,
) -> anyhow::Result<()> {
    let client = common.connect.connect().await?;
    let request = json!({
        "namespace": client.namespace,
        "subscriber": name_of(&subscriber, &TRIGGER, &client)?,
        "ids": ids,
        "onlyFailed": failed,
        "since": since,
        "until": until,
        "limit": limit,
    });
    let mut answer = Answer::to(&client, "history", request).await?;
    if common.wants_json() {
        return answer.print_json().await;
    }
    let mut rows = vec![header("ID,TYPE,SUBJECT,TIME,ATTEMPT,OUTCOME,STATUS,DURATION,ERROR")];
    while let Some(item) = answer.next().await? {
        rows.push(
            ["id", "type", "subject"]
                .map(|name| plain(&item.fields[name]))
                .into_iter()
                .chain(cells(&item.fields))
                .collect(),
        );
        if rows.len() == PAGE {
            print_table(rows.drain(..))?;
        }
    }
    if answer.result["found"] == 0 {
        eprintln!("No attempt is recorded.")
    } else {
        print_table(rows)?
    }
    if answer.result["more"] == true {
        eprintln!("There are older ones; raise --limit, or give --until.");
    }
    if answer.result["on"] == false {
        eprintln!(
            "It keeps no history now; the annotation leat.dev/history: \"true\" on a Trigger or a Subscription turns that on."
        );
    }
    Ok(())
}

pub(super) fn cells(attempt: &Value) -> [String; 6] {
    let number = match attempt["kind"].as_str() {
        Some("redrive") => "redrive".to_owned(),
        Some("replay") => format!("replay {}", attempt["attempt"]),
        _ => plain(&attempt["attempt"]),
    };
    let status =
        Some(plain(&attempt["status"])).filter(|status| !status.is_empty()).unwrap_or("-".into());
    let took = format!("{:.1} ms", attempt["milliseconds"].as_f64().unwrap_or_default());
    [time(&attempt["at"]), number, plain(&attempt["outcome"]), status, took, failure(attempt)]
}
