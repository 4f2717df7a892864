//! Tells what would be lost if resources were removed now.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use leat_broker::inspect::{Backlog, Effort};
use leat_channel::SubscriberId;
use leat_plan::{channel_of, flow_of, is_step_of, subscriber_id};
use leat_resources::{Admitted, Key, Object};

use super::Runtime;
use crate::reports::Backlogs;

impl Runtime {
    /// How many undelivered events would go if these resources were deleted.
    pub async fn undelivered(&self, to_delete: &[Arc<Object>]) -> Backlog {
        let mut backlogs = Vec::new();
        for (endpoint, id) in self.subscribers_within(to_delete.iter().map(|object| &**object)) {
            // Leat never deletes the events on a shared backend, so a backlog there is lost only if
            // its subscriber is deleted.
            let is_lost = !self.shared_logs.lock().contains_key(&endpoint)
                || to_delete.iter().any(|object| subscriber_id(object) == id);
            let Some(channel) = self.channel(&endpoint).filter(|_| is_lost) else { continue };
            let unknown = Backlog { is_estimate: true, ..Backlog::default() };
            backlogs.push(channel.backlog(&id, Effort::Thorough).await.unwrap_or(unknown));
        }
        for outbox in to_delete.iter().filter_map(|object| self.outbox(&object.key())) {
            backlogs.push(Backlog { events: outbox.state().waiting(), ..Backlog::default() });
        }
        backlogs.into_iter().sum()
    }

    /// Returns the subscribers among these resources, and those on any channel among them, each
    /// with its channel.
    fn subscribers_within<'a>(
        &self,
        objects: impl Iterator<Item = &'a Object>,
    ) -> HashSet<(Key, SubscriberId)> {
        let mut found = HashSet::new();
        for object in objects {
            let ids = self
                .channel(&object.key())
                .map(|channel| channel.subscribers())
                .unwrap_or_default();
            found.extend(ids.into_iter().map(|id| (object.key(), id)));
            found.extend(
                channel_of(object, &self.cache).map(|channel| (channel, subscriber_id(object))),
            );
        }
        found
    }

    /// Whether a channel that is not open may have stored events.
    async fn may_hold_events(&self, endpoint: &Key) -> bool {
        let is_shared = self.shared_logs.lock().contains_key(endpoint);
        is_shared || self.is_on_disk(endpoint).await
    }
}

#[async_trait]
impl Backlogs for Runtime {
    async fn is_drained(&self, group: &[Admitted]) -> bool {
        // A subscriber that is not closed yet could be caught up now, and still get more events.
        let is_lagging = |object: &Admitted| {
            self.host.as_ref().is_some_and(|host| host.laggard(&object.key()).is_some())
        };
        if group.iter().any(|object| self.awaits_closing(object) || is_lagging(object)) {
            return false;
        }
        for (endpoint, id) in self.subscribers_within(group.iter().map(|object| &**object)) {
            let is_drained = match self.channel(&endpoint) {
                Some(channel) => channel.is_drained(&id).await.unwrap_or(false),
                None => !self.may_hold_events(&endpoint).await,
            };
            if !is_drained {
                return false;
            }
        }
        true
    }

    /// An edit of a flow must not do that. The dead letters of a step that has only moved can still
    /// be redriven, and those that are not in the data folder can be reached only through their
    /// channel.
    async fn strands_dead_letters(&self, group: &[Admitted]) -> bool {
        for part in group {
            let Some(flow) = flow_of(part, &self.cache).filter(|flow| !flow.is_draining()) else {
                continue;
            };
            let (endpoint, id) = match channel_of(part, &self.cache) {
                Some(endpoint) if is_step_of(part, &flow) => (endpoint, Some(subscriber_id(part))),
                _ => (part.key(), None),
            };
            let Some(channel) = self.channel(&endpoint) else { continue };
            if id.is_some() || channel.log().is_shared() || channel.is_volatile() {
                let Ok(counts) = channel.log().dead_letter_counts().await else { return true };
                if id.map_or(!counts.is_empty(), |id| counts.contains_key(&id)) {
                    return true;
                }
            }
        }
        false
    }

    async fn seal(&self, group: &[Admitted], is_sealed: bool) {
        for object in group {
            if let Some(channel) = self.channel(&object.key()) {
                channel.seal(is_sealed).await;
            }
        }
    }
}
