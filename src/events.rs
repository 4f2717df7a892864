//! Events as they are given on the command line: by their attributes, or whole in a file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use leat_event::{Draft, Event, json};
use serde_json::value::RawValue;
use uuid::Uuid;

const MAX_INPUT_BYTES: u64 = 1024 * 1024 * 1024;

#[derive(Debug, clap::Args)]
pub struct Attributes {
    /// The event's type
    #[arg(short = 't', long = "type", value_name = "TYPE", required_unless_present = "events")]
    kind: Option<String>,
    /// The event's source [default: /leat/send]
    #[arg(short, long)]
    source: Option<String>,
    /// The event's id [default: a new UUID]
    #[arg(long)]
    id: Option<String>,
    /// The event's subject
    #[arg(long)]
    subject: Option<String>,
    /// Another attribute; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE")]
    extension: Vec<String>,
    /// The data: text, @FILE, or @- for standard input
    #[arg(short, long, allow_hyphen_values = true)]
    data: Option<String>,
    /// The media type of the data [default: application/json if it is JSON, else text/plain or
    /// application/octet-stream]
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
}

impl Attributes {
    pub fn event(&self) -> anyhow::Result<Event> {
        let id = self.id.clone().unwrap_or_else(|| Uuid::new_v4().to_string());
        let source = self.source.as_deref().unwrap_or("/leat/send");
        let mut draft = Draft::new(&id, source, self.kind.as_deref().unwrap_or_default())?;
        draft.text("subject", self.subject.as_deref().unwrap_or_default())?;
        for pair in &self.extension {
            let (name, value) = pair
                .split_once('=')
                .with_context(|| format!("expected NAME=VALUE, found {pair:?}"))?;
            draft.text(name, value)?;
        }
        if !self.extension.iter().any(|pair| pair.starts_with("time=")) {
            draft.text("time", &Timestamp::now().to_string())?;
        }
        let data = match self.data.as_deref() {
            Some(text) => {
                Some(text.strip_prefix('@').map_or(Ok(text.into()), |path| read(Path::new(path)))?)
            }
            None => None,
        };
        let content_type = self.content_type.as_deref().or(data.as_deref().map(media_type_of));
        draft.text("datacontenttype", content_type.unwrap_or_default())?;
        data.into_iter().for_each(|data| draft.data(data));
        Ok(draft.finish()?)
    }
}

fn media_type_of(data: &[u8]) -> &'static str {
    match str::from_utf8(data) {
        Ok(text) if serde_json::from_str::<&RawValue>(text).is_ok() => "application/json",
        Ok(_) => "text/plain",
        Err(_) => "application/octet-stream",
    }
}

/// Reads every event in a file, so that all are validated before any is sent.
pub fn read_events(path: &Path) -> anyhow::Result<Vec<Event>> {
    let bytes = read(path)?;
    let text = str::from_utf8(&bytes)
        .context("it is not UTF-8; save it as UTF-8")?
        .trim_start_matches('\u{feff}');
    let mut events = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.context("it is not valid JSON")?.get();
        let decoded = match value.starts_with('[') {
            true => json::decode_batch(value.as_bytes()),
            false => json::decode(value.as_bytes()).map(|event| vec![event]),
        };
        let line =
            || 1 + text[..value.as_ptr().addr() - text.as_ptr().addr()].matches('\n').count();
        events.extend(decoded.with_context(|| format!("line {}", line()))?);
    }
    ensure!(!events.is_empty(), "it holds no event");
    Ok(events)
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let unreadable = || format!("cannot read {}", path.display());
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path).with_context(unreadable)?),
    };
    let mut bytes = Vec::new();
    source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(
        bytes.len() as u64 <= MAX_INPUT_BYTES,
        "{} passes the limit of 1 GiB; split it",
        path.display()
    );
    Ok(bytes)
}
