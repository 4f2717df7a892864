use std::time::Duration;

use anyhow::ensure;
use leat_resources::kinds::TRIGGER;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::text::{age, header, plain, print_table, subscriber};
use super::{Answer, Common, Everywhere, name_of};
use crate::units;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Only this subscriber, or those of this channel, as KIND/NAME
    resource: Option<String>,
    /// First wait until no event is left to deliver; dead letters do not count
    #[arg(long)]
    wait_drained: bool,
    /// Fail if that takes longer than this
    #[arg(long, value_name = "DURATION", value_parser = units::duration, requires = "wait_drained")]
    timeout: Option<Duration>,
    #[command(flatten)]
    everywhere: Everywhere,
    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (client, started) = (options.common.connect.connect().await?, Instant::now());
    let name =
        options.resource.as_ref().map(|word| name_of(word, &TRIGGER, &client)).transpose()?;
    let request = json!({
        "namespace": options.everywhere.namespace(&client, name.is_some())?,
        "resource": name,
    });
    let (mut is_in_time, bar) = (true, indicatif::ProgressBar::no_length());
    while options.wait_drained && is_in_time {
        let mut answer = Answer::to(&client, "status", &request).await?.without_warnings();
        let left: u64 = answer.all().await?.iter().filter_map(|row| row["backlog"].as_u64()).sum();
        if answer.result["drained"] == true {
            break;
        }
        let most = left.max(bar.length().unwrap_or(0));
        bar.set_length(most);
        bar.set_position(most - left);
        is_in_time = options.timeout.is_none_or(|limit| started.elapsed() < limit);
        sleep(POLL_INTERVAL).await;
    }
    bar.finish_and_clear();
    let mut answer = Answer::to(&client, "status", &request).await?;
    if options.common.wants_json() {
        answer.print_json().await?;
    } else {
        let rows = answer.all().await?;
        let titles = header("SUBSCRIBER,CHANNEL,BACKLOG,OLDEST,IN FLIGHT,RETRYING,DEAD,NOTE");
        print_table(
            [titles]
                .into_iter()
                .chain(rows.iter().map(|row| cells(row, options.everywhere.all_namespaces))),
        )?;
    }
    ensure!(is_in_time, "events are still waiting; see `leat doctor`");
    Ok(())
}

fn cells(row: &Value, is_qualified: bool) -> Vec<String> {
    let about = if row["estimated"] == true { "~" } else { "" };
    let gone = (row["exists"] == false).then(|| json!("it has been deleted"));
    let counts = [("delayed", "not yet due"), ("dropped", "dropped by its transform")].map(
        |(name, words)| {
            row[name]
                .as_u64()
                .filter(|count| *count > 0)
                .map(|count| json!(format!("{count} {words}")))
        },
    );
    let controls =
        ["repairs", "controls"].into_iter().filter_map(|name| row[name].as_array()).flatten();
    let notes: Vec<_> = controls
        .chain(counts.iter().flatten())
        .chain(&gone)
        .chain([&row["error"]])
        .filter(|note| !note.is_null())
        .map(plain)
        .collect();
    vec![
        subscriber(row, is_qualified),
        plain(&row["channel"]),
        format!("{about}{}", row["backlog"]),
        age(&row["oldest"]),
        plain(&row["inFlight"]),
        plain(&row["retrying"]),
        plain(&row["dead"]),
        notes.join("; "),
    ]
}
