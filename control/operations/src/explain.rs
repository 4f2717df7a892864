//! Explains which Triggers would match an event. This needs only the resources, so it also works
//! without a server.

use jiff::Timestamp;
use leat_event::Event;
use leat_filter::cesql::Expression;
use leat_filter::{DataExpression, Filter};
use leat_platform::unblock;
use leat_resources::kinds::eventing::filter_of;
use leat_resources::kinds::{BROKER, TRIGGER};
use leat_resources::{Key, Lookup, parent_of};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::views::{self, merged};
use crate::{Operations, Outcome, Reporter, short_name};
use leat_plan::PlanError;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    event: Box<RawValue>,
    namespace: Option<String>,
    broker: Option<String>,
    /// A CESQL filter to try in addition to the Triggers' filters. `data_filter` is tried likewise.
    cesql: Option<String>,
    #[serde(rename = "dataFilter")]
    data_filter: Option<String>,
}

/// Returns one item for each Trigger of the Broker, or of every Broker in the namespace.
pub fn explain(
    event: &Event,
    namespace: &str,
    broker: Option<&str>,
    lookup: &dyn Lookup,
) -> Result<Vec<Value>, PlanError> {
    let broker = broker.map(|name| Key::new(&BROKER, namespace, name));
    let mut triggers = lookup.list(&TRIGGER, Some(namespace));
    triggers.retain(|trigger| {
        !trigger.is_draining() && (broker.is_none() || parent_of(trigger) == broker)
    });
    if let Some(key) = broker.filter(|key| triggers.is_empty() && lookup.get(key).is_none()) {
        return Err(PlanError::Invalid(format!("{key} does not exist")));
    }
    let items = triggers.iter().map(|trigger| {
        let names = json!({
            "subscriber": short_name(&trigger.key()),
            "channel": parent_of(trigger).as_ref().map(short_name),
        });
        merged(match_result(&filter_of(trigger), event), names)
    });
    Ok(items.collect())
}

fn match_result(filter: &Filter, event: &Event) -> Value {
    let arrived = event.clone().with_extension("knativearrivaltime", &Timestamp::now().to_string());
    let mismatch = filter.explain(&arrived).map(views::mismatch);
    merged(json!({"matches": mismatch.is_none()}), mismatch.unwrap_or_default())
}

pub(crate) fn cesql(source: &str) -> Outcome<Filter> {
    Ok(Filter::Cesql(
        Expression::parse(source).map_err(|why| format!("the filter is not valid CESQL: {why}"))?,
    ))
}

impl Operations {
    pub(crate) async fn explain(&self, request: Request, reporter: &Reporter) -> Outcome {
        let event = leat_event::json::decode(request.event.get().as_bytes())?;
        let tried = request.cesql.as_deref().map(cesql).transpose()?;
        let data = request.data_filter.as_deref().map(DataExpression::parse).transpose();
        let data = data.map_err(|why| format!("the data filter {why}"))?.map(Filter::Data);
        let namespace = request.namespace.unwrap_or("default".into());
        let (cache, broker) = (self.cache.clone(), request.broker);
        // Filters may be slow.
        let evaluate = move || {
            let given =
                [tried, data].map(|given| given.map(|filter| match_result(&filter, &event)));
            (explain(&event, &namespace, broker.as_deref(), &cache), given)
        };
        let (items, [tried, data]) = unblock(evaluate).await?;
        for item in items? {
            reporter.item(item).await;
        }
        Ok(json!({"cesql": tried, "dataFilter": data}))
    }
}
