use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use leat_apiserver::manifests::Inputs;
use leat_event::Event;
use leat_operations::{explain, explain_transform};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::text::{escape_json, header, mismatch, plain, print_table};
use super::{Answer, Common};
use crate::events::{Attributes, read_events};
use crate::validate;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A whole event in JSON, instead of its attributes; - is standard input
    #[arg(value_name = "EVENT-FILE", conflicts_with = "Attributes")]
    events: Option<PathBuf>,
    #[command(flatten)]
    attributes: Attributes,
    /// Only this Broker's Triggers
    #[arg(short, long)]
    broker: Option<String>,
    /// Show what this EventTransform makes of the event, instead of the Triggers
    #[arg(long, value_name = "NAME", conflicts_with = "broker")]
    transform: Option<String>,
    /// Fail unless exactly these Triggers match; an empty list expects none
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', conflicts_with = "transform")]
    expect: Option<Vec<String>>,
    /// Manifests to judge by, instead of a server's resources; may be repeated
    #[arg(short = 'f', long, value_name = "PATH")]
    filename: Vec<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Request<'a> {
    event: Box<RawValue>,
    namespace: &'a str,
    broker: Option<&'a str>,
    transform: Option<&'a str>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let event = match &options.events {
        None => options.attributes.event()?,
        Some(path) => match <[Event; 1]>::try_from(
            read_events(path).with_context(|| format!("cannot use {}", path.display()))?,
        ) {
            Ok([event]) => event,
            Err(all) => bail!("{} holds {} events; give one", path.display(), all.len()),
        },
    };
    let items = if options.filename.is_empty() {
        ask(&options, &event).await?
    } else {
        offline(&options, &event)?
    };
    print(&options, &items)?;
    options.expect.map_or(Ok(()), |expected| check(&expected, &items))
}

fn check(expected: &[String], items: &[Value]) -> anyhow::Result<()> {
    anyhow::ensure!(!items.is_empty(), "--expect has no Trigger to judge; check -n, -b and -f");
    let names = expected.iter().map(|name| name.trim().trim_start_matches("trigger/"));
    let expected = BTreeSet::from_iter(names.filter(|name| !name.is_empty()));
    let matching = items.iter().filter(|item| item["matches"] == true);
    let matching = BTreeSet::from_iter(
        matching.filter_map(|item| item["subscriber"].as_str()?.strip_prefix("trigger/")),
    );
    let missing =
        expected.difference(&matching).map(|name| format!("{name} was expected to match"));
    let surplus = matching
        .difference(&expected)
        .map(|name| format!("{name} matches, and was not expected to"));
    let differences = Vec::from_iter(missing.chain(surplus));
    anyhow::ensure!(differences.is_empty(), differences.join("; "));
    Ok(())
}

fn print(options: &Options, items: &[Value]) -> anyhow::Result<()> {
    if options.common.wants_json() {
        return Ok(writeln!(
            io::stdout(),
            "{}",
            escape_json(&json!({"items": items}).to_string())
        )?);
    }
    if items.is_empty() {
        eprintln!("There is no Trigger to match it against.");
    }
    let row = |item: &Value| {
        let matches =
            item["matches"].as_bool().map_or("maybe", |matches| if matches { "yes" } else { "no" });
        let indent = "  ".repeat(item["via"].as_array().map_or(0, Vec::len));
        vec![
            indent + &plain(&item["subscriber"]),
            plain(&item["channel"]),
            matches.into(),
            mismatch(item),
        ]
    };
    if options.transform.is_none() {
        print_table(
            [header("SUBSCRIBER,CHANNEL,MATCHES,WHY NOT")].into_iter().chain(items.iter().map(row)),
        )?;
    }
    Ok(items.iter().try_for_each(print_sequel)?)
}

/// Prints when and in which form the event would go out.
fn print_sequel(item: &Value) -> io::Result<()> {
    let (mut out, subscriber, transform) =
        (io::stdout(), plain(&item["subscriber"]), &item["transform"]);
    let notes = Vec::from_iter(item["notes"].as_array().into_iter().flatten().map(plain));
    if !notes.is_empty() {
        writeln!(out, "{subscriber}: {}", notes.join("; "))?;
    }
    let name = plain(&transform["name"]);
    match transform["results"].as_array().map(Vec::as_slice) {
        Some([]) => writeln!(out, "{subscriber}: the transform {name} drops it"),
        Some(results) => {
            writeln!(out, "{subscriber}: the transform {name} makes of it:")?;
            results.iter().try_for_each(|json| {
                writeln!(out, "{}", escape_json(json.as_str().unwrap_or_default()))
            })
        }
        None if transform.is_null() => Ok(()),
        None => writeln!(
            out,
            "{subscriber}: the transform {name} fails: {}",
            plain(&transform["error"])
        ),
    }
}

async fn ask(options: &Options, event: &Event) -> anyhow::Result<Vec<Value>> {
    let client = options.common.connect.connect().await?;
    let event = serde_json::from_slice(&leat_event::json::encode(event))?;
    let request = Request {
        event,
        namespace: &client.namespace,
        broker: options.broker.as_deref(),
        transform: options.transform.as_deref(),
    };
    Answer::to(&client, "explain", request).await?.all().await
}

fn offline(options: &Options, event: &Event) -> anyhow::Result<Vec<Value>> {
    let connect = &options.common.connect;
    let mut manifests = Inputs::new(&options.filename, &connect.data_dir).load();
    let objects = manifests.admit();
    validate::report(&manifests.diagnostics)?;
    let namespace = connect.namespace.as_deref().unwrap_or("default");
    match &options.transform {
        Some(name) => explain_transform(event, namespace, name, &objects),
        None => explain(event, namespace, options.broker.as_deref(), &objects, false),
    }
    .map_err(|why| anyhow!(why))
}
