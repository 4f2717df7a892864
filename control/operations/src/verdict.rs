//! What one Trigger, filter or transform would do with an event.

use jiff::Timestamp;
use leat_event::Event;
use leat_filter::Filter;
use leat_resources::kinds::EVENT_TRANSFORM;
use leat_resources::kinds::event_transform::EventTransformSpec;
use leat_resources::kinds::eventing::{TriggerSpec, filter_of};
use leat_resources::{Admitted, Lookup, parent_of};
use leat_transform::Plain;
use serde_json::{Value, json};

use crate::controls::shaping;
use crate::names::short_name;
use crate::views::{self, merged};

pub(crate) fn of_trigger(trigger: &Admitted, event: &Event, lookup: &dyn Lookup) -> Value {
    let item = merged(match_result(&filter_of(trigger), event), names(trigger));
    if item["matches"] == true { merged(item, sequel(trigger, event, lookup)) } else { item }
}

pub(crate) fn names(subscriber: &Admitted) -> Value {
    json!({"subscriber": short_name(&subscriber.key()), "channel": parent_of(subscriber).as_ref().map(short_name)})
}

pub(crate) fn results(transform: &Admitted, event: &Event) -> Result<Vec<Event>, String> {
    let spec: EventTransformSpec = transform.spec();
    let plain = if spec.sink.is_some() { Plain::IsData } else { Plain::IsRefused };
    spec.jsonata.compile().and_then(|expression| expression.transform(event, plain))
}

/// What becomes of an event that the Trigger matches.
fn sequel(trigger: &Admitted, event: &Event, lookup: &dyn Lookup) -> Value {
    let controls = leat_plan::controls(trigger);
    let due =
        controls.schedule.as_ref().map(|schedule| match schedule.due(event, Timestamp::now()) {
            Ok(due) => format!("it would go out at {due:.0}"),
            Err(why) => format!("it would be a dead letter, since {why}"),
        });
    let notes = json!({"notes": Vec::from_iter(shaping(&controls).chain(due))});
    let subscriber = trigger
        .spec::<TriggerSpec>()
        .subscriber
        .reference
        .and_then(|reference| reference.key(&trigger.metadata.namespace));
    let transform =
        subscriber.filter(|key| key.kind == &EVENT_TRANSFORM).and_then(|key| lookup.get(&key));
    merged(
        notes,
        transform.map(|transform| transformed(&transform, &arrived(event))).unwrap_or_default(),
    )
}

/// Each result is JSON in a string, so that no reader rounds its numbers.
pub(crate) fn transformed(transform: &Admitted, event: &Event) -> Value {
    let text =
        |event: &Event| String::from_utf8_lossy(&leat_event::json::encode(event)).into_owned();
    match results(transform, event) {
        Ok(events) => {
            json!({"transform": {"name": transform.metadata.name, "results": Vec::from_iter(events.iter().map(text))}})
        }
        Err(why) => json!({"transform": {"name": transform.metadata.name, "error": why}}),
    }
}

pub(crate) fn arrived(event: &Event) -> Event {
    event.clone().with_extension("knativearrivaltime", &Timestamp::now().to_string())
}

pub(crate) fn match_result(filter: &Filter, event: &Event) -> Value {
    let mismatch = filter.explain(&arrived(event)).map(views::mismatch);
    merged(json!({"matches": mismatch.is_none()}), mismatch.unwrap_or_default())
}
