//! Finds channels and subscribers by the names that users know them by.

use std::sync::Arc;
use std::time::Duration;

use leat_broker::Channel;
use leat_broker::inspect::Incarnation;
use leat_channel::{Log, SubscriberId};
use leat_dispatcher::Subscriber;
use leat_resources::Lookup;
use leat_resources::kinds::CHANNEL;
use leat_resources::{Admitted, Key, Kind, Role};
use leat_sources::SINK;
use serde::Deserialize;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{sleep, timeout};

use crate::names::short_name;
use crate::{Operations, Outcome};
use leat_plan::{channel_name, channel_of, entry_of, subscriber_id};

const DELETION_TIMEOUT: Duration = Duration::from_secs(2);
const DELETION_POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scope {
    /// `None` means every namespace.
    pub namespace: Option<String>,
}

/// An open channel, with the key of the resource that it belongs to.
#[derive(Clone)]
pub(crate) struct OpenChannel {
    pub key: Key,
    pub channel: Arc<Channel>,
}

/// A log that is open for access to its dead letters. Its channel may have been deleted.
pub(crate) struct DeadLetterQueue {
    pub log: Arc<dyn Log>,
    lock: Option<OwnedMutexGuard<()>>,
}

/// The kinds whose resources hold events for subscribers, in the order in which events tend to flow.
fn channel_kinds() -> impl Iterator<Item = &'static Kind> {
    let (sources, others): (Vec<_>, Vec<_>) =
        Kind::with(Role::HoldsEvents).partition(|kind| kind.has(Role::Source));
    sources.into_iter().chain(others)
}

impl Operations {
    pub(crate) fn open_channels(&self, namespace: Option<&str>) -> Vec<OpenChannel> {
        let objects = channel_kinds().flat_map(|kind| self.cache.list(kind, namespace));
        let open_channel =
            |key: Key| Some(OpenChannel { channel: self.runtime.channel(&key)?, key });
        objects.filter_map(|object| open_channel(object.key())).collect()
    }

    /// Lists the channels that should be open but are not, each with the reason. Nothing is known
    /// about their events.
    pub(crate) fn closed_channels(&self, namespace: Option<&str>) -> Vec<String> {
        let objects = channel_kinds().flat_map(|kind| self.cache.list(kind, namespace));
        let closed = objects.filter(|object| self.runtime.channel(&object.key()).is_none());
        let why = |object: Admitted| {
            let failure = object.status.ready().filter(|ready| !ready.is_true())?;
            Some(format!("{}: {}", object.key(), failure.message))
        };
        closed.filter_map(why).collect()
    }

    /// Lists the subscribers that are declared on an open channel but have not subscribed to it
    /// yet.
    pub(crate) fn joining(&self, namespace: Option<&str>) -> Vec<(Key, OpenChannel)> {
        let declared =
            Kind::with(Role::Subscriber).flat_map(|kind| self.cache.list(kind, namespace));
        let joining = |object: Admitted| {
            let key = channel_of(&object, &self.cache)?;
            let channel = self
                .runtime
                .channel(&key)
                .filter(|channel| !channel.has_subscriber(&subscriber_id(&object)))?;
            Some((object.key(), OpenChannel { key, channel }))
        };
        declared.filter_map(joining).collect()
    }

    /// In a cluster, says if another replica has yet to put the resource with that short name in force.
    pub(crate) fn lagging(&self, namespace: &str, name: &str) -> Option<String> {
        let host = self.runtime.host.as_ref()?;
        let object = [Role::Subscriber, Role::Flow, Role::Consumer]
            .into_iter()
            .find_map(|role| self.named(role, namespace, name))?;
        Some(format!(
            "{} on the replica {}, which has yet to put it in force",
            object.key(),
            host.laggard(&object.key())?
        ))
    }

    /// Finds an open channel by its short name. The name of a Channel finds its backing channel.
    pub(crate) fn find_channel(&self, namespace: &str, name: &str) -> Outcome<OpenChannel> {
        let generic = name.strip_prefix("channel/").map(|name| Key::new(&CHANNEL, namespace, name));
        let backing = generic.and_then(|key| entry_of(&*self.cache.get(&key)?));
        let name = backing.map_or(name.to_owned(), |key| short_name(&key));
        let found = self
            .open_channels(Some(namespace))
            .into_iter()
            .find(|candidate| short_name(&candidate.key) == name);
        Ok(found.ok_or(format!(
            "{name} is no open Broker or channel in {namespace}; see `leat get all`"
        ))?)
    }

    /// Returns the open and the deleted channels in which to look for an event, and why others cannot be read.
    /// `within` names a channel or a flow.
    pub(crate) async fn channels_to_search(
        &self,
        namespace: Option<&str>,
        within: Option<&str>,
    ) -> Outcome<(Vec<OpenChannel>, Vec<Key>, Vec<String>)> {
        let Some(name) = within else {
            return Ok((
                self.open_channels(namespace),
                self.deleted_channels(namespace).await,
                self.closed_channels(namespace),
            ));
        };
        let namespace = namespace.unwrap_or("default");
        let open_channels = match self.flow_channels(namespace, name) {
            Some(parts) => parts,
            None => vec![self.find_channel(namespace, name)?],
        };
        Ok((open_channels, Vec::new(), Vec::new()))
    }

    /// The open channels of a Sequence or a Parallel, those that drain included.
    pub(crate) fn flow_channels(&self, namespace: &str, name: &str) -> Option<Vec<OpenChannel>> {
        let flow = self.named(Role::Flow, namespace, name)?;
        let mut open_channels = self.open_channels(Some(namespace));
        open_channels.retain(|open_channel| {
            self.cache.get(&open_channel.key).is_some_and(|channel| channel.is_owned_by(&flow))
        });
        Some(open_channels).filter(|open_channels| !open_channels.is_empty())
    }

    /// The resource that has this [`short_name`], if its kind has that role.
    pub(crate) fn named(&self, role: Role, namespace: &str, name: &str) -> Option<Admitted> {
        let (kind, name) = name.split_once('/')?;
        let kind = Kind::with(role).find(|candidate| candidate.singular() == kind)?;
        self.cache.get(&Key::new(kind, namespace, name))
    }

    pub(crate) fn subscriber(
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
    pub(crate) async fn incarnation(
        &self,
        channel: &Key,
        id: &SubscriberId,
    ) -> Outcome<Option<Arc<Incarnation>>> {
        let named = self.named(Role::Subscriber, &channel.namespace, id);
        let Some(created) = named.and_then(|object| object.metadata.creation_timestamp) else {
            return Ok(None);
        };
        Ok(Some(Arc::new(match self.runtime.channel(channel) {
            Some(open) => open.incarnation(id, created).await?,
            None => Incarnation::elsewhere(created),
        })))
    }

    /// The deleted channels that have left dead letters.
    pub(crate) async fn deleted_channels(&self, namespace: Option<&str>) -> Vec<Key> {
        let folders = self.runtime.providers.disk.list().await;
        let of_kind = |kind: &'static Kind| {
            let folders = folders.iter().filter(move |folder| folder.plural == kind.plural);
            folders.map(move |folder| Key::new(kind, &folder.namespace, &folder.name))
        };
        let mut keys: Vec<_> = channel_kinds().flat_map(of_kind).collect();
        keys.retain(|key| {
            namespace.is_none_or(|wanted| wanted == key.namespace) && self.is_deleted(key)
        });
        keys
    }

    /// Every channel that may have dead letters.
    pub(crate) async fn queues(&self, namespace: Option<&str>) -> Vec<Key> {
        // A channel that is being deleted is listed neither as open nor as deleted, so this waits a
        // while for deletions to finish.
        let deletions_end = async {
            while channel_kinds().any(|kind| !self.cache.deleted(kind, None).is_empty()) {
                sleep(DELETION_POLL_INTERVAL).await;
            }
        };
        let _ = timeout(DELETION_TIMEOUT, deletions_end).await;
        let open = self.open_channels(namespace).into_iter().map(|open_channel| open_channel.key);
        open.chain(self.deleted_channels(namespace).await).collect()
    }

    /// Opens the dead-letter queue of an open or a deleted channel. Returns `None` if the channel
    /// has gone meanwhile.
    pub(crate) async fn queue(&self, key: &Key) -> Outcome<Option<DeadLetterQueue>> {
        if let Some(channel) = self.runtime.channel(key) {
            return Ok(Some(DeadLetterQueue { log: channel.log().clone(), lock: None }));
        }
        let lock = self.deleted_channel_lock.clone().lock_owned().await;
        if !self.deleted_channels(Some(&key.namespace)).await.contains(key) {
            return Ok(None);
        }
        let (disk, name) = (&self.runtime.providers.disk, channel_name(key));
        disk.stop_expecting(&name).await?;
        Ok(Some(DeadLetterQueue { log: disk.open_folder(&name).await?, lock: Some(lock) }))
    }

    fn is_deleted(&self, key: &Key) -> bool {
        self.cache.get(key).is_none() && self.cache.deleted(key.kind, Some(key)).is_empty()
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
