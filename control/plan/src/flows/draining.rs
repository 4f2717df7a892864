//! How a flow's draining parts and its live parts affect each other.

use leat_resources::Object;
use leat_resources::kinds::{SEQUENCE, SUBSCRIPTION};
use serde_json::Value;

use super::fields::{FOLLOWS, address_of, number_of, spec_field};

/// Carries corrections over to the draining Subscriptions. A step that has moved leaves an old part
/// that still drains to the same address. When the user corrects that address, or the step's
/// `delivery`, the old part gets the correction too.
pub(super) fn update_destinations(
    draining: &mut [Object],
    live: &[Object],
    destination_changes: &[(Value, Value)],
) {
    for part in draining.iter_mut().filter(|part| part.kind == &SUBSCRIPTION) {
        let namespace = part.metadata.namespace.clone();
        let address = |destination: &Value| address_of(destination, &namespace);
        let using = |field: &str, destination: &Value| {
            subscriptions(live)
                .find(|live_part| address(spec_field(live_part, field)) == address(destination))
        };
        let Some(spec) = part.content.get_mut("spec") else { continue };
        for field in ["subscriber", "reply"] {
            let change =
                destination_changes.iter().find(|(from, _)| address(from) == address(&spec[field]));
            if let Some((_, to)) = change.filter(|_| using(field, &spec[field]).is_none()) {
                spec[field] = to.clone();
            }
        }
        if let Some(twin) = using("subscriber", &spec["subscriber"]) {
            for field in ["subscriber", "delivery"] {
                spec[field] = spec_field(twin, field).clone();
            }
        }
        if let Some(fields) = spec.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
    }
}

/// Annotates each live Subscription with the draining Subscriptions whose events it could overtake.
pub(super) fn keep_order(flow: &Object, live: &mut [Object], draining: &[Object]) {
    let channels: Vec<_> = subscriptions(live).map(|part| channel_of(part).to_owned()).collect();
    for (index, part) in live.iter_mut().filter(|part| part.kind == &SUBSCRIPTION).enumerate() {
        let could_overtake = |old: &&Object| {
            if flow.kind == &SEQUENCE {
                index < rejoins_at(old, draining, &channels)
            } else {
                let subscriber = |part| address_of(spec_field(part, "subscriber"), "");
                number_of(old) < number_of(part) && subscriber(old) == subscriber(part)
            }
        };
        let older = subscriptions(draining).filter(could_overtake);
        let mut names: Vec<_> = older.map(|old| old.metadata.name.as_str()).collect();
        names.sort_unstable();
        if !names.is_empty() {
            part.metadata.annotations.insert(FOLLOWS.into(), names.join(","));
        }
    }
}

/// The index of the first live step that the replies of a draining step reach.
fn rejoins_at<'a>(mut step: &'a Object, draining: &'a [Object], live: &[String]) -> usize {
    for _ in draining {
        let next = step.text("spec.reply.ref.name");
        if let Some(index) = live.iter().skip(1).position(|channel| channel == next) {
            return index + 1;
        }
        match subscriptions(draining).find(|part| channel_of(part) == next) {
            Some(following) => step = following,
            None => break,
        }
    }
    live.len()
}

fn subscriptions(parts: &[Object]) -> impl Iterator<Item = &Object> {
    parts.iter().filter(|part| part.kind == &SUBSCRIPTION)
}

fn channel_of(subscription: &Object) -> &str {
    subscription.text("spec.channel.name")
}
