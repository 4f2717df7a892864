//! The server's JSON as text that is safe for a terminal.

use std::io::{self, IsTerminal, Write};

use anyhow::{bail, ensure};
use leat_event::Printable;
use serde_json::Value;

use crate::client::get::align;

/// Formats a value as printable text. Null becomes an empty string.
pub(super) fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => Printable(text).to_string(),
        other => Printable(&other.to_string()).to_string(),
    }
}

/// Escapes the characters that can control a terminal and that JSON leaves unescaped. Output to a
/// file or a pipe is left as it is.
pub(super) fn escape_json(json: &str) -> String {
    let is_terminal = io::stdout().is_terminal();
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if is_terminal && c > '~' && Printable::escapes(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

pub(super) fn age(time: &Value) -> String {
    time.as_str()
        .and_then(|text| text.parse().ok())
        .map_or("-".into(), |time| leat_resources::age(Some(time)))
}

/// Formats a timestamp to the millisecond.
pub(super) fn time(time: &Value) -> String {
    time.as_str()
        .and_then(|text| text.parse::<jiff::Timestamp>().ok())
        .map_or_else(String::new, |time| format!("{time:.3}"))
}

/// Describes a failed delivery: the error, and the start of the response.
pub(super) fn failure(fields: &Value) -> String {
    let response = Some(plain(&fields["response"]))
        .filter(|text| !text.is_empty() && fields["response"] != fields["error"]);
    plain(&fields["error"]) + &response.map(|text| format!(": {text:.200}")).unwrap_or_default()
}

/// Describes the filter clause that an event fails, with the event's actual values.
pub(super) fn mismatch(fields: &Value) -> String {
    let actual =
        fields["actual"].as_object().into_iter().flatten().map(|(name, value)| match value {
            Value::Null => format!("{} is absent", Printable(name)),
            value => format!("{} is {}", Printable(name), Printable(&value.to_string())),
        });
    let error = Some(plain(&fields["error"])).filter(|error| !error.is_empty());
    let causes: Vec<_> = error.into_iter().chain(actual).collect();
    plain(&fields["clause"]) + if causes.is_empty() { "" } else { ", but " } + &causes.join(", ")
}

pub(super) fn print_table(rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let text: String = rows.into_iter().map(|cells| cells.join("\t") + "\n").collect();
    io::stdout().write_all(align(&text)?.as_bytes())
}

/// Formats a subscriber's name, with its namespace first if `is_qualified` is set.
pub(super) fn subscriber(fields: &Value, is_qualified: bool) -> String {
    let namespace = is_qualified.then(|| plain(&fields["namespace"]) + "/");
    namespace.unwrap_or_default() + &plain(&fields["subscriber"])
}

pub(super) fn header(titles: &str) -> Vec<String> {
    titles.split(',').map(str::to_owned).collect()
}

/// Asks before something is deleted.
pub(super) fn confirm(what: &str) -> anyhow::Result<()> {
    ensure!(io::stdin().is_terminal(), "this would delete {what} for good; pass --yes to do so");
    eprint!("Delete {what} for good? [y/N] ");
    match io::stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase().as_str()
    {
        "y" | "yes" => Ok(()),
        _ => bail!("nothing was deleted"),
    }
}
