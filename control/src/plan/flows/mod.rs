//! The channels and Subscriptions of a Sequence or a Parallel, which are called its parts.
//!
//! Each part has a number, which ends its names. A new flow numbers its parts by position, as
//! Knative does. After that a part keeps its number wherever it moves, and no number is used twice,
//! so a backlog never passes to another part. A part that is no longer wanted drains.

mod draining;
mod matching;
mod parallel;
mod sequence;

use std::sync::Arc;

use leat_resources::fields::settings::{DELIVERY_CONTROLS, MAX_CONCURRENCY};
use leat_resources::kafka_names::DELIVERY_ORDER;
use leat_resources::kinds::{PARALLEL, SEQUENCE, SUBSCRIPTION};
use leat_resources::{Key, Object};
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

pub(super) use self::parallel::fan_out_name;
pub(super) use self::sequence::step_name;
use super::Lookup;
use super::children::{channel, child, to};

/// This annotation gives a Subscription's position in the flow's list, if that differs from its
/// number.
const POSITION: &str = "flows.leat.dev/place";
/// This annotation on the flow's first channel gives the next free number, if the remaining parts
/// do not imply it.
const NEXT_NUMBER: &str = "flows.leat.dev/next-number";
/// This annotation on a Subscription names the draining Subscriptions whose older events it must
/// not overtake.
const FOLLOWS: &str = "flows.leat.dev/follows";
const REDACTED: &str = "redacted-";
/// This annotation marks a removed part that has delivered everything, and stays only so that its
/// dead letters can be reached.
pub(crate) const DRAINED: &str = "flows.leat.dev/drained";

#[derive(Debug, Default)]
pub(crate) struct FlowParts {
    /// A Sequence has a channel and a Subscription for each step. A Parallel has one channel, then
    /// for each branch a Subscription to its filter, a channel, and a Subscription to its subscriber.
    pub live: Vec<Object>,
    /// The parts that were removed from the flow, and have yet to deliver their events.
    pub draining: Vec<Object>,
}

/// What the flow should consist of, given the parts that it has.
pub(crate) fn parts_of(flow: &Object, present: &[Arc<Object>]) -> FlowParts {
    let mut edit =
        Edit { flow, present, next_number: next_number(present), destination_changes: Vec::new() };
    let mut live = if flow.kind == &SEQUENCE { edit.sequence() } else { edit.parallel() };
    let highest = live.iter().map(number_of).max().unwrap_or(0);
    if let Some(entry) = live.first_mut().filter(|_| edit.next_number > highest + 1) {
        entry.metadata.annotations.insert(NEXT_NUMBER.into(), edit.next_number.to_string());
    }
    let is_left_over =
        |part: &&Arc<Object>| live.iter().all(|live_part| live_part.key() != part.key());
    let mut draining: Vec<_> =
        present.iter().filter(is_left_over).map(|part| (**part).clone()).collect();
    if flow.kind == &SEQUENCE {
        draining::update_destinations(&mut draining, &live, &edit.destination_changes);
    }
    draining::keep_order(flow, &mut live, &draining);
    FlowParts { live, draining }
}

/// The number that the next new part gets. It only ever grows.
pub(crate) fn next_number(parts: &[Arc<Object>]) -> usize {
    let beyond = |part: &Arc<Object>| {
        if part.kind == &SUBSCRIPTION {
            number_of(part) + 1
        } else {
            part.annotation(NEXT_NUMBER).and_then(|text| text.parse().ok()).unwrap_or(0)
        }
    };
    parts.iter().map(beyond).max().unwrap_or(0)
}

/// The Sequence or Parallel that `part` belongs to.
pub(crate) fn flow_of(part: &Object, lookup: &dyn Lookup) -> Option<Arc<Object>> {
    part.metadata.owner_references.iter().find_map(|owner| {
        let kind = [&SEQUENCE, &PARALLEL].into_iter().find(|kind| kind.name == owner.kind)?;
        let flow = lookup.get(&Key::new(kind, &part.metadata.namespace, &owner.name))?;
        part.is_owned_by(&flow).then_some(flow)
    })
}

/// Whether the Subscription's subscriber is currently a step of the flow.
pub(crate) fn is_step_of(part: &Object, flow: &Object) -> bool {
    let address = |destination| address_of(destination, &flow.metadata.namespace);
    let mut steps = spec_field(flow, "steps").as_array().into_iter().flatten();
    steps.any(|step| address(step) == address(spec_field(part, "subscriber")))
}

/// Returns a flow's Subscription with the flow's settings added wherever it has none of its own.
/// The settings are looked up here and not stored on the parts, so that they also reach the
/// draining parts.
pub(super) fn with_settings_of(flow: &Object, part: &Object) -> Object {
    let mut part = part.clone();
    for name in DELIVERY_CONTROLS.into_iter().chain([MAX_CONCURRENCY, DELIVERY_ORDER]) {
        if let Some(value) = flow.annotation(name) {
            part.metadata.annotations.entry(name.into()).or_insert_with(|| value.into());
        }
    }
    part
}

/// Returns a draining Subscription that must finish before `part` delivers, if `part` is ordered.
pub(super) fn predecessor(part: &Object, lookup: &dyn Lookup) -> Option<Key> {
    let key = |name| Key::new(&SUBSCRIPTION, &part.metadata.namespace, name);
    let has_events =
        |key: &Key| lookup.get(key).is_some_and(|older| older.annotation(DRAINED).is_none());
    part.annotation(FOLLOWS)?.split(',').map(key).find(has_events)
}

/// Returns a copy that is safe to store outside Leat. Passwords are removed from URIs. A user name
/// can be a token, so it is replaced by its digest.
pub(crate) fn without_passwords(value: &Value) -> Value {
    let field = |(name, value): (&String, &Value)| {
        let url = value.as_str().filter(|_| name == "uri").and_then(|uri| Url::parse(uri).ok());
        let stripped = url.filter(|url| url.authority().contains('@')).map(|mut url| {
            if !url.username().starts_with(REDACTED) {
                let digest = Uuid::new_v5(&Uuid::NAMESPACE_URL, url.username().as_bytes());
                let _ = url.set_username(&format!("{REDACTED}{:.8}", digest.to_string()));
            }
            let _ = url.set_password(None);
            url.as_str().into()
        });
        (name.clone(), stripped.unwrap_or_else(|| without_passwords(value)))
    };
    match value {
        Value::Object(fields) => fields.iter().map(field).collect(),
        other => other.clone(),
    }
}

/// The state of planning one flow's parts.
struct Edit<'a> {
    flow: &'a Object,
    present: &'a [Arc<Object>],
    next_number: usize,
    /// The destinations that have changed within a part, as pairs of old and new.
    destination_changes: Vec<(Value, Value)>,
}

impl<'a> Edit<'a> {
    /// The live Subscriptions whose names are `prefix` and a number, in the order of the flow's
    /// list.
    fn present_with(&self, prefix: &str) -> Vec<&'a Object> {
        let is_wanted = |part: &&Object| {
            part.kind == &SUBSCRIPTION
                && !part.is_retiring()
                && part.metadata.name == format!("{prefix}{}", number_of(part))
        };
        let mut parts: Vec<_> = self.present.iter().map(|part| &**part).filter(is_wanted).collect();
        parts.sort_by_key(|part| {
            part.annotation(POSITION).and_then(|text| text.parse().ok()).unwrap_or(number_of(part))
        });
        parts
    }

    fn new_number(&mut self) -> usize {
        self.next_number += 1;
        self.next_number - 1
    }

    fn channel(&self, name: &str) -> Option<Object> {
        channel(self.flow, name)
    }

    fn subscription(
        &self,
        (name, position): (&str, usize),
        channel: &str,
        [subscriber, reply, delivery]: [Value; 3],
    ) -> Object {
        let channel = to(self.flow, channel)["ref"].take();
        let spec = json!({"channel": channel, "subscriber": subscriber, "reply": reply, "delivery": delivery});
        let key = Key::new(&SUBSCRIPTION, &self.flow.metadata.namespace, name);
        let mut part = child(self.flow, &key, spec);
        if position != number_of(&part) {
            part.metadata.annotations.insert(POSITION.into(), position.to_string());
        }
        part
    }

    fn note_destination_change(&mut self, old: &Object, field: &str, new: &Value) {
        self.destination_changes.push((spec_field(old, field).clone(), new.clone()));
    }
}

fn number_of(part: &Object) -> usize {
    part.metadata.name.rsplit('-').next().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn spec_field<'a>(part: &'a Object, field: &str) -> &'a Value {
    part.get("spec").map_or(&Value::Null, |spec| &spec[field])
}

/// Returns a text that is equal for two ways of writing the same Destination. Passwords and
/// certificates are ignored.
fn address_of(destination: &Value, namespace: &str) -> String {
    let destination = without_passwords(destination);
    let text = |pointer| destination.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let uri = Url::parse(text("/uri")).map_or(text("/uri").to_owned(), String::from);
    if text("/ref/name").is_empty() {
        return uri;
    }
    let namespace =
        Some(text("/ref/namespace")).filter(|given| !given.is_empty()).unwrap_or(namespace);
    format!("{} {namespace} {} {uri}", text("/ref/kind"), text("/ref/name"))
}
