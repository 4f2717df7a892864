//! A Trigger is a Subscription with a filter, whose reply goes back to its Broker.

use leat_channel::{Start, SubscriberId, SubscriberSpec};
use leat_dispatcher::{BackoffPolicy, Controls, DEFAULT_CONCURRENCY, Order, Policy};
use leat_event::http::Format;
use leat_filter::Filter;
use leat_resources::fields::{self, Delivery, IsoDuration};
use leat_resources::kinds::eventing::{CLASS, TriggerSpec, filter_of};
use leat_resources::kinds::messaging::{BackingSpec, SubscriptionSpec};
use leat_resources::kinds::rabbitmq::{BROKER_CLASS, PARALLELISM};
use leat_resources::kinds::{PULL_SINK, TRIGGER};
use leat_resources::settings::{
    self, BATCH_SIZE, DELIVER_AT, DELIVERY_ORDER, EXTERNAL, HISTORY, MAX_CONCURRENCY, ORDER, START,
};
use leat_resources::{Admitted, Backend, Key, Lookup, Object, Role, parent_of};

use crate::controls::{controls, routes_replies};
use crate::flows::{self, flow_of};
use crate::{Address, PlanError, Resolved, Resolver, SinkAccess, entry_of, identity_of, plan_for};

/// The default concurrency for a Service that Leat runs, and for a PullSink. It is high, because those
/// limit their own load, and a Service scales by how many events wait for it.
const SERVED_CONCURRENCY: usize = 256;

/// This status annotation says that the subscriber has had a consumer group, so it is not treated
/// as new if the group disappears.
pub const JOINED: &str = "leat.dev/group-joined";

/// All that the data plane needs to serve a Trigger or a Subscription.
#[derive(Debug)]
pub struct SubscriptionPlan {
    /// The Broker or channel that the subscriber names, if that exists.
    pub parent: Option<Admitted>,
    /// The resource that holds the parent's events, if that exists.
    pub channel: Option<Admitted>,
    pub filter: Filter,
    /// Whether the subscriber takes no new events.
    pub is_closed: bool,
    pub subscriber: Resolved,
    /// Whether the subscriber's address was given without a path.
    pub has_no_path: bool,
    pub reply: Option<Resolved>,
    pub dead_letter_sink: Option<Resolved>,
    pub policy: Policy,
    pub concurrency: usize,
    pub order: Order,
    /// A Subscription that was removed from the same flow, whose older events this one must not
    /// overtake.
    pub predecessor: Option<Key>,
    pub controls: Controls,
    pub access: SinkAccess,
    /// The name under which it sends. The parts of a flow have that of the flow.
    pub identity: String,
}

/// The endpoint that holds a Trigger's or a Subscription's events, if its parent exists.
pub fn channel_of(subscriber: &Object, lookup: &dyn Lookup) -> Option<Key> {
    entry_of(&*lookup.get(&parent_of(subscriber)?)?)
}

pub fn subscriber_id(object: &Object) -> SubscriberId {
    format!("{}/{}", object.kind.singular(), object.metadata.name).into()
}

/// Identifies a subscriber in a channel on that backend, which is enough to delete it.
pub fn subscriber_identity(object: &Object, backend: &Backend) -> SubscriberSpec {
    let id = subscriber_id(object);
    SubscriberSpec::in_group(&id, plan_for(backend).group(object).unwrap_or(id.to_string()))
}

pub fn subscriber_spec(object: &Admitted, backend: &Backend) -> SubscriberSpec {
    // A server may delete a group that has had no member for days. The subscriber then starts again from
    // its creation time, so events are sent again and not skipped.
    let made =
        object.metadata.creation_timestamp.filter(|_| object.status.annotation(JOINED).is_some());
    let start = object.setting(&START).or(made).map_or(Start::End, Start::Time);
    SubscriberSpec { start, ..subscriber_identity(object, backend) }
}

/// Whether a Trigger or a Subscription takes no new events. One that is removed together with its
/// channel stays open: only replies still arrive there, and those are part of the backlog.
pub fn is_closed(subscriber: &Object, lookup: &dyn Lookup) -> bool {
    subscriber
        .metadata
        .deletion_timestamp
        .filter(|_| subscriber.annotation(flows::WITH_CHANNEL).is_none())
        .is_some_and(|draining_since| {
            let channel = channel_of(subscriber, lookup).and_then(|key| lookup.get(&key));
            channel
                .and_then(|channel| channel.metadata.deletion_timestamp)
                .is_none_or(|since| since > draining_since)
        })
}

/// The order that a subscriber or a flow keeps. The default depends on the kind of `channel`.
pub(super) fn order_of(object: &Admitted, channel: Option<&Key>) -> Order {
    order_with(object, channel.is_some_and(|channel| channel.kind.has(Role::OrderedByDefault)))
}

fn order_with(object: &Admitted, is_ordered_by_default: bool) -> Order {
    let is_usual = is_ordered_by_default && object.setting(&DELIVER_AT).is_none();
    match object.setting(&ORDER) {
        // A batch holds many keys, and some of them several times, so batches go one at a time.
        Some(settings::Order::Key) if object.setting(&BATCH_SIZE).is_some() => Order::Strict,
        Some(settings::Order::Key) => Order::Key,
        None if !object.setting(&DELIVERY_ORDER).unwrap_or(is_usual) => Order::Unordered,
        Some(settings::Order::Strict) | None => Order::Strict,
    }
}

impl SubscriptionPlan {
    pub fn of(object: &Admitted, resolver: Resolver<'_>) -> Self {
        // A flow's settings are looked up here and not stored on its parts, so that they also reach
        // the parts that are draining.
        let flow = flow_of(object, resolver.lookup);
        let part = flow.as_ref().map(|flow| object.with_settings_of(flow));
        let object = part.as_ref().unwrap_or(object);
        let parent = parent_of(object).and_then(|key| resolver.lookup.get(&key));
        let channel = channel_of(object, resolver.lookup).and_then(|key| resolver.lookup.get(&key));
        let (filter, subscriber, reply, declared) = if object.kind == &TRIGGER {
            let spec: TriggerSpec = object.spec();
            let back = |endpoint| {
                Ok(Address::Internal { url: resolver.addresses.url_of(&endpoint), endpoint })
            };
            (filter_of(object), spec.subscriber, parent_of(object).map(back), spec.delivery)
        } else {
            let spec: SubscriptionSpec = object.spec();
            let reply = spec.reply.filter(|reply| !reply.is_empty());
            let reply = reply.map(|reply| resolver.resolve(&reply, object));
            (Filter::EVERYTHING, spec.subscriber, reply, spec.delivery)
        };
        let inherited = channel.as_ref().and_then(|channel| channel.spec::<BackingSpec>().delivery);
        let given = [(declared, Some(object)), (inherited, channel.as_ref())];
        let mut given = given.iter().filter_map(|(delivery, by)| {
            delivery.as_ref().filter(|delivery| **delivery != Delivery::default()).zip(*by)
        });
        let policy = layered_policy(given.clone().map(|(delivery, _)| delivery));
        let dead_letter_sink = given.find_map(|(delivery, by)| {
            let by = if object.is_draining() { object } else { by };
            Some(resolver.resolve(delivery.dead_letter_sink.as_ref()?, by))
        });
        // The sink would permanently refuse a delivery without credentials, so events wait until
        // those can be read.
        let access = SinkAccess::of(object, resolver.lookup);
        let has_no_path = subscriber.has_no_path();
        let is_external = object
            .setting(&EXTERNAL)
            .or(parent.as_ref().and_then(|parent| parent.setting(&EXTERNAL)))
            == Some(true);
        let subscriber = access
            .clone()
            .and(resolver.resolve(&subscriber, object))
            .and_then(|address| check_address(address, object, is_external));
        let window = match &subscriber {
            Ok(Address::Served { .. }) => SERVED_CONCURRENCY,
            Ok(Address::Internal { endpoint, .. }) if endpoint.kind == &PULL_SINK => {
                SERVED_CONCURRENCY
            }
            _ => DEFAULT_CONCURRENCY,
        };
        let mut access = access.unwrap_or_default();
        access.connect.is_external = is_external;
        // Knative's RabbitMQ Broker sends a Trigger one event at a time, unless that asks for more.
        let is_of_class =
            parent.as_ref().is_some_and(|parent| parent.annotation(CLASS) == Some(BROKER_CLASS));
        let parallelism = object
            .setting(&PARALLELISM)
            .or(object.setting(&MAX_CONCURRENCY))
            .or(is_of_class.then_some(1));
        let is_fifo =
            parallelism == Some(1) && (is_of_class || object.setting(&PARALLELISM).is_some());
        let window = parallelism.unwrap_or(window);
        let order = order_with(
            object,
            is_fifo
                || channel.as_ref().is_some_and(|channel| channel.kind.has(Role::OrderedByDefault)),
        );
        Self {
            order,
            predecessor: flows::predecessor(object, resolver.lookup)
                .filter(|_| order != Order::Unordered),
            controls: Controls {
                credentials: access.credentials.clone(),
                is_external,
                keeps_history: object
                    .setting(&HISTORY)
                    .or(parent.as_ref().and_then(|parent| parent.setting(&HISTORY)))
                    .unwrap_or(is_external),
                created: object.metadata.creation_timestamp,
                ignores_replies: is_external || !routes_replies(object),
                replies_return: object.kind == &TRIGGER,
                // The flow's next part orders by the partition key, and few steps copy it to their
                // replies.
                keeps_key: part.is_some() && order == Order::Key,
                ..controls(object)
            },
            access,
            identity: identity_of(&flow.as_ref().unwrap_or(object).key()),
            subscriber,
            has_no_path,
            concurrency: object.setting(&MAX_CONCURRENCY).unwrap_or(window),
            parent,
            channel,
            filter,
            is_closed: is_closed(object, resolver.lookup),
            reply,
            dead_letter_sink,
            policy,
        }
    }
}

/// Refuses an address that the subscriber's settings rule out.
fn check_address(address: Address, subscriber: &Admitted, is_external: bool) -> Resolved {
    let shown = address.shown();
    match address {
        Address::Internal { .. } | Address::Served { .. } if is_external => {
            Err(PlanError::Invalid(format!(
                "{shown} is in Leat, where an outside endpoint cannot be; correct it, or set {EXTERNAL}: \"false\""
            )))
        }
        Address::Internal { endpoint, .. } if subscriber.setting(&BATCH_SIZE).is_some() => {
            Err(PlanError::Invalid(format!(
                "{endpoint} takes events one at a time; remove {BATCH_SIZE}"
            )))
        }
        address => Ok(address),
    }
}

pub fn policy(delivery: Option<&Delivery>) -> Policy {
    layered_policy(delivery.into_iter())
}

/// Builds a policy from `delivery` settings, the most specific first. The first replaces the later
/// ones. If it sets neither `retry` nor a dead-letter sink, it inherits their number of retries.
fn layered_policy<'a>(mut given: impl Iterator<Item = &'a Delivery> + Clone) -> Policy {
    let usual = Policy::default();
    let Some(delivery) = given.clone().next() else { return usual };
    // As on Knative, a dead-letter sink without a number of retries gets the first failure.
    let retry =
        given.find_map(|delivery| delivery.retry.or(delivery.dead_letter_sink.as_ref().map(|_| 0)));
    let or = |given: &Option<IsoDuration>, usual| {
        given.as_ref().and_then(IsoDuration::get).unwrap_or(usual)
    };
    Policy {
        retry: retry.unwrap_or(usual.retry),
        backoff_policy: match delivery.backoff_policy {
            Some(fields::BackoffPolicy::Linear) => BackoffPolicy::Linear,
            Some(fields::BackoffPolicy::Exponential) | None => BackoffPolicy::Exponential,
        },
        backoff_delay: or(&delivery.backoff_delay, usual.backoff_delay),
        backoff_max: or(&delivery.backoff_max, usual.backoff_max),
        timeout: or(&delivery.timeout, usual.timeout),
        retry_after_max: or(&delivery.retry_after_max, usual.retry_after_max),
        format: match delivery.format {
            Some(fields::Format::Json) => Format::Structured,
            Some(fields::Format::Binary) | None => Format::Binary,
        },
    }
}
