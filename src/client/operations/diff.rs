use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::ensure;
use jiff::Timestamp;
use leat_apiserver::manifests::Manifests;
use leat_operations::short_name;
use leat_resources::kinds::TRIGGER;
use leat_resources::kinds::eventing::filter_of;
use leat_resources::{Key, Kind, parent_of};
use serde_json::{Value, json};

use super::Common;
use super::answer::Answer;
use super::text::{escape_json, plain};
use crate::client::connection::Client;
use crate::client::load;
use crate::{units, validate};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// A file, a folder (read recursively), or - for standard input; may be repeated
    #[arg(short = 'f', long, required = true, value_name = "PATH")]
    filename: Vec<PathBuf>,
    /// Take these for the server's own files, so that what those declare and these do not is removed
    #[arg(long)]
    prune: bool,
    /// Judge only the events that arrived from then on: an age such as 10m, or a time
    #[arg(long, value_name = "WHEN", value_parser = units::moment)]
    since: Option<Timestamp>,
    #[command(flatten)]
    common: Common,
}

pub async fn run(Options { filename, prune, since, common }: Options) -> anyhow::Result<()> {
    let client = common.connect.connect().await?;
    let mut manifests = load(&filename, &common.connect, &client);
    let objects = manifests.admit();
    validate::report(&manifests.diagnostics)?;
    let (resources, removed) = changes(&client, &manifests, prune).await?;
    let declared = objects.iter().map(|(key, object)| (key, Some(object)));
    let mut triggers = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (key, object) in declared
        .chain(removed.iter().map(|key| (key, None)))
        .filter(|(key, _)| key.kind == &TRIGGER)
    {
        let wanted =
            object.and_then(|trigger| Some((parent_of(trigger)?.name, filter_of(trigger))));
        triggers.entry(&key.namespace).or_default().insert(&key.name, wanted);
    }
    let (mut effects, mut searched) = (Vec::new(), 0);
    for (namespace, triggers) in triggers {
        let mut answer = Answer::to(
            &client,
            "diff",
            json!({"namespace": namespace, "triggers": triggers, "since": since}),
        )
        .await?;
        effects.extend(answer.all().await?);
        searched += answer.result["searched"].as_u64().unwrap_or(0);
    }
    if common.wants_json() {
        let all = json!({"resources": resources, "triggers": effects, "searched": searched});
        return Ok(writeln!(io::stdout(), "{}", escape_json(&all.to_string()))?);
    }
    Ok(print(&resources, &effects, searched)?)
}

/// Returns the resources that would change, and the keys of those that would be removed.
async fn changes(
    client: &Client,
    manifests: &Manifests,
    prune: bool,
) -> anyhow::Result<(Vec<Value>, Vec<Key>)> {
    if client.is_for_cluster() {
        ensure!(!prune, "--prune is for a server with files of its own");
        eprintln!(
            "This shows only what the Triggers would gain or lose; `kubectl diff` shows the fields."
        );
        return Ok(Default::default());
    }
    let documents = Vec::from_iter(manifests.documents.iter().map(|document| &document.value));
    let request = json!({"documents": documents, "dryRun": true, "diff": true});
    let answer = client.json(client.operation("apply")?.json(&request)).await?;
    let others: Vec<[String; 4]> = serde_json::from_value(answer["others"].clone())?;
    let key = |[version, kind, namespace, name]: &[String; 4]| {
        Some(Key::new(Kind::find(version, kind)?, namespace, name))
    };
    let removed = Vec::from_iter(others.iter().filter(|_| prune).filter_map(key));
    let entry = |key: &Key, change: &Value, fields: &Value| json!({"namespace": key.namespace, "resource": short_name(key), "change": change, "fields": fields});
    let given = manifests.documents.iter().enumerate().map(|(index, document)| {
        entry(&document.key, &answer["outcomes"][index], &answer["fields"][index])
    });
    let all = given.chain(removed.iter().map(|key| entry(key, &json!("removed"), &json!([]))));
    Ok((all.filter(|entry| entry["change"] != "unchanged").collect(), removed))
}

fn print(resources: &[Value], effects: &[Value], searched: u64) -> io::Result<()> {
    let mut out = io::stdout();
    let name = |entry: &Value, field: &str| match entry["namespace"].as_str() {
        Some("default" | "") => plain(&entry[field]),
        _ => format!("{} in {}", plain(&entry[field]), plain(&entry["namespace"])),
    };
    if resources.is_empty() && effects.is_empty() {
        return writeln!(out, "Nothing would change.");
    }
    for resource in resources {
        writeln!(out, "{} would be {}", name(resource, "resource"), plain(&resource["change"]))?;
        for field in resource["fields"].as_array().into_iter().flatten() {
            let path =
                plain(&field["path"]).trim_start_matches('/').replace('/', ".").replace("~1", "/");
            for (sign, side) in [('-', &field["before"]), ('+', &field["after"])]
                .into_iter()
                .filter(|(_, side)| !side.is_null())
            {
                writeln!(out, "  {sign} {path}: {}", plain(&side.to_string().into()))?;
            }
        }
    }
    if !effects.is_empty() {
        writeln!(out, "\nOf {searched} retained event(s), had they come after the change:")?;
    }
    for effect in effects {
        let sides = Vec::from_iter(
            [("gain", &effect["gains"]), ("lose", &effect["loses"])]
                .into_iter()
                .filter(|(_, side)| side["count"] != 0),
        );
        if sides.is_empty() {
            writeln!(out, "  {} would neither gain nor lose any", name(effect, "subscriber"))?;
        }
        for (verb, side) in sides {
            let types = side["types"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(kind, count)| format!("{count} {}", leat_event::Printable(kind)));
            let ids = side["examples"].as_array().into_iter().flatten().map(plain);
            let [types, ids] =
                [Vec::from_iter(types), Vec::from_iter(ids)].map(|all| all.join(", "));
            writeln!(
                out,
                "  {} would {verb} {} ({types}), such as {ids}",
                name(effect, "subscriber"),
                side["count"]
            )?;
        }
    }
    Ok(())
}
