//! Explains which Triggers would match an event, and what a transform would make of it.
//! This needs only the resources, so it also works
//! without a server.

use jiff::Timestamp;
use leat_event::Event;

use leat_filter::Filter;
use leat_platform::unblock;
use leat_resources::kinds::eventing::{TriggerSpec, filter_of};
use leat_resources::kinds::{BROKER, EVENT_POLICY, EVENT_TRANSFORM, TRIGGER};
use leat_resources::{Admitted, Key, Lookup, parent_of};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::controls::shaping;
use crate::terms::{cesql, data_filter};
use crate::views::{self, merged};
use crate::{Operations, Outcome, Reporter, short_name};
use leat_plan::PlanError;
use leat_resources::kinds::event_policy::EventPolicySpec;
use leat_resources::kinds::event_transform::EventTransformSpec;
use leat_transform::Plain;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    event: Box<RawValue>,
    namespace: Option<String>,
    broker: Option<String>,
    transform: Option<String>,
    /// A CESQL filter to try in addition to the Triggers' filters. `data_filter` is tried likewise.
    cesql: Option<String>,
    #[serde(rename = "dataFilter")]
    data_filter: Option<String>,
}

/// Returns one item for each Trigger and each EventPolicy of the Broker, or of every Broker in the
/// namespace. Unless the resources are a server's (`is_live`), a Trigger's Broker may be declared elsewhere.
/// This blocks.
pub fn explain(
    event: &Event,
    namespace: &str,
    broker: Option<&str>,
    lookup: &dyn Lookup,
    is_live: bool,
) -> Result<Vec<Value>, PlanError> {
    let broker = broker.map(|name| Key::new(&BROKER, namespace, name));
    let mut triggers = lookup.list(&TRIGGER, Some(namespace));
    triggers.retain(|trigger| {
        !trigger.is_draining() && (broker.is_none() || parent_of(trigger) == broker)
    });
    if let Some(key) =
        broker.as_ref().filter(|key| triggers.is_empty() && lookup.get(key).is_none())
    {
        return Err(PlanError::Invalid(format!("{key} does not exist")));
    }
    let items = triggers.iter().map(|trigger| {
        let names = json!({
            "subscriber": short_name(&trigger.key()),
            "channel": parent_of(trigger).as_ref().map(short_name),
        });
        let verdict =
            match parent_of(trigger).filter(|broker| is_live && lookup.get(broker).is_none()) {
                Some(missing) => {
                    json!({"matches": false, "clause": format!("{missing} does not exist")})
                }
                None => match_result(&filter_of(trigger), event),
            };
        let item = merged(verdict, names);
        match item["matches"] == true {
            true => merged(item, sequel(trigger, event, lookup)),
            false => item,
        }
    });
    let mut items = Vec::from_iter(items);
    let mut brokers = lookup.list(&BROKER, Some(namespace));
    brokers.retain(|candidate| broker.as_ref().is_none_or(|key| *key == candidate.key()));
    for policy in lookup.list(&EVENT_POLICY, Some(namespace)) {
        let spec: EventPolicySpec = policy.spec();
        for broker in brokers.iter().filter(|broker| spec.covers(broker)) {
            let fields = json!({
                "subscriber": short_name(&policy.key()),
                "channel": short_name(&broker.key()),
                "notes": ["it admits only the senders in its spec.from"],
            });
            items.push(merged(match_result(&spec.filter(), event), fields));
        }
    }
    Ok(items)
}

/// Returns one item, with what the EventTransform makes of the event. This blocks.
pub fn explain_transform(
    event: &Event,
    namespace: &str,
    name: &str,
    lookup: &dyn Lookup,
) -> Result<Vec<Value>, PlanError> {
    let key = Key::new(&EVENT_TRANSFORM, namespace, name);
    let transform = lookup.get(&key).ok_or_else(|| format!("{key} does not exist"))?;
    Ok(vec![merged(
        json!({"subscriber": short_name(&key), "matches": true}),
        transformed(&transform, event),
    )])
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
fn transformed(transform: &Admitted, event: &Event) -> Value {
    let spec: EventTransformSpec = transform.spec();
    let plain = if spec.sink.is_some() { Plain::IsData } else { Plain::IsRefused };
    let text =
        |event: &Event| String::from_utf8_lossy(&leat_event::json::encode(event)).into_owned();
    match spec.jsonata.compile().and_then(|expression| expression.transform(event, plain)) {
        Ok(events) => {
            json!({"transform": {"name": transform.metadata.name, "results": Vec::from_iter(events.iter().map(text))}})
        }
        Err(why) => json!({"transform": {"name": transform.metadata.name, "error": why}}),
    }
}

fn arrived(event: &Event) -> Event {
    event.clone().with_extension("knativearrivaltime", &Timestamp::now().to_string())
}

fn match_result(filter: &Filter, event: &Event) -> Value {
    let mismatch = filter.explain(&arrived(event)).map(views::mismatch);
    merged(json!({"matches": mismatch.is_none()}), mismatch.unwrap_or_default())
}

impl Operations {
    pub(crate) async fn explain(&self, request: Request, reporter: &Reporter) -> Outcome {
        let event = leat_event::json::decode(request.event.get().as_bytes())?;
        let tried = request.cesql.as_deref().map(cesql).transpose()?;
        let data = request.data_filter.as_deref().map(data_filter).transpose()?;
        let namespace = request.namespace.unwrap_or("default".into());
        let (cache, broker) = (self.cache.clone(), request.broker);
        // Filters may be slow.
        let evaluate = move || {
            // In binary mode every attribute is a header, and so a string.
            let typed = event
                .attributes()
                .filter(|(_, value)| !matches!(value, leat_event::Value::String(_)));
            let typed = Vec::from_iter(typed.map(|(name, _)| name.to_owned()));
            let given =
                [tried, data].map(|given| given.map(|filter| match_result(&filter, &event)));
            let items = match &request.transform {
                Some(name) => explain_transform(&event, &namespace, name, &cache),
                None => explain(&event, &namespace, broker.as_deref(), &cache, true),
            };
            (items, given, typed)
        };
        let (items, [tried, data], typed) = unblock(evaluate).await?;
        for item in items? {
            reporter.item(item).await;
        }
        Ok(json!({"cesql": tried, "dataFilter": data, "typedAttributes": typed}))
    }
}
