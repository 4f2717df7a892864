//! Gives a channel its subscribers, all from one reading of the resources.
//!
//! Whichever Trigger or Subscription is reconciled first after a change applies the changes of all
//! the others on its channel too. What was stored together thus takes effect at one position.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use leat_broker::{Channel, Editor, SubscribeError, SubscriptionConfig};
use leat_channel::{LogError, SubscriberId, SubscriberSpec};
use leat_cluster::Cache;
use leat_dispatcher::Route;
use leat_plan::{
    PlanError, SubscriptionPlan, channel_of, is_closed, is_part_of_flow, subscriber_id,
    subscriber_identity, subscriber_spec,
};

use leat_resources::{Admitted, Backend, Key, Lookup, Object};

use super::Runtime;
use super::outdated::{OUTDATED, has_subscribers, subscribing_kind};

/// The version of a subscriber that has its filter, but not yet its final route.
const UNROUTED: u64 = 0;

impl Runtime {
    /// Applies the plan of `object`, together with every other pending change to its channel's
    /// subscribers.
    pub(super) async fn subscribe(
        &self,
        object: &Object,
        plan: &SubscriptionPlan,
        (endpoint, channel): (&Key, &Channel),
    ) -> Result<(), SubscribeError> {
        let (id, mut editor) = (subscriber_id(object), channel.editor().await);
        if channel.version(&id) == Some(version_of(object, plan.is_closed))
            && let Some(subscriber) = channel.subscriber(&id)
        {
            // The subscriber itself is unchanged, but a resource that it refers to may have
            // changed. That affects only its own route.
            subscriber.set_route(self.route_of(object, plan));
            return Ok(());
        }
        let mut changed = declared(endpoint, &self.cache);
        self.delete_replaced(&changed, endpoint, &mut editor).await?;
        changed.retain(|other| {
            let (other_id, version) =
                (subscriber_id(other), version_of(other, is_closed(other, &self.cache)));
            other_id == id || channel.version(&other_id) != Some(version)
        });
        self.record_rules((endpoint, channel), changed.iter().map(|changed| &**changed)).await;
        let subscription = |other: &Admitted| {
            let plan = SubscriptionPlan::of(other, self.resolver());
            let (route, version) = (self.route_of(other, &plan), version_of(other, plan.is_closed));
            subscription(other, self.backend_of(endpoint), plan, route, version)
        };
        let mut refusals = editor.apply(changed.iter().map(subscription).collect()).await?;
        if refusals.is_empty()
            && channel.is_sealed().await
            && self.cache.get(endpoint).is_some_and(|holder| !holder.is_draining())
        {
            channel.seal(false).await;
        }
        refusals.remove(&id).map_or(Ok(()), Err)
    }

    /// Adds the declared subscribers to a channel that is starting. They are paused until they are
    /// reconciled, since their destinations may not have started yet.
    pub(super) async fn add_initial_subscribers(
        &self,
        endpoint: &Key,
        channel: &Channel,
        editor: &mut Editor<'_>,
    ) -> Result<(), LogError> {
        let unrouted = |object: &Admitted| {
            let plan = SubscriptionPlan::of(object, self.resolver());
            let mut route = self.route_of(object, &plan);
            route.controls.is_paused = true;
            subscription(object, self.backend_of(endpoint), plan, route, UNROUTED)
        };
        if !has_subscribers(endpoint) {
            return Ok(());
        }
        if self.is_outdated(endpoint, channel).await {
            tracing::warn!(resource = %endpoint, "its deliveries are left to other replicas, since {OUTDATED}");
            return Ok(());
        }
        let declared = declared(endpoint, &self.cache);
        self.delete_replaced(&declared, endpoint, editor).await?;
        let all: Vec<_> = declared.iter().map(unrouted).collect();
        // A flow's first channel can exist before its first step. It stays sealed until then, so
        // that the step misses no event.
        if all.is_empty() && self.cache.get(endpoint).is_some_and(|holder| is_part_of_flow(&holder))
        {
            channel.seal(true).await;
        }
        // A subscriber that only failed to store its filter has still been added, and reports the
        // error in its own status.
        let mut refusals = editor.apply(all).await?.into_iter();
        match refusals.find(|(id, _)| !channel.has_subscriber(id)) {
            Some((_, error)) => Err(LogError::new(error.to_string())),
            None => Ok(()),
        }
    }

    pub(super) fn undeclared_subscribers(
        &self,
        endpoint: &Key,
        channel: &Channel,
    ) -> Vec<SubscriberSpec> {
        let declared: HashSet<_> =
            declared(endpoint, &self.cache).iter().map(|object| subscriber_id(object)).collect();
        channel.subscriber_specs().into_iter().filter(|spec| !declared.contains(&spec.id)).collect()
    }

    /// When a shared channel is being removed, deletes the state of the subscribers that were
    /// removed too.
    pub(super) async fn delete_departed(&self, endpoint: &Key) {
        let Some(channel) = self.channel(endpoint).filter(|channel| channel.log().is_shared())
        else {
            return;
        };
        let all = self.cache.list(subscribing_kind(endpoint), Some(&endpoint.namespace));
        let staying: HashSet<_> = all.iter().map(|object| subscriber_id(object)).collect();
        let mut editor = channel.editor().await;
        for spec in channel.subscriber_specs().iter().filter(|spec| !staying.contains(&spec.id)) {
            if let Err(error) = editor.delete(spec).await {
                tracing::warn!(resource = %endpoint, subscriber = &*spec.id, %error, "cannot delete");
            }
        }
    }

    /// Whether `object` is a subscriber that should be closed, but is not yet closed on its open
    /// channel.
    pub(super) fn awaits_closing(&self, object: &Object) -> bool {
        let channel = channel_of(object, &self.cache).and_then(|key| self.channel(&key));
        channel.is_some_and(|channel| {
            is_closed(object, &self.cache)
                && channel.version(&subscriber_id(object)) != Some(version_of(object, true))
        })
    }

    /// Cleans up after the deleted subscribers whose names are declared again. Otherwise the new
    /// subscribers could not be part of this edit, and would miss the events that arrive before a later
    /// one.
    async fn delete_replaced(
        &self,
        declared: &[Admitted],
        endpoint: &Key,
        editor: &mut Editor<'_>,
    ) -> Result<(), LogError> {
        let replaced = |new: &Admitted| {
            let mut all = self.cache.deleted(new.kind, Some(&new.key()));
            all.retain(|old| old.metadata.uid != new.metadata.uid);
            all
        };
        for old in Vec::from_iter(declared.iter().flat_map(replaced)) {
            if channel_of(&old, &self.cache).as_ref() == Some(endpoint) {
                editor.delete(&subscriber_identity(&old, self.backend_of(endpoint))).await?;
                self.local.forget(&old).await.map_err(|error| LogError::new(error.to_string()))?;
            }
        }
        Ok(())
    }

    fn route_of(&self, object: &Object, plan: &SubscriptionPlan) -> Route {
        let held = plan.predecessor.as_ref().map(|older| {
            Err(PlanError::Invalid(format!(
                "{older} was removed and has older events; these follow them, to keep order"
            )))
        });
        // Replies are held too, since one that is on its way would also overtake the older events.
        let unless_held = |target| held.as_ref().unwrap_or(target);
        Route {
            reply: plan.reply.as_ref().map(|reply| self.target(unless_held(reply), &plan.identity)),
            dead_letter_sink: plan
                .dead_letter_sink
                .as_ref()
                .map(|sink| self.target(sink, &plan.identity)),
            has_no_path: plan.has_no_path,
            policy: plan.policy.clone(),
            concurrency: plan.concurrency,
            order: plan.order,
            controls: plan.controls.clone(),
            identity: plan.identity.as_str().into(),
            ..self.route(
                self.target_with(unless_held(&plan.subscriber), &plan.identity, &plan.access),
                &object.key(),
            )
        }
    }
}

/// Whether the subscriber is on the channel, with its route.
pub(super) fn is_routed(channel: &Channel, id: &SubscriberId) -> bool {
    channel.version(id).is_some_and(|version| version != UNROUTED)
}

/// The Triggers or Subscriptions of a channel, as of one moment.
fn declared(endpoint: &Key, cache: &Cache) -> Vec<Admitted> {
    let mut all = cache.subscribers(subscribing_kind(endpoint), endpoint);
    all.retain(|object| channel_of(object, cache).as_ref() == Some(endpoint));
    all
}

fn subscription(
    object: &Admitted,
    backend: &Backend,
    plan: SubscriptionPlan,
    route: Route,
    version: u64,
) -> SubscriptionConfig {
    let SubscriptionPlan { filter, is_closed, .. } = plan;
    let (spec, created) = (subscriber_spec(object, backend), object.metadata.creation_timestamp);
    let created_if_leaving = created.filter(|_| object.is_draining());
    SubscriptionConfig { spec, filter, is_closed, created_if_leaving, route, version }
}

/// Returns a hash that changes whenever the resource itself changes in a way that affects its
/// channel's routing.
fn version_of(object: &Object, is_closed: bool) -> u64 {
    let (metadata, mut hasher) = (&object.metadata, DefaultHasher::new());
    (&metadata.uid, metadata.generation, &metadata.annotations, is_closed).hash(&mut hasher);
    hasher.finish()
}
