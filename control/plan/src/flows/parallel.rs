//! Plans a Parallel. Branches do not depend on each other, so each keeps its parts wherever it
//! moves.

use leat_resources::Object;
use serde_json::Value;

use super::edit::Edit;
use super::fields::{address_of, number_of, spec_field};
use super::matching::{Destinations, match_parts};
use super::names::fan_out_name;
use crate::children::to;

impl Edit<'_> {
    pub(super) fn parallel(&mut self) -> Vec<Object> {
        let (flow, fan_out) = (self.flow, fan_out_name(&self.flow.metadata.name));
        let branches = spec_field(flow, "branches").as_array().map_or(&[][..], Vec::as_slice);
        let old = self.present_with(&format!("{fan_out}-"));
        let old_filters = self.present_with(&format!("{fan_out}-filter-"));
        // Without a filter, a branch's first Subscription only forwards, and so has no reply.
        let old_filter = |part: &Object| {
            let first = old_filters.iter().find(|first| number_of(first) == number_of(part));
            first.filter(|first| given(spec_field(first, "reply")).is_some()).copied()
        };
        let leading_to = |subscriber: &Value, filter: &Value, reply: &Value| Destinations {
            subscriber: address_of(subscriber, &flow.metadata.namespace),
            filter: address_of(filter, &flow.metadata.namespace),
            reply: address_of(reply, &flow.metadata.namespace),
        };
        let was = |part: &&Object| {
            let filter =
                old_filter(part).map_or(&Value::Null, |first| spec_field(first, "subscriber"));
            leading_to(spec_field(part, "subscriber"), filter, spec_field(part, "reply"))
        };
        let reply_of =
            |branch: &Value| given(&branch["reply"]).unwrap_or(spec_field(flow, "reply")).clone();
        let matches = match_parts(
            &Vec::from_iter(old.iter().map(was)),
            &Vec::from_iter(branches.iter().map(|branch| {
                leading_to(&branch["subscriber"], &branch["filter"], &reply_of(branch))
            })),
        );

        let mut parts = Vec::from_iter(self.channel(&fan_out));
        for (index, branch) in branches.iter().enumerate() {
            let was = matches[index].map(|was| old[was]);
            let number = was.map_or_else(|| self.new_number(), number_of);
            let (here, filter) =
                (format!("{fan_out}-{number}"), format!("{fan_out}-filter-{number}"));
            let first = match given(&branch["filter"]) {
                Some(filter) => [filter.clone(), to(flow, &here), Value::Null],
                None => [to(flow, &here), Value::Null, Value::Null],
            };
            let second =
                [branch["subscriber"].clone(), reply_of(branch), branch["delivery"].clone()];
            parts.push(self.subscription((&filter, number), &fan_out, first));
            parts.extend(self.channel(&here));
            parts.push(self.subscription((&here, index), &here, second));
        }
        parts
    }
}

fn given(destination: &Value) -> Option<&Value> {
    destination.as_object().is_some_and(|fields| !fields.is_empty()).then_some(destination)
}
