//! Compares what `leat status`, `leat doctor` and `leat trace` report with what the sinks saw.

use std::collections::HashMap;

use axum::http::StatusCode;
use serde_json::Value;

use super::history::{Message, Post, Record};
use super::oracle::{Fault, Violation};
use super::topology::{Holder, Id, Part, holder_name};

/// The status with which each part's sink ended each posted event, for those that have ended.
type Endings = HashMap<(Id, u32), StatusCode>;

/// Checks the rows of `leat status`. They were read before the record was, so whatever is
/// undelivered now must be in their backlogs.
pub fn check_status(record: &Record, rows: &[Value]) -> Vec<Violation> {
    let (endings, mut violations) = (endings(record), Vec::new());
    for (id, holder, part) in named_parts(record) {
        let name = holder.subscriber_name(part).unwrap();
        let Some(row) = rows.iter().find(|row| row["subscriber"] == name) else {
            violations.push((Fault::Misreported, format!("status lacks {name}")));
            continue;
        };
        let owed = owed(record, &endings, id, part);
        let taken = record
            .receipts
            .iter()
            .filter(|receipt| receipt.id == part.id && receipt.status.is_success());
        let count = |field: &str| row[field].as_u64().unwrap();
        if (count("backlog") < owed && row["estimated"] == false)
            || count("delivered") > taken.count() as u64
            || row["paused"] != part.controls.paused
        {
            violations.push((Fault::Misreported, format!("{owed} are owed, and status has {row}")));
        }
    }
    violations
}

/// The subscribers that have yet to deliver some event, and that none of the doctor's `findings`
/// names.
pub fn overdue_in_silence(record: &Record, findings: &[Value]) -> Vec<String> {
    let endings = endings(record);
    let overdue = named_parts(record).filter(|(id, _, part)| owed(record, &endings, *id, part) > 0);
    let names = overdue.filter_map(|(_, holder, part)| holder.subscriber_name(part));
    names.filter(|name| findings.iter().all(|finding| finding["resource"] != *name)).collect()
}

/// How many accepted events the part surely has yet to deliver.
fn owed(record: &Record, endings: &Endings, id: Id, part: &Part) -> u64 {
    let is_owed = |(post, number): &(&Post, u32)| {
        post.holder == id
            && post.is_accepted
            && surely_takes(record, post, *number, part) == Some(true)
            && !endings.contains_key(&(part.id, *number))
    };
    record.posts.iter().zip(0..).filter(is_owed).count() as u64
}

/// Checks the output of `leat trace` for an event whose deliveries have all ended.
pub fn check_trace(record: &Record, number: u32, trace: &Value) -> Vec<Violation> {
    let (post, endings) = (&record.posts[number as usize], endings(record));
    let is_the_post = |item: &&Value| {
        let channel = item["channel"].as_str().unwrap();
        channel.ends_with(&format!("/{}", holder_name(post.holder))) && item["type"] != "reply"
    };
    let arrival = trace["items"].as_array().into_iter().flatten().find(is_the_post);
    let deliveries = arrival.and_then(|arrival| arrival["deliveries"].as_array());
    let mut violations = Vec::new();
    for (_, holder, part) in named_parts(record).filter(|(id, ..)| *id == post.holder) {
        let name = holder.subscriber_name(part).unwrap();
        let delivery =
            deliveries.into_iter().flatten().find(|delivery| delivery["subscriber"] == name);
        let state = delivery.and_then(|delivery| delivery["state"].as_str()).unwrap_or("missing");
        let truth = match endings.get(&(part.id, number)) {
            Some(status) if status.is_success() => "delivered",
            Some(_) => "dead-lettered",
            None => "not matched",
        };
        // Trace may not know about events from before a change of filter, but it must not say
        // anything false.
        let is_as_it_was = |holder: &&Holder| {
            holder
                .part(part.id)
                .is_some_and(|then| (then.name, then.types) == (part.name, part.types))
        };
        let since = record.versions.iter().filter(|version| version.until >= post.began);
        let mut since = since.map(|version| version.topology.holders.get(&post.holder));
        let is_unchanged = since.all(|holder| holder.filter(is_as_it_was).is_some());
        // The event may have been delivered under the part's other name.
        let is_renamed =
            record.versions.iter().filter(|version| version.until >= post.began).any(|version| {
                version
                    .topology
                    .parts()
                    .any(|(_, then)| then.id == part.id && then.name != part.name)
            });
        let is_inconclusive = state == "unknown" || (is_renamed && state == "not matched");
        if state != truth && (is_unchanged || !is_inconclusive) {
            let what =
                format!("event {number} was {truth} at {name}, and trace has {state}: {trace}");
            violations.push((Fault::Misreported, what));
        }
    }
    violations
}

/// The Triggers and Subscriptions that are declared now, and lead to a sink.
fn named_parts(record: &Record) -> impl Iterator<Item = (Id, &Holder, &Part)> {
    let holders = record.versions.last().into_iter().flat_map(|version| &version.topology.holders);
    let holders = holders.filter(|(_, holder)| !holder.kind.is_flow());
    let parts =
        holders.flat_map(|(id, holder)| holder.parts.iter().map(move |part| (*id, holder, part)));
    parts.filter(|(.., part)| part.feeds.is_none())
}

/// Whether the part, under its present name, takes the event; `None` if versions differ on that.
fn surely_takes(record: &Record, post: &Post, number: u32, part: &Part) -> Option<bool> {
    let versions = record
        .versions
        .iter()
        .filter(|version| version.from <= post.ended && version.until >= post.began);
    let mut answers = versions.map(|version| {
        let holder = version.topology.holders.get(&post.holder);
        let mut takers = holder
            .into_iter()
            .flat_map(|holder| holder.takers(Message::posted(number).event_type()));
        takers.any(|then| (then.id, then.name) == (part.id, part.name))
    });
    answers.next().filter(|first| answers.all(|other| other == *first))
}

fn endings(record: &Record) -> Endings {
    let roles: HashMap<_, _> =
        named_parts(record).map(|(.., part)| (part.id, part.role())).collect();
    let ended = record.receipts.iter().filter(|receipt| {
        !receipt.status.is_server_error()
            && roles.get(&receipt.id) == Some(&receipt.role)
            && receipt.message == Message::posted(receipt.message.number)
    });
    ended.map(|receipt| ((receipt.id, receipt.message.number), receipt.status)).collect()
}
