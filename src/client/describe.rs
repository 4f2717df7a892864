use std::fmt::Write as _;
use std::io::{self, Write};

use leat_event::Printable;
use leat_resources::Object;
use leat_resources::kinds::core::decode_base64;
use leat_resources::kinds::{EVENT, SECRET};
use serde_json::{Map, Value};

use super::get::align;
use super::selection::items_of;
use super::{Client, ConnectOptions, Selection};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    connect: ConnectOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.connect.connect().await?;
    let objects = options.selection.fetch(&client).await?;
    if objects.is_empty() {
        options.selection.report_nothing(&client);
    }
    for (index, object) in objects.iter().enumerate() {
        let gap = if index > 0 { "\n" } else { "" };
        let text = describe(object, &events_of(object, &client).await?)?;
        write!(io::stdout(), "{gap}{text}")?;
    }
    Ok(())
}

async fn events_of(object: &Object, client: &Client) -> anyhow::Result<Vec<Object>> {
    let selector = format!("involvedObject.uid={}", object.metadata.uid);
    let namespace = object.kind.namespaced.then_some(&*object.metadata.namespace);
    let list = client
        .json(client.collection(&EVENT, namespace).query(&[("fieldSelector", selector)]))
        .await?;
    let mut events = items_of(&EVENT, list)?;
    events.sort_by_key(|event| event.metadata.resource_version.parse::<u64>().ok());
    Ok(events)
}

fn describe(object: &Object, events: &[Object]) -> anyhow::Result<String> {
    let (metadata, mut text) = (&object.metadata, String::new());
    let created = metadata.creation_timestamp.map(|time| time.to_string()).unwrap_or_default();
    writeln!(text, "Name:\t{}\nKind:\t{}", metadata.name, object.kind.qualify(object.kind.name))?;
    if object.kind.namespaced {
        writeln!(text, "Namespace:\t{}", metadata.namespace)?;
    }
    writeln!(text, "Created:\t{created}")?;
    for (heading, pairs) in [("Labels:", &metadata.labels), ("Annotations:", &metadata.annotations)]
    {
        let shown = pairs.iter().filter(|(name, _)| !name.ends_with("/last-applied-configuration"));
        for (index, (name, value)) in shown.enumerate() {
            writeln!(
                text,
                "{}\t{name}={}",
                if index == 0 { heading } else { "" },
                Printable(value)
            )?;
        }
    }
    let mut content = object.content.clone();
    if let Some(data) =
        content.get_mut("data").and_then(Value::as_object_mut).filter(|_| object.kind == &SECRET)
    {
        let size =
            |value: &Value| value.as_str().and_then(decode_base64).map_or(0, |bytes| bytes.len());
        data.values_mut().for_each(|value| *value = format!("{} bytes", size(value)).into());
    }
    text += &fields(&content)?;
    if !object.status.fields.is_empty() {
        text +=
            &fields(&Map::from_iter([("status".to_owned(), object.status.fields.clone().into())]))?;
    }
    if !object.status.conditions.is_empty() {
        text += "Conditions:\n  TYPE\tSTATUS\tREASON\tMESSAGE\n";
    }
    for condition in &object.status.conditions {
        let (name, state) = (&condition.name, &condition.state);
        writeln!(
            text,
            "  {name}\t{:?}\t{}\t{}",
            state.status,
            state.reason,
            Printable(&state.message)
        )?;
    }
    text += if events.is_empty() {
        "Events: none\n"
    } else {
        "Events:\n  TIME\tTYPE\tREASON\tMESSAGE\n"
    };
    for event in events {
        let cells = ["lastTimestamp", "type", "reason", "message"]
            .map(|field| Printable(event.text(field)).to_string());
        writeln!(text, "  {}", cells.join("\t"))?;
    }
    Ok(align(&text)?)
}

/// Formats each field as a heading, with its value in YAML below.
fn fields(fields: &Map<String, Value>) -> anyhow::Result<String> {
    let mut text = String::new();
    for (name, value) in fields {
        let mut letters = name.chars();
        writeln!(
            text,
            "{}{}:",
            letters.next().unwrap_or_default().to_uppercase(),
            letters.as_str()
        )?;
        for line in serde_saphyr::to_string(value)?.lines() {
            writeln!(text, "  {}", Printable(line))?;
        }
    }
    Ok(text)
}
