use std::io::{self, Write};

use anyhow::ensure;
use jiff::Timestamp;
use leat_resources::kinds::TRIGGER;
use serde_json::{Value, json};

use super::Terms;
use super::text::{escape_json, failure, plain, time};
use super::{Answer, Common, name_of};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Who gets them, such as trigger/orders
    subscriber: String,
    /// From when: an age such as 10m, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    /// Until when [default: now]
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    until: Option<Timestamp>,
    #[command(flatten)]
    terms: Terms,
    /// Only events for which it was never tried: they came before it, or its filter did not match them then
    #[arg(long)]
    missed: bool,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, clap::Args)]
pub struct Pace {
    /// No faster than this, such as 100/s, 30/m or 1000/h
    #[arg(long, value_parser = units::rate)]
    pub rate: Option<String>,
    /// Count them, and send nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Return once it has begun, and let it go on; see `leat jobs`
    #[arg(long, conflicts_with = "dry_run")]
    pub detach: bool,
}

pub async fn run(
    Options { subscriber, since, until, terms, missed, pace, common }: Options,
) -> anyhow::Result<()> {
    ensure!(
        since.zip(until).is_none_or(|(since, until)| since < until),
        "--until must be later than --since"
    );
    let client = common.connect.connect().await?;
    let request = json!({
        "namespace": client.namespace,
        "subscriber": name_of(&subscriber, &TRIGGER, &client)?,
        "since": since,
        "until": until,
        "rate": pace.rate,
        "dryRun": pace.dry_run,
        "detach": pace.detach,
        "select": terms.to_json(),
        "missed": missed,
    });
    let mut answer = Answer::to(&client, "replay", request).await?;
    if pace.detach {
        return print_start(answer, &common).await;
    }
    answer.all().await?;
    if let Some(count @ 1..) = answer.result["undecided"].as_u64() {
        eprintln!(
            "warning: {count} event(s) are left out, since the filter of their time is no longer known, or yours took too long"
        );
    }
    let oldest = &answer.result["oldest"];
    if since.is_some() && oldest.as_str().and_then(|text| text.parse().ok()) > since {
        eprintln!("The retained events begin at {}.", time(oldest));
    }
    pace.print_summary(&answer.result, "were dead-lettered", &common)
}

/// Waits until a detached job has begun.
pub(super) async fn print_start(mut answer: Answer, common: &Common) -> anyhow::Result<()> {
    answer.next().await?;
    let text = if common.wants_json() { r#"{"started":true}"# } else { "started; see `leat jobs`" };
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl Pace {
    /// Prints the result of a replay or a redrive, and fails if any delivery failed. `fate` says
    /// what became of the failed events.
    pub fn print_summary(&self, result: &Value, fate: &str, common: &Common) -> anyhow::Result<()> {
        let text = match self.dry_run {
            _ if common.wants_json() => escape_json(&result.to_string()),
            true => format!("{} event(s) would be sent", result["selected"]),
            false => {
                format!("delivered {} of {} event(s)", result["delivered"], result["selected"])
            }
        };
        writeln!(io::stdout(), "{text}")?;
        let last = &result["lastFailure"];
        ensure!(
            result["failed"] == 0,
            "{} failed, and {fate}; the last was {}: {}",
            result["failed"],
            plain(&last["id"]),
            failure(last)
        );
        Ok(())
    }
}
