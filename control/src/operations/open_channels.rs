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

const DELETION_PATIENCE: Duration = Duration::from_secs(2);
const DELETION_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The kinds whose resources hold events for subscribers, in the order in which events tend to flow.
const HOLDERS: &[&Kind] = &[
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
    /// `None` is every one.
    pub namespace: Option<String>,
}

/// An open channel.
#[derive(Clone)]
pub(super) struct OpenChannel {
    pub key: Key,
    pub channel: Arc<Channel>,
}

/// A log with dead letters, whose channel may have been deleted.
pub(super) struct Queue {
    pub log: Arc<dyn Log>,
    turn: Option<OwnedMutexGuard<()>>,
}

/// Such as `trigger/orders`.
pub fn short_name(key: &Key) -> String {
    format!("{}/{}", key.kind.singular(), key.name)
}

/// A source's one subscriber goes by the source's name.
pub(super) fn subscriber_name(channel: &Key, id: &str) -> String {
    if id == SINK { short_name(channel) } else { id.to_owned() }
}

impl Operations {
    pub(super) fn places(&self, namespace: Option<&str>) -> Vec<OpenChannel> {
        let objects = HOLDERS.iter().flat_map(|kind| self.store.list(kind, namespace).0);
        let place = |key: Key| Some(OpenChannel { channel: self.runtime.channel(&key)?, key });
        objects.filter_map(|object| place(object.key())).collect()
    }

    /// Those that should be open and are not, each with why. Nothing is known of their events.
    pub(super) fn closed_channels(&self, namespace: Option<&str>) -> Vec<String> {
        let objects = HOLDERS.iter().flat_map(|kind| self.store.list(kind, namespace).0);
        let closed = objects.filter(|object| self.runtime.channel(&object.key()).is_none());
        let why = |object: Arc<Object>| {
            let failure = object.status.ready().filter(|ready| !ready.is_true())?;
            Some(format!("{}: {}", object.key(), failure.message))
        };
        closed.filter_map(why).collect()
    }

    /// The subscribers that are declared on an open channel, and are not on it yet.
    pub(super) fn joining(&self, namespace: Option<&str>) -> Vec<(Key, OpenChannel)> {
        let declared = [&TRIGGER, &SUBSCRIPTION]
            .into_iter()
            .flat_map(|kind| self.store.list(kind, namespace).0);
        let joining = |object: Arc<Object>| {
            let key = channel_of(&object, &self.store)?;
            let channel = self
                .runtime
                .channel(&key)
                .filter(|own| !own.has_subscriber(&subscriber_id(&object)))?;
            Some((object.key(), OpenChannel { key, channel }))
        };
        declared.filter_map(joining).collect()
    }

    /// A Channel stands for the one that backs it.
    pub(super) fn place(&self, namespace: &str, name: &str) -> Outcome<OpenChannel> {
        let generic = name.strip_prefix("channel/").map(|name| Key::new(&CHANNEL, namespace, name));
        let backing = generic.and_then(|key| entry_of(&*self.store.get(&key)?));
        let name = backing.map_or(name.to_owned(), |key| short_name(&key));
        let found =
            self.places(Some(namespace)).into_iter().find(|own| short_name(&own.key) == name);
        Ok(found.ok_or(format!(
            "{name} is no open Broker or channel in {namespace}; see `leat get all`"
        ))?)
    }

    /// The open channels of a Sequence or a Parallel, those that drain included.
    pub(super) fn flow_places(&self, namespace: &str, name: &str) -> Option<Vec<OpenChannel>> {
        let flow = self.named(&[&SEQUENCE, &PARALLEL], namespace, name)?;
        let mut places = self.places(Some(namespace));
        places.retain(|place| self.store.get(&place.key).is_some_and(|it| it.is_owned_by(&flow)));
        Some(places).filter(|places| !places.is_empty())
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
        let found = self.places(Some(namespace)).into_iter().find_map(|place| {
            let id = SubscriberId::from(if short_name(&place.key) == name { SINK } else { name });
            Some((place.clone(), place.channel.subscriber(&id)?))
        });
        Ok(found.ok_or(format!(
            "{name} is no subscriber of an open channel in {namespace}; see `leat status`"
        ))?)
    }

    /// What tells the letters that `id` has left in `channel` from an earlier subscriber's. `None`
    /// if no Trigger or Subscription has that name now.
    pub(super) async fn incarnation(
        &self,
        channel: &Key,
        id: &SubscriberId,
    ) -> Outcome<Option<Arc<Incarnation>>> {
        let named = self.named(&[&TRIGGER, &SUBSCRIPTION], &channel.namespace, id);
        let Some(created) = named.and_then(|it| it.metadata.creation_timestamp) else {
            return Ok(None);
        };
        Ok(Some(Arc::new(match self.runtime.channel(channel) {
            Some(open) => open.incarnation(id, created).await?,
            None => Incarnation::elsewhere(created),
        })))
    }

    /// The deleted channels that have left dead letters.
    pub(super) async fn remains(&self, namespace: Option<&str>) -> Vec<Key> {
        let mut keys = self.runtime.folders(HOLDERS).await;
        keys.retain(|key| namespace.is_none_or(|own| own == key.namespace) && self.is_deleted(key));
        keys
    }

    /// Every channel that may have dead letters.
    pub(super) async fn queues(&self, namespace: Option<&str>) -> Vec<Key> {
        // One that is being deleted is neither open nor among the remains.
        let deletions_end = async {
            while HOLDERS.iter().any(|kind| !self.store.deleted(kind, None).is_empty()) {
                sleep(DELETION_POLL_INTERVAL).await;
            }
        };
        let _ = timeout(DELETION_PATIENCE, deletions_end).await;
        let open = self.places(namespace).into_iter().map(|place| place.key);
        open.chain(self.remains(namespace).await).collect()
    }

    /// `None` if it has gone meanwhile.
    pub(super) async fn queue(&self, key: &Key) -> Outcome<Option<Queue>> {
        if let Some(channel) = self.runtime.channel(key) {
            return Ok(Some(Queue { log: channel.log().clone(), turn: None }));
        }
        let turn = self.remains.clone().lock_owned().await;
        if !self.remains(Some(&key.namespace)).await.contains(key) {
            return Ok(None);
        }
        self.runtime.stop_expecting_folder(key).await?;
        Ok(Some(Queue { log: self.runtime.sled_log(key).await?, turn: Some(turn) }))
    }

    fn is_deleted(&self, key: &Key) -> bool {
        self.store.get(key).is_none() && self.store.deleted(key.kind, Some(key)).is_empty()
    }
}

impl Drop for Queue {
    /// A deleted channel's folder goes with its last letter. One that still has events was not
    /// deleted but has lost its resource, and waits for that to be declared again.
    fn drop(&mut self) {
        if let Some(turn) = self.turn.take() {
            let log = self.log.clone();
            tokio::spawn(async move {
                let is_empty = log.dead_letters(None, 1).await.is_ok_and(|left| left.is_empty())
                    && log.usage().is_some_and(|usage| usage.events == 0);
                if !is_empty || log.destroy().await.is_err() {
                    log.close().await;
                }
                drop(turn);
            });
        }
    }
}
