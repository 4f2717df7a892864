use std::io::{self, Write};

use leat_resources::kinds::TRIGGER;
use serde_json::{Value, json};

use super::text::{age, failure, header, plain, print_table, subscriber};
use super::{Answer, Common, Everywhere, name_of};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Stop this subscriber's redrive and replay
    #[arg(long, value_name = "SUBSCRIBER")]
    cancel: Option<String>,
    #[command(flatten)]
    everywhere: Everywhere,
    #[command(flatten)]
    common: Common,
}

pub async fn run(Options { cancel, everywhere, common }: Options) -> anyhow::Result<()> {
    let client = common.connect.connect().await?;
    let mut request = json!({"namespace": everywhere.namespace(&client, cancel.is_some())?});
    if let Some(word) = &cancel {
        request["subscriber"] = name_of(word, &TRIGGER, &client)?.into();
    }
    let mut answer =
        Answer::to(&client, if cancel.is_some() { "cancel" } else { "jobs" }, request).await?;
    if common.wants_json() {
        return answer.print_json().await;
    }
    let jobs = answer.all().await?;
    if cancel.is_some() {
        return Ok(writeln!(io::stdout(), "stopped")?);
    }
    if jobs.is_empty() {
        eprintln!("No redrive or replay has run since the server started.");
        return Ok(());
    }
    let row = |job: &Value| {
        let note = if job["error"].is_null() {
            failure(&job["lastFailure"])
        } else {
            plain(&job["error"])
        };
        let mut cells = vec![subscriber(job, everywhere.all_namespaces)];
        cells.extend(["job", "state", "delivered", "failed"].map(|name| plain(&job[name])));
        cells.extend([age(&job["startedAt"]), note]);
        cells
    };
    let titles = header("SUBSCRIBER,JOB,STATE,DELIVERED,FAILED,AGE,NOTE");
    Ok(print_table([titles].into_iter().chain(jobs.iter().map(row)))?)
}
