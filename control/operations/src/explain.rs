//! Explains which Triggers would match an event, and what a transform would make of it.
//! This needs only the resources, so it also works
//! without a server.

use leat_event::Event;

use leat_filter::Filter;
use leat_platform::unblock;
use leat_resources::kinds::eventing::filter_of;
use leat_resources::kinds::{BROKER, EVENT_POLICY, EVENT_TRANSFORM, TRIGGER};
use leat_resources::{Admitted, Context, Key, Lookup, Severity, parent_of};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::flows::Walk;
use crate::terms::{cesql, data_filter};
use crate::verdict::{match_result, names, transformed};
use crate::views::merged;
use crate::{Operations, Outcome, Reporter, short_name};
use leat_plan::PlanError;
use leat_resources::kinds::event_policy::EventPolicySpec;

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
    /// The same for the `filters` of a Trigger, in YAML.
    filters: Option<String>,
}

/// Returns one item for each Trigger, for what the event would reach through those, and for each EventPolicy of the Broker, or of every Broker in the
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
    let mut walk = Walk { lookup, namespace, items: Vec::new(), followed: 0 };
    for trigger in &triggers {
        match parent_of(trigger).filter(|broker| is_live && lookup.get(broker).is_none()) {
            Some(missing) => walk.items.push(merged(
                json!({"matches": false, "clause": format!("{missing} does not exist")}),
                names(trigger),
            )),
            None => walk.trigger(trigger, event, &[]),
        }
    }
    let mut items = walk.items;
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

impl Operations {
    pub(crate) async fn explain(&self, request: Request, reporter: &Reporter) -> Outcome {
        let event = leat_event::json::decode(request.event.get().as_bytes())?;
        let tried = request.cesql.as_deref().map(cesql).transpose()?;
        let (listed, mut warnings) = request.filters.as_deref().map(compile).transpose()?.unzip();
        if let Some(source) = &request.cesql {
            warnings
                .get_or_insert_default()
                .extend(compile(&json!([{"cesql": source}]).to_string())?.1);
        }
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
            let given = [tried, data, listed]
                .map(|given| given.map(|filter| match_result(&filter, &event)));
            let items = match &request.transform {
                Some(name) => explain_transform(&event, &namespace, name, &cache),
                None => explain(&event, &namespace, broker.as_deref(), &cache, true),
            };
            (items, given, typed)
        };
        let (items, [tried, data, listed], typed) = unblock(evaluate).await?;
        for item in items? {
            reporter.item(item).await;
        }
        Ok(
            json!({"cesql": tried, "dataFilter": data, "filters": listed, "warnings": warnings.unwrap_or_default(), "typedAttributes": typed}),
        )
    }
}

/// Admits a Trigger with those filters, and returns its filter and the warnings.
fn compile(yaml: &str) -> Outcome<(Filter, Vec<String>)> {
    let filters: Value = serde_saphyr::from_str(yaml)
        .map_err(|why| format!("the filters are not valid YAML: {why}"))?;
    let filters = filters.get("filters").cloned().unwrap_or(filters);
    let filters = if filters.is_object() { json!([filters]) } else { filters };
    let spec = json!({"broker": "b", "subscriber": {"uri": "http://s"}, "filters": filters});
    let context =
        Context { defaults: &Default::default(), find: &|_| None, previous: None, strict: true };
    let (trigger, report) = Admitted::new(
        &TRIGGER,
        json!({"metadata": {"name": "t", "namespace": "n"}, "spec": spec}),
        &context,
    );
    let problems = |severity| Vec::from_iter(report.of(severity).map(ToString::to_string));
    Ok((
        filter_of(&trigger.ok_or_else(|| problems(Severity::Error).join("; "))?),
        problems(Severity::Warning),
    ))
}
