//! Decides which parts a flow should have, and finds the flow of a part.

use std::sync::Arc;

use leat_resources::kinds::{SEQUENCE, SUBSCRIPTION};
use leat_resources::{Admitted, Key, Kind, Lookup, Object, Role};

use super::draining;
use super::edit::Edit;
use super::fields::{FOLLOWS, address_of, number_of, spec_field};

/// This annotation on the flow's first channel gives the next free number, if the remaining parts
/// do not imply it.
const NEXT_NUMBER: &str = "flows.leat.dev/next-number";
/// This annotation marks a removed part that has delivered everything, and stays only so that its
/// dead letters can be reached.
pub const DRAINED: &str = "flows.leat.dev/drained";

/// In a cluster a flow's parts are made one by one. This status annotation says that all of its first ones have
/// subscribed, so that it can be sent to.
pub const OPENED: &str = "flows.leat.dev/opened";
/// In a cluster this annotation marks a Subscription that drains together with its channel. A replica may see the
/// channel's own mark only later.
pub const WITH_CHANNEL: &str = "cluster.leat.dev/drains-with-channel";

#[derive(Debug, Default)]
pub struct FlowParts {
    /// A Sequence has a channel and a Subscription for each step. A Parallel has one channel, then
    /// for each branch a Subscription to its filter, a channel, and a Subscription to its subscriber.
    pub live: Vec<Object>,
    /// The parts that were removed from the flow, and have yet to deliver their events.
    pub draining: Vec<Object>,
}

/// What the flow should consist of, given the parts that it has.
pub fn parts_of(flow: &Admitted, present: &[Arc<Object>]) -> FlowParts {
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
pub fn next_number(parts: &[Arc<Object>]) -> usize {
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
pub fn flow_of(part: &Object, lookup: &dyn Lookup) -> Option<Admitted> {
    part.metadata.owner_references.iter().find_map(|owner| {
        let kind = Kind::with(Role::Flow).find(|kind| kind.name == owner.kind)?;
        let flow = lookup.get(&Key::new(kind, &part.metadata.namespace, &owner.name))?;
        part.is_owned_by(&flow).then_some(flow)
    })
}

/// This does not need the flow, which a cache may get later than its parts.
pub fn is_part_of_flow(part: &Object) -> bool {
    part.metadata.owner_references.iter().any(|owner| {
        Kind::find(&owner.api_version, &owner.kind).is_some_and(|kind| kind.has(Role::Flow))
    })
}

/// Whether the Subscription's subscriber is currently a step of the flow.
pub fn is_step_of(part: &Object, flow: &Object) -> bool {
    let address = |destination| address_of(destination, &flow.metadata.namespace);
    let mut steps = spec_field(flow, "steps").as_array().into_iter().flatten();
    steps.any(|step| address(step) == address(spec_field(part, "subscriber")))
}

/// Returns a draining Subscription that must finish before `part` delivers, if `part` is ordered.
pub fn predecessor(part: &Object, lookup: &dyn Lookup) -> Option<Key> {
    let key = |name| Key::new(&SUBSCRIPTION, &part.metadata.namespace, name);
    let has_events =
        |key: &Key| lookup.get(key).is_some_and(|older| older.annotation(DRAINED).is_none());
    part.annotation(FOLLOWS)?.split(',').map(key).find(has_events)
}
