//! Reads an operation's lines, and shows its progress on a terminal.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressStyle};
use leat_event::Event;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::text::{escape_json, plain};
use crate::client::{Client, Lines};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Line {
    Item(Box<RawValue>),
    Progress { done: u64, total: u64 },
    Result(Value),
    Error(String),
}

pub(super) struct Answer {
    lines: Lines,
    bar: Option<ProgressBar>,
    warns: bool,
    /// The operation's result, which is set once the items have ended.
    pub result: Value,
}

pub(super) struct Item {
    pub raw: Box<RawValue>,
    /// The item's fields, without the event.
    pub fields: Value,
    event: Option<Box<RawValue>>,
}

impl Answer {
    pub async fn to(
        client: &Client,
        operation: &str,
        request: impl Serialize,
    ) -> anyhow::Result<Self> {
        let lines = Lines::of(client, client.operation(operation)?.json(&request)).await?;
        Ok(Self { lines, bar: None, warns: true, result: Value::Null })
    }

    pub fn without_warnings(self) -> Self {
        Self { warns: false, ..self }
    }

    pub async fn next(&mut self) -> anyhow::Result<Option<Item>> {
        loop {
            let line = self
                .lines
                .next()
                .await
                .ok()
                .flatten()
                .context("the server has gone before it was done")?;
            let line = serde_json::from_str(&line)?;
            if let Line::Progress { done, total } = line {
                let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
                let bar = self.bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style));
                bar.update(|state| {
                    state.set_len(total);
                    state.set_pos(done);
                });
                continue;
            }
            // The progress bar is cleared so that the next output does not run into it.
            self.bar.take().inspect(ProgressBar::finish_and_clear);
            match line {
                Line::Item(raw) => return Item::new(raw).map(Some),
                Line::Result(result) => self.result = result,
                Line::Error(why) => bail!(why),
                Line::Progress { .. } => {}
            }
            for unknown in
                self.result["unknown"].as_array().filter(|_| self.warns).into_iter().flatten()
            {
                let _ = writeln!(io::stderr(), "warning: nothing is known of {}", plain(unknown));
            }
            return Ok(None);
        }
    }

    pub async fn all(&mut self) -> anyhow::Result<Vec<Value>> {
        let mut items = Vec::new();
        while let Some(item) = self.next().await? {
            items.push(item.fields);
        }
        Ok(items)
    }

    /// Prints one document: `items` as they come, then the fields of the result.
    pub async fn print_json(&mut self) -> anyhow::Result<()> {
        let (mut out, mut separator) = (io::stdout(), "");
        write!(out, "{{\"items\":[")?;
        while let Some(item) = self.next().await? {
            write!(
                out,
                "{}\n{}",
                std::mem::replace(&mut separator, ","),
                escape_json(item.raw.get())
            )?;
        }
        write!(out, "]")?;
        for (name, value) in self.result.as_object().into_iter().flatten() {
            write!(out, ",\n{name:?}:{}", escape_json(&value.to_string()))?;
        }
        Ok(writeln!(out, "}}")?)
    }
}

impl Item {
    fn new(raw: Box<RawValue>) -> anyhow::Result<Self> {
        let mut members: BTreeMap<String, Box<RawValue>> = serde_json::from_str(raw.get())?;
        Ok(Self { event: members.remove("event"), fields: serde_json::to_value(members)?, raw })
    }

    pub fn event_json(&self) -> Option<&str> {
        Some(self.event.as_ref()?.get())
    }

    pub fn event(&self) -> anyhow::Result<Event> {
        Ok(leat_event::json::decode_stored(self.event_json().unwrap_or_default().as_bytes())?)
    }
}
