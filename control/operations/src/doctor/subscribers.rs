//! Checks that each subscriber's events are being delivered.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use leat_broker::{Stall, StallReason};

use super::{Finding, command};
use crate::open_channels::OpenChannel;
use crate::status::Row;

const OLD_BACKLOG: SignedDuration = SignedDuration::from_mins(5);
const OLD_RETRY: SignedDuration = SignedDuration::from_secs(30);

/// Maps each address that cannot be reached to the reason. The flag is set for an outside endpoint, which
/// may be refused an address that others can use.
pub(super) type Unreachable = HashMap<(String, bool), String>;

pub(super) fn deliveries(
    OpenChannel { key, channel }: &OpenChannel,
    row: &Row,
    paused_resource: &str,
    unreachable: &Unreachable,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |check: &'static str, cause: String, next: String| {
        findings
            .push(Finding { resource: row.name.clone(), ..Finding::data(key, check, cause, next) });
    };
    let row_command = |words: &str| command(words, &row.name, &key.namespace);
    let subscriber = row.subscriber.as_ref();
    let route = subscriber.map(|subscriber| subscriber.route());
    let is_external = route.as_ref().is_some_and(|route| route.controls.is_external);
    let targets = route.into_iter().flat_map(|route| {
        [
            ("sink", Some(route.subscriber)),
            ("reply address", route.reply),
            ("dead-letter sink", route.dead_letter_sink),
        ]
    });
    let mut is_explained = false;
    for (role, target) in targets {
        if let Some(((address, _), why)) = target.and_then(|target| {
            unreachable.get_key_value(&(target.address().to_owned(), role == "sink" && is_external))
        }) {
            add(
                "sink",
                format!("its {role} {address} cannot be reached: {why}"),
                "start it, or correct its address".into(),
            );
            is_explained = true;
        }
    }
    let age =
        row.backlog.due_since.map(|due| Timestamp::now().duration_since(due)).unwrap_or_default();
    if let Some(warning) =
        subscriber.and_then(|subscriber| channel.log().subscriber_warning(subscriber.id()))
    {
        add("storage", warning.cause, warning.next);
    }
    if let Some(why) = channel
        .history()
        .and_then(|history| history.failure())
        .filter(|_| subscriber.is_some_and(|subscriber| subscriber.route().controls.keeps_history))
    {
        add(
            "history",
            format!("its attempts are not being recorded: {why}"),
            "see to that storage; deliveries go on".into(),
        );
    }
    // A sink that has refused one event may well be right, so the finding is that about the dead letter.
    let is_refusal = row.dead > 0
        && row.backlog.retrying == 0
        && subscriber.is_some_and(|subscriber| subscriber.has_refused_an_event());
    let stall = subscriber.and_then(|subscriber| channel.stall(subscriber.id()));
    if let Some((Stall { cause, .. }, next)) = stall.clone().zip(stall.as_ref().and_then(remedy)) {
        add("stall", format!("{} event(s) stand still: {cause}", row.backlog.events), next.into());
    } else if row.is_paused() && row.backlog.events > 0 {
        add(
            "paused",
            format!(
                "it is paused, and {}{} event(s) wait",
                if row.backlog.is_estimate { "about " } else { "" },
                row.backlog.events
            ),
            command("resume", paused_resource, &key.namespace),
        );
    } else if let Some(older) =
        subscriber.and_then(|subscriber| channel.predecessor(subscriber.id()))
        && row.backlog.events > 0
    {
        add(
            "backlog",
            format!("{} event(s) follow those of {older}, to keep their order", row.backlog.events),
            format!(
                "let that one drain; {} discards its events",
                command("delete", &older, &key.namespace)
            ),
        );
    } else if let Some(why) = subscriber
        .filter(|subscriber| !subscriber.is_holding())
        .and_then(|subscriber| subscriber.waits_for())
        && !is_explained
        && row.backlog.events > 0
    {
        add(
            "sink",
            format!("its events wait: {why}"),
            "see to that; they go on by themselves".into(),
        );
    } else if let Some(why) =
        row.last_error().filter(|_| !is_explained && !is_refusal && row.has_recent_error())
    {
        add(
            "sink",
            format!("its last delivery failed: {why}"),
            "mend the sink; `leat trace ID` shows its answer".into(),
        );
    } else if !is_explained && row.backlog.retrying > row.backlog.given_up && age > OLD_RETRY {
        add(
            "backlog",
            format!("{} event(s) have failed, and wait for their retries", row.backlog.retrying),
            "`leat trace ID` shows the sink's answer".into(),
        );
    } else if !is_explained && age > OLD_BACKLOG {
        let cause = format!(
            "its oldest event has waited {} minutes, among {}",
            age.as_mins(),
            row.backlog.events
        );
        add(
            "backlog",
            cause,
            "see `leat status`; speed the sink up, or raise leat.dev/max-concurrency".into(),
        );
    }
    if let count @ 1.. = row.backlog.given_up {
        add(
            "givenUp",
            format!(
                "{count} event(s) were given up, and wait for a dead-letter sink or for room in the queue{}",
                subscriber
                    .and_then(|subscriber| subscriber.storage_error())
                    .map(|why| format!(": {why}"))
                    .unwrap_or_default(),
            ),
            "mend that sink, or make room; they move within seconds".into(),
        );
    }
    if row.dead > 0 {
        let then = match subscriber {
            Some(_) => row_command("dlq redrive"),
            None => format!("{} or {}", row_command("dlq export"), row_command("dlq purge")),
        };
        add(
            "deadLetters",
            format!(
                "it has {} dead letter(s){}",
                row.dead,
                row.last_error()
                    .filter(|_| is_refusal)
                    .map(|why| format!("; the last was refused: {why}"))
                    .unwrap_or_default()
            ),
            format!("see {}, then {then}", row_command("dlq list")),
        );
    }
    findings
}

/// Returns the next step for a stall that no other check finds.
fn remedy(stall: &Stall) -> Option<&'static str> {
    match stall.reason {
        StallReason::Storage => Some("mend its storage; they go on by themselves"),
        StallReason::NoAnswer => {
            Some("see what the sink is doing, or set a shorter delivery.timeout")
        }
        StallReason::Memory => Some("mend the sinks that do not answer, or raise --memory-budget"),
        StallReason::Delay => Some("spread them over more partitions, or let them wait"),
        StallReason::RateLimit => Some("raise that limit, or let them wait"),
        StallReason::Unknown => Some("see the server's log; restart Leat, and please report this"),
        StallReason::Paused | StallReason::Order | StallReason::Sink | StallReason::Retry => None,
    }
}
