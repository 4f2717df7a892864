//! What planning a Sequence and planning a Parallel have in common.

use std::sync::Arc;

use leat_resources::kinds::SUBSCRIPTION;
use leat_resources::{Key, Object};
use serde_json::{Value, json};

use super::fields::{number_of, spec_field};
use crate::children::{channel, child, to};

/// This annotation gives a Subscription's position in the flow's list, if that differs from its
/// number.
const POSITION: &str = "flows.leat.dev/place";

/// The state of planning one flow's parts.
pub(super) struct Edit<'a> {
    pub flow: &'a Object,
    pub present: &'a [Arc<Object>],
    pub next_number: usize,
    /// The destinations that have changed within a part, as pairs of old and new.
    pub destination_changes: Vec<(Value, Value)>,
}

impl<'a> Edit<'a> {
    /// The live Subscriptions whose names are `prefix` and a number, in the order of the flow's
    /// list.
    pub fn present_with(&self, prefix: &str) -> Vec<&'a Object> {
        let is_wanted = |part: &&Object| {
            part.kind == &SUBSCRIPTION
                && !part.is_draining()
                && part.metadata.name == format!("{prefix}{}", number_of(part))
        };
        let mut parts: Vec<_> = self.present.iter().map(|part| &**part).filter(is_wanted).collect();
        parts.sort_by_key(|part| {
            part.annotation(POSITION).and_then(|text| text.parse().ok()).unwrap_or(number_of(part))
        });
        parts
    }

    pub fn new_number(&mut self) -> usize {
        self.next_number += 1;
        self.next_number - 1
    }

    pub fn channel(&self, name: &str) -> Option<Object> {
        channel(self.flow, name)
    }

    pub fn subscription(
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

    pub fn note_destination_change(&mut self, old: &Object, field: &str, new: &Value) {
        self.destination_changes.push((spec_field(old, field).clone(), new.clone()));
    }
}
