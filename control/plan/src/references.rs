//! Finds references that lead nowhere, or that will not behave as they seem to, for checking
//! manifests offline.

use leat_dispatcher::Order;
use leat_resources::fields::Destination;
use leat_resources::kinds::event_policy::EventPolicySpec;
use leat_resources::kinds::request_reply::RequestReplySpec;
use leat_resources::kinds::{
    BROKER, DEPLOYMENT, DOMAIN_MAPPING, EVENT_POLICY, JOB, REQUEST_REPLY, SUBSCRIPTION, TRIGGER,
};
use leat_resources::settings::{ORDER, REPLIES};
use leat_resources::{Admitted, FieldPath, Lookup, Role, parent_of};
use serde::Deserialize;
use serde_json::Value;

use crate::controls::routes_replies;
use crate::domains::mapped_entrance;
use crate::serving::Planner;
use crate::subscription::order_of;
use crate::{Resolver, SinkAccess, SubscriptionPlan, broker_backend, entry_of, plan_for};

/// The fields that hold a Destination, in whichever kind.
const DESTINATIONS: [&str; 6] =
    ["subscriber", "reply", "sink", "deadLetterSink", "steps", "filter"];

pub const NOT_SELECTED: &str = "it is not run, since no core Service or SinkBinding selects it";

pub fn dangling_references(object: &Admitted, resolver: Resolver<'_>) -> Vec<(FieldPath, String)> {
    let mut dangling = Vec::new();
    if let Some(parent) = parent_of(object).filter(|parent| resolver.lookup.get(parent).is_none()) {
        let path = if object.kind == &TRIGGER { "spec.broker" } else { "spec.channel" };
        dangling.push((
            path.into(),
            format!("{parent} does not exist; nothing is delivered until it does"),
        ));
    }
    let mut backend = object.kind.backend;
    if object.kind == &BROKER {
        match broker_backend(object, resolver) {
            Ok(asked) => backend = asked,
            Err(why) => dangling.push(("spec.config".into(), why.to_string())),
        }
    }
    if let Some(Err(why)) = backend.map(|backend| plan_for(backend).channel(object, resolver)) {
        dangling.push((FieldPath::spec(), why.to_string()));
    }
    if let Some(Err(why)) = crate::feeds::feed_of(object, resolver) {
        dangling.push((FieldPath::spec(), why.to_string()));
    }
    if object.kind == &DEPLOYMENT || object.kind == &JOB {
        let planner = Planner {
            resolver,
            inside_path: &|_| String::new(),
            trusted_path: &|_, _| String::new(),
        };
        let planned = if object.kind == &JOB {
            Some(planner.job(object, None))
        } else {
            planner.deployment(object)
        };
        let why = planned.map_or(Some(NOT_SELECTED.into()), Result::err);
        return why.map(|why| (FieldPath::spec(), why.to_string())).into_iter().collect();
    }
    visit(
        object.get("spec").unwrap_or(&Value::Null),
        FieldPath::spec(),
        false,
        &mut |path, destination| {
            dangling.extend(
                resolver.resolve(destination, object).err().map(|why| (path, why.to_string())),
            );
        },
    );
    if object.kind == &REQUEST_REPLY
        && let Err(why) = resolver.resolve(&object.spec::<RequestReplySpec>().broker(), object)
    {
        dangling.push(("spec.brokerRef".into(), why.to_string()));
    }
    if object.kind == &DOMAIN_MAPPING
        && let Err(why) = mapped_entrance(object, resolver)
    {
        dangling.push(("spec.ref".into(), why.to_string()));
    }
    if object.kind == &EVENT_POLICY {
        dangling.extend(absent_parties(object, resolver.lookup));
    }
    // Only a setting can make a destination that resolves unusable.
    if dangling.is_empty() && !object.metadata.annotations.is_empty() {
        let obstacle = match object.kind.has(Role::Subscriber) {
            true => SubscriptionPlan::of(object, resolver).subscriber.err(),
            false => SinkAccess::of(object, resolver.lookup).err(),
        };
        dangling.extend(obstacle.map(|why| ("metadata.annotations".into(), why.to_string())));
    }
    dangling.extend(mismatches(object, resolver.lookup));
    dangling
}

fn absent_parties(policy: &Admitted, lookup: &dyn Lookup) -> Vec<(FieldPath, String)> {
    let spec: EventPolicySpec = policy.spec();
    let to = spec.to.into_iter().map(|to| ("spec.to", to.reference));
    let named = to.chain(spec.from.into_iter().map(|from| ("spec.from", from.reference)));
    let absent = named.filter_map(|(path, reference)| {
        let key = reference?.key(&policy.metadata.namespace)?;
        lookup
            .get(&key)
            .is_none()
            .then(|| (path.into(), format!("{key} does not exist; check its name")))
    });
    absent.collect()
}

/// Finds the settings that a subscriber asks for but that will have no effect, such as an order
/// that its destination does not keep.
pub fn mismatches(object: &Admitted, lookup: &dyn Lookup) -> Vec<(FieldPath, String)> {
    let mut found = Vec::new();
    if object.kind == &SUBSCRIPTION
        && object.get("spec.reply").is_some()
        && object.setting(&REPLIES).is_none()
        && !routes_replies(object)
    {
        let why = format!("a signed subscriber's replies are ignored; set {REPLIES}: route");
        found.push(("spec.reply".into(), why));
    }
    if order_of(object, None) == Order::Unordered {
        return found;
    }
    let mut check = |path, destination: &Destination| {
        let key = destination
            .reference
            .as_ref()
            .and_then(|reference| reference.key(&object.metadata.namespace));
        if let Some(key) = key.filter(|key| key.kind.has(Role::Flow))
            && let Some(flow) = lookup.get(&key)
            && order_of(&flow, entry_of(&flow).as_ref()) == Order::Unordered
        {
            found.push((path, format!("{key} does not keep this order; give it {ORDER} too")));
        }
    };
    visit(object.get("spec").unwrap_or(&Value::Null), FieldPath::spec(), false, &mut check);
    found
}

fn visit(
    value: &Value,
    path: FieldPath,
    is_destination: bool,
    found: &mut dyn FnMut(FieldPath, &Destination),
) {
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                visit(item, path.index(index), is_destination, found);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                visit(field, path.field(name), DESTINATIONS.contains(&name.as_str()), found);
            }
            if is_destination
                && let Ok(destination) = Destination::deserialize(value)
                && !destination.is_empty()
            {
                found(path, &destination);
            }
        }
        _ => {}
    }
}
