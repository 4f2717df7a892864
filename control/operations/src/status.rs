//! Reports each subscriber's backlog and state.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use leat_broker::inspect::{Backlog, Effort};
use leat_channel::LogError;
use leat_dispatcher::{Reachability, Subscriber};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::names::{short_name, subscriber_name};
use crate::open_channels::OpenChannel;
use crate::views::merged;
use crate::{Operations, Outcome, Reporter, controls};

const RECENT_ERROR_AGE: Duration = Duration::from_secs(300);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Request {
    namespace: Option<String>,
    /// The name of a subscriber, a channel or a flow.
    resource: Option<String>,
}

pub(crate) struct Row {
    pub name: String,
    /// `None` for a subscriber that no longer exists but has left dead letters.
    pub subscriber: Option<Arc<Subscriber>>,
    pub backlog: Backlog,
    pub dead: u64,
    pub controls: Vec<String>,
    /// The error of a retry from before the start, or from another replica.
    stored_error: Option<String>,
}

impl OpenChannel {
    pub async fn rows(&self, effort: Effort) -> Result<Vec<Row>, LogError> {
        let mut backlogs = self.channel.backlogs(effort).await?;
        // Dead letters are counted after the backlogs, so that no event is missed: an event leaves
        // the backlog only once it is in the dead-letter queue.
        let log = self.channel.log();
        let dead = match log.dead_letter_counts().await {
            // The log has a warning for this, and the backlogs are still worth showing.
            Err(_)
                if log
                    .warnings()
                    .iter()
                    .any(|warning| warning.kind != leat_channel::WarningKind::Fragile) =>
            {
                Default::default()
            }
            counts => counts?,
        };
        let gone = dead.keys().filter(|id| !self.channel.has_subscriber(id));
        backlogs.extend(gone.map(|id| (id.clone(), Backlog::default())));
        let repeats = self.channel.ingress_stats.repeats.get();
        let window = self
            .channel
            .dedup_window()
            .await
            .and_then(|window| jiff::SignedDuration::try_from(window).ok());
        let dedup = window.map(|window| {
            format!("its channel drops repeats within {window:#} ({repeats} so far)")
        });
        let mut stored_errors = HashMap::new();
        for (id, _) in backlogs.iter().filter(|(id, backlog)| {
            backlog.retrying > 0 && self.channel.reachability(id) == Reachability::Untried
        }) {
            if let Ok(Some(failure)) = self.channel.stored_failure(id).await {
                stored_errors
                    .insert(id.clone(), format!("{}: {}", failure.destination, failure.message));
            }
        }
        let rows = backlogs.into_iter().map(|(id, backlog)| Row {
            stored_error: stored_errors.remove(&id),
            name: subscriber_name(&self.key, &id),
            controls: controls::in_force(&self.channel, &id)
                .into_iter()
                .chain(dedup.clone())
                .collect(),
            subscriber: self.channel.subscriber(&id),
            dead: dead.get(&id).copied().unwrap_or(0),
            backlog,
        });
        Ok(rows.collect())
    }
}

impl Row {
    /// Why the last delivery failed or waits, if it did.
    pub fn last_error(&self) -> Option<String> {
        match self.subscriber.as_ref()?.reachability() {
            Reachability::Failing(why) => Some(why),
            Reachability::Untried => self.stored_error.clone(),
            Reachability::Reachable => None,
        }
    }

    /// Whether the last failure still matters: it is recent, or there is a backlog or a dead
    /// letter.
    pub fn has_recent_error(&self) -> bool {
        let is_recent = self
            .subscriber
            .as_ref()
            .and_then(|subscriber| subscriber.last_failure())
            .is_some_and(|at| at.elapsed() < RECENT_ERROR_AGE);
        is_recent || self.backlog.events + self.dead > 0
    }

    /// What its channel's storage keeps it from doing, if anything.
    pub fn storage_error(&self, open_channel: &OpenChannel) -> Option<String> {
        let subscriber = self.subscriber.as_ref()?;
        let warning = open_channel.channel.log().subscriber_warning(subscriber.id());
        let error = subscriber.storage_error().filter(|_| self.backlog.given_up > 0);
        warning.map(|warning| warning.to_string()).or(error)
    }

    pub fn is_paused(&self) -> bool {
        self.subscriber.as_ref().is_some_and(|subscriber| subscriber.route().controls.is_paused)
    }

    pub fn to_json(&self, open_channel: &OpenChannel) -> Value {
        let (Backlog { events, is_estimate, in_flight, retrying, delayed, oldest, .. }, subscriber) =
            (self.backlog, self.subscriber.as_ref());
        json!({
            "namespace": open_channel.key.namespace,
            "subscriber": self.name,
            "channel": short_name(&open_channel.key),
            "exists": subscriber.is_some(),
            "backlog": events,
            "estimated": is_estimate,
            "oldest": oldest,
            "inFlight": in_flight,
            "retrying": retrying,
            "delayed": delayed,
            "dropped": subscriber.map_or(0, |subscriber| subscriber.metrics.dropped.get()),
            "dead": self.dead,
            "delivered": subscriber.map_or(0, |subscriber| subscriber.metrics.delivered.get()),
            "failedAttempts": subscriber.map_or(0, |subscriber| subscriber.metrics.failed.get()),
            "paused": self.is_paused(),
            "failing": self.stored_error.is_some() || self.last_error().is_some() && subscriber.and_then(|subscriber| subscriber.last_failure()).is_some_and(|at| at.elapsed() < RECENT_ERROR_AGE),
            "stall": subscriber.and_then(|subscriber| open_channel.channel.stall(subscriber.id())).map(|stall| stall.cause),
            "controls": self.controls,
            "error": self.storage_error(open_channel).or_else(|| self.last_error()),
        })
    }
}

impl Operations {
    pub(crate) async fn status(&self, request: Request, reporter: &Reporter) -> Outcome {
        let (namespace, mut unknown) = (request.namespace.as_deref(), Vec::new());
        let (lookup_namespace, name) = (namespace.unwrap_or("default"), request.resource.as_ref());
        let mut joining = self.joining(namespace);
        let channels = |name| {
            self.flow_channels(lookup_namespace, name).map_or_else(
                || self.find_channel(lookup_namespace, name).map(|found| vec![found]),
                Ok,
            )
        };
        let (only, open_channels) = match name.map(|name| (name, channels(name))) {
            None => {
                unknown = self.closed_channels(namespace);
                (None, self.open_channels(namespace))
            }
            Some((_, Ok(open_channels))) => (None, open_channels),
            Some((name, _)) => match joining.iter().find(|(key, _)| short_name(key) == *name) {
                Some((_, open_channel)) => (Some(name), vec![open_channel.clone()]),
                None => (Some(name), vec![self.subscriber(lookup_namespace, name)?.0]),
            },
        };
        joining.retain(|(key, open_channel)| {
            open_channels.iter().any(|selected| selected.key == open_channel.key)
                && only.is_none_or(|name| *name == short_name(key))
        });
        unknown.extend(joining.iter().map(|(key, _)| format!("{key}: it has yet to subscribe")));
        let lagging = name.and_then(|name| self.lagging(lookup_namespace, name));
        unknown.extend(lagging.clone());
        let moved = || -> u64 {
            open_channels
                .iter()
                .map(|open_channel| open_channel.channel.ingress_stats.from_within.get())
                .sum()
        };
        let (moved_before, mut is_drained) = (moved(), true);
        for open_channel in &open_channels {
            // The spool is counted before the backlog, so that no event is missed: an event leaves
            // a source's spool only once it is in the outbox.
            let spooled =
                self.runtime.outbox(&open_channel.key).map_or(0, |outbox| outbox.state().waiting());
            let mut rows = open_channel.rows(Effort::Thorough).await;
            rows.iter_mut().flatten().for_each(|row| row.backlog.events += spooled);
            unknown.extend(rows.as_ref().err().map(|why| format!("{}: {why}", open_channel.key)));
            for row in rows.iter().flatten().filter(|row| only.is_none_or(|name| *name == row.name))
            {
                let repairs = self.repairs.describe(&open_channel.key.namespace, &row.name);
                is_drained &=
                    row.backlog.events == 0 && !row.backlog.is_estimate && repairs.is_empty();
                reporter.item(merged(row.to_json(open_channel), json!({"repairs": repairs}))).await;
            }
        }

        // While the channels were counted, an event may have moved from one that was not yet
        // counted to one that already was. So nothing counts as drained if any event moved.
        is_drained &= unknown.is_empty() && moved() == moved_before;
        let mut result = json!({"drained": is_drained, "unknown": unknown});
        if name.is_some()
            && self.runtime.host.is_none()
            && open_channels.iter().any(|open| open.channel.log().is_shared())
        {
            result["shared"] = true.into();
        }
        if lagging.is_some() {
            result["lagging"] = true.into();
        }
        Ok(result)
    }
}
