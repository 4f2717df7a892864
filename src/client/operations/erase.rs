use std::io::{self, Write};

use anyhow::ensure;
use serde_json::{Value, json};

use super::answer::Answer;
use super::text::{confirm, escape_json, header, plain, print_table, time};
use super::{Common, Terms, Within};
use crate::client::connection::Client;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    terms: Terms,
    /// Count what matches, and erase nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// List the notes of earlier erasures instead
    #[arg(long, conflicts_with_all = ["Terms", "dry_run", "yes", "channel"])]
    list: bool,
    #[command(flatten)]
    within: Within,
    #[command(flatten)]
    common: Common,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.common.connect.connect().await?;
    let mut request = options.within.request(&client)?;
    if options.list {
        return list(&client, &request["namespace"], &options.common).await;
    }
    request["select"] = options.terms.to_json();
    let mut run = async |is_dry_run: bool| {
        request["dryRun"] = is_dry_run.into();
        let mut answer = Answer::to(&client, "erase", &request).await?;
        answer.all().await.map(|_| answer.result)
    };
    if !options.yes && !options.dry_run {
        let found = run(true).await?;
        print_examples(&found, &mut io::stderr())?;
        confirm(&counts(&found))?;
    }
    let (result, mut out) = (run(options.dry_run).await?, io::stdout());
    let remaining = result["remaining"].as_array().map_or(&[][..], Vec::as_slice);
    if options.common.wants_json() {
        writeln!(out, "{}", escape_json(&result.to_string()))?;
    } else {
        writeln!(
            out,
            "{} {}",
            if options.dry_run { "would erase" } else { "erased" },
            counts(&result)
        )?;
        print_examples(&result, &mut out)?;
        for part in remaining {
            let place = if part["channel"].is_null() {
                String::new()
            } else {
                format!(" of {} in {}", plain(&part["channel"]), plain(&part["namespace"]))
            };
            writeln!(out, "what remains{place}: {}", plain(&part["what"]))?;
        }
    }
    for name in result["stoppedJobs"].as_array().into_iter().flatten() {
        eprintln!("warning: the redrive or replay of {} was stopped; start it again", plain(name));
    }
    for warning in result["warnings"].as_array().into_iter().flatten() {
        eprintln!("warning: {}", plain(warning));
    }
    ensure!(remaining.is_empty() || options.dry_run, "not all could be erased");
    Ok(())
}

fn print_examples(result: &Value, out: &mut impl Write) -> io::Result<()> {
    for event in result["examples"].as_array().into_iter().flatten() {
        let [id, kind, source] = ["id", "type", "source"].map(|name| plain(&event[name]));
        let subject =
            event["subject"].is_string().then(|| format!(", about {}", plain(&event["subject"])));
        writeln!(out, "  such as {id} ({kind} from {source}{})", subject.unwrap_or_default())?;
    }
    Ok(())
}

fn counts(result: &Value) -> String {
    format!(
        "{} event(s), {} dead letter(s) and {} recorded attempt(s)",
        result["events"], result["deadLetters"], result["attempts"]
    )
}

async fn list(client: &Client, namespace: &Value, common: &Common) -> anyhow::Result<()> {
    let mut answer = Answer::to(client, "erasures", json!({"namespace": namespace})).await?;
    if common.wants_json() {
        return answer.print_json().await;
    }
    let row = |note: &Value| {
        let namespace =
            if note["namespace"].is_null() { "(all)".into() } else { plain(&note["namespace"]) };
        let rest = ["events", "deadLetters", "attempts", "complete"].map(|name| plain(&note[name]));
        [time(&note["at"]), namespace].into_iter().chain(rest).collect()
    };
    let notes = answer.all().await?;
    Ok(print_table(
        [header("TIME,NAMESPACE,EVENTS,DEAD LETTERS,ATTEMPTS,COMPLETE")]
            .into_iter()
            .chain(notes.iter().map(row)),
    )?)
}
