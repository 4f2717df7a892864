//! Plans a Sequence. A step keeps its channel unless another step has moved across it. Then it gets
//! a new channel, and the events in the old one finish in the old order of steps, so no event
//! repeats or skips a step.
//!
//! The first channel is the Sequence's address, so it stays, and the first step subscribes to it.

use leat_resources::Object;
use serde_json::Value;
use uuid::Uuid;

use super::edit::Edit;
use super::fields::{address_of, number_of, spec_field};
use super::matching::{Destinations, keeps_relative_order, match_parts};
use super::names::{prefix, step_name};
use crate::children::to;

/// This annotation on a step lists the removed steps that its waiting events may have passed
/// through. If one of those is added again later in the Sequence, it counts as having moved across
/// this step.
const PASSED: &str = "flows.leat.dev/passed";
/// This is as many steps as a Sequence can have.
const MAX_PASSED: usize = 100;

impl Edit<'_> {
    pub(super) fn sequence(&mut self) -> Vec<Object> {
        let (flow, name) = (self.flow, &self.flow.metadata.name);
        let steps = spec_field(flow, "steps").as_array().map_or(&[][..], Vec::as_slice);
        let old = self.present_with(&prefix(name));
        let leading_to = |step: &Value| Destinations {
            subscriber: address_of(step, &flow.metadata.namespace),
            ..Destinations::default()
        };
        let before =
            Vec::from_iter(old.iter().map(|part| leading_to(spec_field(part, "subscriber"))));
        let after = Vec::from_iter(steps.iter().map(leading_to));
        let (matches, marks) =
            (match_parts(&before, &after), Vec::from_iter(after.iter().map(mark_of)));
        let passed = removed_steps_passed(&old, &before, &matches);
        let kept: Vec<_> = (0..steps.len())
            .map(|index| {
                matches[index].filter(|&was| {
                    keeps_relative_order(&matches, index)
                        && (was == 0) == (index == 0)
                        && !(index + 1..steps.len()).any(|later| {
                            matches[later].is_none() && passed[was].contains(&marks[later])
                        })
                })
            })
            .collect();
        let number =
            |index: usize| kept[index].map_or_else(|| self.new_number(), |was| number_of(old[was]));
        let names: Vec<_> =
            (0..steps.len()).map(number).map(|number| step_name(name, number)).collect();

        let mut parts = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let mut subscriber = step.clone();
            let delivery = subscriber.as_object_mut().and_then(|step| step.remove("delivery"));
            let reply = names.get(index + 1).map(|next| to(flow, next));
            let reply = reply.unwrap_or_else(|| spec_field(flow, "reply").clone());
            if let Some(was) = matches[index] {
                self.note_destination_change(old[was], "subscriber", &subscriber);
            }
            let channel = if index == 0 { step_name(name, 0) } else { names[index].clone() };
            let spec = [subscriber, reply, delivery.into()];
            parts.extend(self.channel(&channel));
            let mut part = self.subscription((&names[index], index), &channel, spec);
            if let Some(marks) =
                kept[index].map(|was| &passed[was]).filter(|marks| !marks.is_empty())
            {
                part.metadata.annotations.insert(PASSED.into(), marks.join(","));
            }
            parts.push(part);
        }
        if let Some(last) = old.last() {
            self.note_destination_change(last, "reply", spec_field(flow, "reply"));
        }
        parts
    }
}

/// For each old step, the marks of the removed steps that came before it, oldest first.
fn removed_steps_passed(
    old: &[&Object],
    destinations: &[Destinations],
    matches: &[Option<usize>],
) -> Vec<Vec<String>> {
    let (mut all, mut passed) = (Vec::new(), Vec::<String>::new());
    for (index, step) in old.iter().enumerate() {
        let removed = index.checked_sub(1).filter(|previous| !matches.contains(&Some(*previous)));
        let recorded = step.annotation(PASSED).into_iter().flat_map(|text| text.split(','));
        for mark in recorded
            .map(String::from)
            .chain(removed.map(|previous| mark_of(&destinations[previous])))
        {
            passed.extend((!passed.contains(&mark)).then_some(mark));
        }
        passed.drain(..passed.len().saturating_sub(MAX_PASSED));
        all.push(passed.clone());
    }
    all
}

fn mark_of(step: &Destinations) -> String {
    format!("{:.8}", Uuid::new_v5(&Uuid::NAMESPACE_URL, step.subscriber.as_bytes()).to_string())
}
