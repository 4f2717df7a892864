use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use leat_resources::kinds::TRIGGER;
use serde_json::{Value, json};

use super::replay::{Pace, print_start};
use super::text::{
    age, confirm, escape_json, failure, header, plain, print_table, subscriber, time,
};
use super::{Answer, Client, Common, Everywhere, name_of};
use crate::events::read_events;
use crate::units;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List dead letters with their last errors, oldest first
    List {
        #[command(flatten)]
        selection: Selection,
        /// The most to list [default: 100 as text, all as JSON]
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
    },
    /// Show dead letters in full
    Show(Selection),
    /// Send one subscriber's dead letters to it again; those that it takes leave the list
    Redrive {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        pace: Pace,
        /// Stop the subscriber's redrive that is under way
        #[arg(long, conflicts_with = "Pace")]
        cancel: bool,
        /// Mended events, as export prints them: each is sent in place of the dead letters with its source and id, and no other is sent
        #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with = "cancel")]
        mended: Option<PathBuf>,
    },
    /// Delete dead letters for good
    Purge {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// Print their events as JSON Lines, which `leat send -f` reads
    Export(Selection),
}

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// A subscriber such as trigger/orders, or, except for a redrive, a channel, a flow or nothing for all
    subscriber: Option<String>,
    /// Only the event with this id; may be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Only the dead letter with this name, as show and -o json give it; may be repeated
    #[arg(long = "letter", value_name = "NAME")]
    letters: Vec<String>,
    /// Only events that have this text in an attribute or in their data, in any case
    #[arg(long, allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    text: Option<String>,
    /// Only events of this type; may be repeated
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only those that got this HTTP status, or 0 for no answer; may be repeated
    #[arg(long = "status", value_name = "CODE")]
    statuses: Vec<u16>,
    /// Only those dead-lettered from then on: an age such as 10m, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    /// Only those dead-lettered before then
    #[arg(long, visible_alias = "older-than", value_name = "WHEN", value_parser = units::moment)]
    until: Option<Timestamp>,
    /// Only those left by a deleted subscriber whose name another has now; a redrive skips them otherwise
    #[arg(long)]
    earlier: bool,
    #[command(flatten)]
    everywhere: Everywhere,
    #[command(flatten)]
    common: Common,
}

const USUAL_LIMIT: u64 = 100;

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::List { selection, limit } => list(&selection, limit).await,
        Command::Show(selection) => show(&selection).await,
        Command::Export(selection) => export(&selection).await,
        Command::Purge { selection, yes } => purge(&selection, yes).await,
        Command::Redrive { selection, pace, cancel, mended } => {
            redrive(&selection, &pace, cancel, mended.as_deref()).await
        }
    }
}

async fn redrive(
    selection: &Selection,
    pace: &Pace,
    cancel: bool,
    mended: Option<&Path>,
) -> anyhow::Result<()> {
    let mended = mended
        .map(|path| read_events(path).with_context(|| format!("cannot use {}", path.display())));
    let mended = mended.transpose()?.unwrap_or_default();
    let (client, mut request) = selection.request().await?;
    (request["rate"], request["dryRun"]) = (json!(pace.rate), json!(pace.dry_run));
    (request["cancel"], request["detach"]) = (cancel.into(), pace.detach.into());
    request["mended"] = mended
        .iter()
        .map(|event| String::from_utf8_lossy(&leat_event::json::encode(event)).into_owned())
        .collect();
    let mut answer = Answer::to(&client, "redrive", request).await?;
    if pace.detach {
        return print_start(answer, &selection.common).await;
    }
    answer.all().await?;
    if cancel {
        return Ok(writeln!(io::stdout(), "stopped")?);
    }
    if let Some(earlier @ 1..) = answer.result["earlier"].as_u64() {
        eprintln!(
            "{earlier} dead letter(s) belong to an earlier subscriber of this name, and stay; add \
             --earlier to send them to this one."
        );
    }
    pace.print_summary(&answer.result, "stay in the list", &selection.common)?;
    ensure!(
        answer.result["selected"].as_u64() >= Some(mended.len() as u64),
        "some of the {} event(s) in the file have no dead letter; keep each one's source and id",
        mended.len()
    );
    Ok(())
}

impl Selection {
    async fn request(&self) -> anyhow::Result<(Client, Value)> {
        let client = self.common.connect.connect().await?;
        let request = json!({
            "namespace": self.everywhere.namespace(&client, self.subscriber.is_some())?,
            "subscriber": self.subscriber.as_ref().map(|word| name_of(word, &TRIGGER, &client)).transpose()?,
            "earlier": self.earlier,
            "select": {"letters": self.letters, "text": self.text, "ids": self.ids, "types": self.types, "statuses": self.statuses, "since": self.since, "until": self.until},
        });
        Ok((client, request))
    }

    fn owner_of(&self, dead_letter: &Value) -> String {
        let mark = if dead_letter["earlier"] == true { " (earlier)" } else { "" };
        subscriber(dead_letter, self.everywhere.all_namespaces) + mark
    }

    async fn dead_letters(&self, with_events: bool, limit: Option<u64>) -> anyhow::Result<Answer> {
        let (client, mut request) = self.request().await?;
        (request["withEvents"], request["limit"]) = (json!(with_events), json!(limit));
        Answer::to(&client, "dead-letters", request).await
    }
}

async fn list(selection: &Selection, limit: Option<u64>) -> anyhow::Result<()> {
    if selection.common.wants_json() {
        return selection.dead_letters(false, limit).await?.print_json().await;
    }
    let mut answer = selection.dead_letters(false, limit.or(Some(USUAL_LIMIT))).await?;
    let dead_letters = answer.all().await?;
    if dead_letters.is_empty() {
        eprintln!("No dead letter matches.");
        return Ok(());
    }
    let row = |dead_letter: &Value| {
        vec![
            selection.owner_of(dead_letter),
            plain(&dead_letter["id"]),
            plain(&dead_letter["type"]),
            age(&dead_letter["deadLetteredAt"]),
            plain(&dead_letter["attempts"]),
            match &dead_letter["lastRedrive"] {
                Value::Null => failure(dead_letter),
                redrive => format!("in a redrive, {}", failure(redrive)),
            },
        ]
    };
    print_table(
        [header("SUBSCRIBER,ID,TYPE,AGE,ATTEMPTS,LAST ERROR")]
            .into_iter()
            .chain(dead_letters.iter().map(row)),
    )?;
    if answer.result["more"] == true {
        eprintln!("There are more; narrow the selection, or raise --limit.");
    }
    Ok(())
}

async fn show(selection: &Selection) -> anyhow::Result<()> {
    let (mut answer, mut count) = (selection.dead_letters(true, None).await?, 0);
    if selection.common.wants_json() {
        return answer.print_json().await;
    }
    while let Some(item) = answer.next().await? {
        let (dead_letter, row) =
            (&item.fields, |title: &str, text: String| vec![format!("{title}:"), text]);
        print_table([
            row(
                "Subscriber",
                format!(
                    "{} of {}",
                    selection.owner_of(dead_letter),
                    plain(&dead_letter["channel"])
                ),
            ),
            row("Letter", plain(&dead_letter["letter"])),
            row("Arrived", time(&dead_letter["arrivedAt"])),
            row(
                "Dead-lettered",
                format!(
                    "{}, after {} attempt(s)",
                    time(&dead_letter["deadLetteredAt"]),
                    dead_letter["attempts"]
                ),
            ),
            row("Destination", plain(&dead_letter["destination"])),
            row("Error", plain(&dead_letter["error"])),
            row("Response", plain(&dead_letter["response"])),
            row(
                "Last redrive",
                [
                    time(&dead_letter["lastRedrive"]["at"]),
                    plain(&dead_letter["lastRedrive"]["error"]),
                    plain(&dead_letter["lastRedrive"]["response"]),
                ]
                .join(" ")
                .trim_end()
                .into(),
            ),
            row(
                "Event",
                if dead_letter["lacksData"] == true {
                    "its data was too large to keep"
                } else {
                    ""
                }
                .into(),
            ),
        ])?;
        writeln!(io::stdout(), "{}", item.event()?)?;
        count += 1;
    }
    ensure!(count > 0, "no dead letter matches; select an event with --id ID");
    Ok(())
}

async fn export(selection: &Selection) -> anyhow::Result<()> {
    let mut answer = selection.dead_letters(true, None).await?;
    while let Some(item) = answer.next().await? {
        if item.fields["lacksData"] == true {
            eprintln!("warning: the data of {} was too large to keep", plain(&item.fields["id"]));
        }
        writeln!(io::stdout(), "{}", escape_json(item.event_json().unwrap_or_default()))?;
    }
    Ok(())
}

async fn purge(selection: &Selection, is_sure: bool) -> anyhow::Result<()> {
    let (client, mut request) = selection.request().await?;
    let run = async |request: &Value| {
        let mut answer = Answer::to(&client, "purge", request).await?;
        answer.all().await.map(|_| answer.result)
    };
    if !is_sure {
        request["dryRun"] = true.into();
        let counted = run(&request).await?;
        (request["dryRun"], request["select"]["until"]) = (false.into(), counted["until"].clone());
        if counted["selected"] != 0 {
            confirm(&format!("{} dead letter(s)", counted["selected"]))?;
        }
    }
    let result = run(&request).await?;
    let text = if selection.common.wants_json() {
        result.to_string()
    } else {
        format!("purged {} dead letter(s)", result["purged"])
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}
