//! A step keeps its channel unless another step has moved across it. Then it gets a new one, and
//! the events that wait in the old one finish in the old order, so none repeats or skips a step.
//!
//! The first channel is the Sequence's address, so it stays, and the first step subscribes to it.

use leat_resources::Object;
use serde_json::Value;

use super::matching::{Destinations, keeps_its_place, match_parts};
use super::{Edit, address_of, number_of, spec_field, to};

pub(in crate::plan) fn step_name(sequence: &str, number: usize) -> String {
    format!("{}{number}", prefix(sequence))
}

fn prefix(sequence: &str) -> String {
    format!("{sequence}-kn-sequence-")
}

impl Edit<'_> {
    pub(super) fn sequence(&mut self) -> Vec<Object> {
        let (flow, name) = (self.flow, &self.flow.metadata.name);
        let steps = spec_field(flow, "steps").as_array().map_or(&[][..], Vec::as_slice);
        let old = self.present_with(&prefix(name));
        let leading_to = |step: &Value| Destinations {
            subscriber: address_of(step, &flow.metadata.namespace),
            filter: String::new(),
        };
        let matches = match_parts(
            &Vec::from_iter(old.iter().map(|part| leading_to(spec_field(part, "subscriber")))),
            &Vec::from_iter(steps.iter().map(leading_to)),
        );
        let number = |index: usize| match matches[index] {
            Some(was) if keeps_its_place(&matches, index) && (was == 0) == (index == 0) => {
                number_of(old[was])
            }
            _ => self.new_number(),
        };
        let names: Vec<_> = (0..steps.len()).map(number).map(|it| step_name(name, it)).collect();

        let mut parts = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let mut subscriber = step.clone();
            let delivery = subscriber.as_object_mut().and_then(|step| step.remove("delivery"));
            let reply = names.get(index + 1).map(|next| to(flow, next));
            let reply = reply.unwrap_or_else(|| spec_field(flow, "reply").clone());
            if let Some(was) = matches[index] {
                self.note_mend(old[was], "subscriber", &subscriber);
            }
            let channel = if index == 0 { step_name(name, 0) } else { names[index].clone() };
            let spec = [subscriber, reply, delivery.into()];
            parts.extend(self.channel(&channel));
            parts.push(self.subscription((&names[index], index), &channel, spec));
        }
        if let Some(last) = old.last() {
            self.note_mend(last, "reply", spec_field(flow, "reply"));
        }
        parts
    }
}
