//! Keeps a replica that is cut off from the API server from undoing edits that it has not seen.
//!
//! Whoever serves a partition of a shared channel applies its own filters there. So each edit leaves its resource
//! version in the channel, and a replica whose rules are older leaves the deliveries to the others. It still takes
//! events.

use std::time::{Duration, Instant};

use leat_broker::Channel;
use leat_resources::kinds::{BROKER, SUBSCRIPTION, TRIGGER};
use leat_resources::{Key, Kind, Object};

use super::Runtime;

use crate::context::Context;

/// The value is a resource version in decimal. This is a stored format.
const METADATA_KEY: &str = "rules";
const INTERVAL: Duration = Duration::from_secs(2);
pub(super) const OUTDATED: &str =
    "its channel has been edited since this replica last heard from the API server";

impl Runtime {
    /// Notes in the channel that these versions of its subscribers are about to be in force. A failure is left to
    /// the edit to report.
    pub(super) async fn record_rules(
        &self,
        (endpoint, channel): (&Key, &Channel),
        subscribers: impl Iterator<Item = &Object>,
    ) {
        let Some(host) = self.host.as_ref().filter(|_| channel.log().is_shared()) else { return };
        let latest =
            subscribers.filter_map(|object| object.metadata.resource_version.parse().ok()).max();
        let (recorded, position) =
            (recorded(channel).await, Some(host.position(&subscribers_of(endpoint))));
        // A version that the leader has never seen is from an earlier cluster, or from before a restore.
        let is_foreign = recorded > position && host.is_live() && *host.leadership().borrow();
        if let Some(version) =
            if is_foreign { position } else { latest.filter(|_| latest > recorded) }
        {
            let _ = channel.log().save_metadata(METADATA_KEY, Some(version.to_string())).await;
        }
    }

    pub(super) async fn is_outdated(&self, endpoint: &Key, channel: &Channel) -> bool {
        let Some(host) =
            self.host.as_ref().filter(|host| !host.is_live() && channel.log().is_shared())
        else {
            return false;
        };
        recorded(channel).await > Some(host.position(&subscribers_of(endpoint)))
    }

    /// Closes a channel whose subscribers are outdated, so that it opens again without them.
    pub(super) async fn leave_if_outdated(&self, endpoint: &Key, context: &Context) {
        let Some(host) = self.host.clone().filter(|_| has_subscribers(endpoint)) else { return };
        let channel = self.channel(endpoint);
        if channel.as_ref().is_some_and(|channel| !channel.log().is_shared()) {
            return;
        }
        let checked = Instant::now();
        context.recheck_when(move || checked.elapsed() >= INTERVAL && !host.is_live());
        if let Some(channel) = channel
            && !channel.subscribers().is_empty()
            && self.is_outdated(endpoint, &channel).await
        {
            self.disconnect(endpoint, OUTDATED).await;
        }
    }
}

async fn recorded(channel: &Channel) -> Option<u64> {
    channel.log().metadata(METADATA_KEY).await.ok()??.parse().ok()
}

pub(super) fn has_subscribers(endpoint: &Key) -> bool {
    endpoint.kind == &BROKER || endpoint.kind.is_backing_channel()
}

pub(super) fn subscribing_kind(endpoint: &Key) -> &'static Kind {
    if endpoint.kind == &BROKER { &TRIGGER } else { &SUBSCRIPTION }
}

fn subscribers_of(endpoint: &Key) -> Key {
    Key::new(subscribing_kind(endpoint), &endpoint.namespace, "")
}
