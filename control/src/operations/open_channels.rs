//! Finds channels and subscribers by the names that users know them by.

use std::sync::Arc;
use std::time::Duration;

use leat_broker::Channel;
use leat_broker::inspect::Incarnation;
use leat_channel::{Log, SubscriberId};
use leat_dispatcher::Subscriber;
use leat_resources::kinds::{
    API_SERVER_SOURCE, BROKER, CHANNEL, IN_MEMORY_CHANNEL, KAFKA_CHANNEL, KAFKA_SOURCE, PARALLEL,
    PING_SOURCE, SEQUENCE, SLED_CHANNEL, SUBSCRIPTION, TRIGGER, WEBHOOK_SOURCE,
};
use leat_resources::{Key, Kind, Object};
use leat_sources::SINK;
use serde::Deserialize;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{sleep, timeout};

use super::{Operations, Outcome};
use crate::plan::{channel_of, entry_of, subscriber_id};

const DELETION_TIMEOUT: Duration = Duration::from_secs(2);
const DELETION_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The kinds whose resources hold events for subscribers, in the order in which events tend to flow.
const CHANNEL_KINDS: &[&Kind] = &[
    &PING_SOURCE,
    &API_SERVER_SOURCE,
    &KAFKA_SOURCE,
    &WEBHOOK_SOURCE,
    &BROKER,
    &IN_MEMORY_CHANNEL,
    &SLED_CHANNEL,
    &KAFKA_CHANNEL,
];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Scope {
    /// `None` means every namespace.
    pub namespace: Option<String>,
}

/// An open channel, with the key of the resource that it belongs to.
#[derive(Clone)]
pub(super) struct OpenChannel {
    pub key: Key,
    pub channel: Arc<Channel>,
}

/// A log that is open for access to its dead letters. Its channel may have been deleted.
pub(super) struct DeadLetterQueue {
    pub log: Arc<dyn Log>,
    lock: Option<OwnedMutexGuard<()>>,
}

/// Returns the name that users know a resource by, such as `trigger/orders`.
pub fn short_name(key: &Key) -> String {
    format!("{}/{}", key.kind.singular(), key.name)
}

/// Returns the name that users know a subscriber by. A source's only subscriber has the source's
/// name.
pub(super) fn subscriber_name(channel: &Key, id: &str) -> String {
    if id == SINK { short_name(channel) } else { id.to_owned() }
}

impl Operations {
    pub(super) fn open_channels(&self, namespace: Option<&str>) -> Vec<OpenChannel> {
        let objects = CHANNEL_KINDS.iter().flat_map(|kind| self.store.list(kind, namespace).0);
        let open_channel =
            |key: Key| Some(OpenChannel { channel: self.runtime.channel(&key)?, key });
        objects.filter_map(|object| open_channel(object.key())).collect()
    }

    /// Lists the channels that should be open but are not, each with the reason. Nothing is known
    /// about their events.
    pub(super) fn closed_channels(&self, namespace: Option<&str>) -> Vec<String> {
        let objects = CHANNEL_KINDS.iter().flat_map(|kind| self.store.list(kind, namespace).0);
        let closed = objects.filter(|object| self.runtime.channel(&object.key()).is_none());
        let why = |object: Arc<Object>| {
            let failure = object.status.ready().filter(|ready| !ready.is_true())?;
            Some(format!("{}: {}", object.key(), failure.message))
        };
        closed.filter_map(why).collect()
    }

    /// Lists the subscribers that are declared on an open channel but have not subscribed to it
    /// yet.
    pub(super) fn joining(&self, namespace: Option<&str>) -> Vec<(Key, OpenChannel)> {
        let declared = [&TRIGGER, &SUBSCRIPTION]
            .into_iter()
            .flat_map(|kind| self.store.list(kind, namespace).0);
        let joining = |object: Arc<Object>| {
            let key = channel_of(&object, &self.store)?;
            let channel = self
                .runtime
                .channel(&key)
                .filter(|channel| !channel.has_subscriber(&subscriber_id(&object)))?;
            Some((object.key(), OpenChannel { key, channel }))
        };
        declared.filter_map(joining).collect()
    }

    /// Finds an open channel by its short name. The name of a Channel finds its backing channel.
    pub(super) fn find_channel(&self, namespace: &str, name: &str) -> Outcome<OpenChannel> {
        let generic = name.strip_prefix("channel/").map(|name| Key::new(&CHANNEL, namespace, name));
        let backing = generic.and_then(|key| entry_of(&*self.store.get(&key)?));
        let name = backing.map_or(name.to_owned(), |key| short_name(&key));
        let found = self
            .open_channels(Some(namespace))
            .into_iter()
            .find(|candidate| short_name(&candidate.key) == name);
        Ok(found.ok_or(format!(
            "{name} is no open Broker or channel in {namespace}; see `leat get all`"
        ))?)
    }

    /// The open channels of a Sequence or a Parallel, those that drain included.
    pub(super) fn flow_channels(&self, namespace: &str, name: &str) -> Option<Vec<OpenChannel>> {
        let flow = self.named(&[&SEQUENCE, &PARALLEL], namespace, name)?;
        let mut open_channels = self.open_channels(Some(namespace));
        open_channels.retain(|open_channel| {
            self.store.get(&open_channel.key).is_some_and(|channel| channel.is_owned_by(&flow))
        });
        Some(open_channels).filter(|open_channels| !open_channels.is_empty())
    }

    /// The resource that has this [`short_name`], if it is of one of these kinds.
    pub(super) fn named(
        &self,
        kinds: &[&'static Kind],
        namespace: &str,
        name: &str,
    ) -> Option<Arc<Object>> {
        let (kind, name) = name.split_once('/')?;
        let kind = kinds.iter().find(|candidate| candidate.singular() == kind)?;
        self.store.get(&Key::new(kind, namespace, name))
    }

    pub(super) fn subscriber(
        &self,
        namespace: &str,
        name: &str,
    ) -> Outcome<(OpenChannel, Arc<Subscriber>)> {
        let found = self.open_channels(Some(namespace)).into_iter().find_map(|open_channel| {
            let id =
                SubscriberId::from(if short_name(&open_channel.key) == name { SINK } else { name });
            Some((open_channel.clone(), open_channel.channel.subscriber(&id)?))
        });
        Ok(found.ok_or(format!(
            "{name} is no subscriber of an open channel in {namespace}; see `leat status`"
        ))?)
    }

    /// Returns what is needed to tell the dead letters that `id` has left in `channel` from those
    /// of an earlier subscriber with that name. Returns `None` if no Trigger or Subscription has
    /// the name now.
    pub(super) async fn incarnation(
        &self,
        channel: &Key,
        id: &SubscriberId,
    ) -> Outcome<Option<Arc<Incarnation>>> {
        let named = self.named(&[&TRIGGER, &SUBSCRIPTION], &channel.namespace, id);
        let Some(created) = named.and_then(|object| object.metadata.creation_timestamp) else {
            return Ok(None);
        };
        Ok(Some(Arc::new(match self.runtime.channel(channel) {
            Some(open) => open.incarnation(id, created).await?,
            None => Incarnation::elsewhere(created),
        })))
    }

    /// The deleted channels that have left dead letters.
    pub(super) async fn deleted_channels(&self, namespace: Option<&str>) -> Vec<Key> {
        let mut keys = self.runtime.folders(CHANNEL_KINDS).await;
        keys.retain(|key| {
            namespace.is_none_or(|wanted| wanted == key.namespace) && self.is_deleted(key)
        });
        keys
    }

    /// Every channel that may have dead letters.
    pub(super) async fn queues(&self, namespace: Option<&str>) -> Vec<Key> {
        // A channel that is being deleted is listed neither as open nor as deleted, so this waits a
        // while for deletions to finish.
        let deletions_end = async {
            while CHANNEL_KINDS.iter().any(|kind| !self.store.deleted(kind, None).is_empty()) {
                sleep(DELETION_POLL_INTERVAL).await;
            }
        };
        let _ = timeout(DELETION_TIMEOUT, deletions_end).await;
        let open = self.open_channels(namespace).into_iter().map(|open_channel| open_channel.key);
        open.chain(self.deleted_channels(namespace).await).collect()
    }

    /// Opens the dead-letter queue of an open or a deleted channel. Returns `None` if the channel
    /// has gone meanwhile.
    pub(super) async fn queue(&self, key: &Key) -> Outcome<Option<DeadLetterQueue>> {
        if let Some(channel) = self.runtime.channel(key) {
            return Ok(Some(DeadLetterQueue { log: channel.log().clone(), lock: None }));
        }
        let lock = self.deleted_channel_lock.clone().lock_owned().await;
        if !self.deleted_channels(Some(&key.namespace)).await.contains(key) {
            return Ok(None);
        }
        self.runtime.stop_expecting_folder(key).await?;
        Ok(Some(DeadLetterQueue { log: self.runtime.sled_log(key).await?, lock: Some(lock) }))
    }

    fn is_deleted(&self, key: &Key) -> bool {
        self.store.get(key).is_none() && self.store.deleted(key.kind, Some(key)).is_empty()
    }
}

impl Drop for DeadLetterQueue {
    /// Removes a deleted channel's folder once its last dead letter is gone. A folder that still
    /// has events is kept: its channel was not deleted but has lost its resource, and waits for
    /// that to be declared again.
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take() {
            let log = self.log.clone();
            tokio::spawn(async move {
                let is_empty = log.dead_letters(None, 1).await.is_ok_and(|left| left.is_empty())
                    && log.usage().is_some_and(|usage| usage.events == 0);
                if !is_empty || log.destroy().await.is_err() {
                    log.close().await;
                }
                drop(lock);
            });
        }
    }
}
