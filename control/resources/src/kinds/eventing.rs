//! `eventing.knative.dev`: Broker, Trigger and EventType.

use std::collections::BTreeMap;

use leat_filter::Filter;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::defaults::CHANNEL_BASED_CLASS;
use crate::fields::names::check_name;
use crate::fields::{
    Delivery, Destination, FilterSpec, Reference, compile_attributes, compile_filters,
};
use crate::schema::Content;
use crate::settings::{CHANNEL, DATA_FILTER};
use crate::{
    Admitted, Backend, Column, Context, FieldPath, Kind, Object, Report, Role, did_you_mean,
};

pub(super) const GROUP: &str = "eventing.knative.dev";
pub const CLASS: &str = "eventing.knative.dev/broker.class";
/// The class that asks for Leat where another controller serves Brokers too.
pub const LEAT_CLASS: &str = "Leat";
const BROKER_LABEL: &str = "eventing.knative.dev/broker";
const DEPENDENCY: &str = "knative.dev/dependency";

pub static BROKER: Kind = Kind {
    group: GROUP,
    name: "Broker",
    plural: "brokers",
    roles: &[
        Role::Addressable,
        Role::Endpoint,
        Role::Ingress,
        Role::HoldsEvents,
        Role::ChoosesBackend,
    ],
    columns: &[
        Column::URL,
        Column::AGE,
        Column::READY,
        Column::REASON,
        Column {
            wide: true,
            ..Column::new("Class", |o| o.annotation(CLASS).unwrap_or_default().into())
                .at(r".metadata.annotations.eventing\.knative\.dev/broker\.class")
        },
    ],
    immutable: &["spec.config"],
    content: Content::spec::<BrokerSpec>(),
    admit: admit_broker,
    ..Kind::USUAL
};

/// Takes events, stores them, and hands each to the Triggers that match it.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BrokerSpec {
    /// A ConfigMap that chooses the channel behind the Broker, or says where its Kafka is; or a
    /// RabbitmqBrokerConfig.
    pub config: Option<Reference>,
    pub delivery: Option<Delivery>,
}

/// The backend that a Broker's class chooses, if it chooses one.
pub fn backend_by_class(broker: &Object) -> Option<&'static Backend> {
    Backend::of_class(broker.annotation(CLASS)?)
}

fn admit_broker(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    let (namespace, previous) = (object.metadata.namespace.clone(), context.previous);
    let earlier_class = previous.and_then(|previous| previous.annotation(CLASS));
    let default_class = earlier_class.unwrap_or(context.defaults.broker_class(&namespace));
    let class =
        object.metadata.annotations.entry(CLASS.into()).or_insert(default_class.into()).clone();
    if earlier_class.is_some_and(|earlier| earlier != class) {
        report.immutable(FieldPath::annotation(CLASS));
    }
    let others = Backend::all().flat_map(|backend| backend.broker_classes).copied();
    let classes = [CHANNEL_BASED_CLASS, LEAT_CLASS].into_iter().chain(others);
    if classes.clone().all(|known| known != class) && object.annotation(CHANNEL.name).is_none() {
        let hint = did_you_mean(&class, classes);
        let message =
            format!("Leat has no class {class:?}, though {CHANNEL} can stand in for one; {hint}");
        report.error(FieldPath::annotation(CLASS), message);
    }
    let in_use = previous.and_then(Object::backend);
    if in_use
        .zip(object.setting_if_valid(&CHANNEL))
        .is_some_and(|(in_use, chosen)| in_use != chosen)
    {
        report.immutable(FieldPath::annotation(CHANNEL.name));
    }

    let (config, delivery) = context.defaults.broker_spec(&namespace, &class);
    if let Some(config) = previous.map_or(config, |previous| previous.get("spec.config").cloned()) {
        object.default_spec("config", config);
    }
    object.default_spec("delivery", delivery);
    let spec: BrokerSpec = object.spec_if_valid();
    spec.config.iter().for_each(|config| config.check(&"spec.config".into(), report));
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
}

pub static TRIGGER: Kind = Kind {
    group: GROUP,
    name: "Trigger",
    plural: "triggers",
    roles: &[Role::Subscriber],
    columns: &[
        Column::new("Broker", |o| o.text("spec.broker").into()).at(".spec.broker"),
        Column::new("Subscriber_URI", |o| o.status.text("subscriberUri").into())
            .at(".status.subscriberUri"),
        Column::AGE,
        Column::READY,
        Column::REASON,
    ],
    immutable: &["spec.broker"],
    content: Content::spec::<TriggerSpec>(),
    admit: admit_trigger,
    ..Kind::USUAL
};

/// Delivers the events of a Broker that match a filter. A reply goes back to the Broker.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TriggerSpec {
    /// The name of a Broker in the same namespace.
    pub broker: String,
    /// Not supported; use broker.
    broker_ref: Option<Reference>,
    /// Exact values of attributes. Ignored when filters is given.
    filter: AttributeFilter,
    /// Filters that must all match.
    filters: Vec<FilterSpec>,
    pub subscriber: Destination,
    pub delivery: Option<Delivery>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
struct AttributeFilter {
    /// Each attribute equals its value; "" asks only that it be present.
    attributes: BTreeMap<String, String>,
}

impl TriggerSpec {
    fn compile(&self, report: &mut Report) -> Filter {
        let attributes =
            compile_attributes(&self.filter.attributes, &"spec.filter.attributes".into(), report);
        if self.filters.is_empty() {
            return attributes;
        }
        if !self.filter.attributes.is_empty() {
            report.warn("spec.filter".into(), "is ignored, since spec.filters is given");
        }
        compile_filters(&self.filters, &"spec.filters".into(), report)
    }
}

pub fn filter_of(trigger: &Admitted) -> Filter {
    let filter = trigger.spec::<TriggerSpec>().compile(&mut Report::default());
    let Some(expression) = trigger.setting(&DATA_FILTER) else { return filter };
    // The data filter comes last, so that the data is parsed only for an event that passes the
    // other filters.
    Filter::All(vec![filter, Filter::Data(expression)])
}

/// What a Trigger's `knative.dev/dependency` annotation names.
pub fn dependency(trigger: &Object) -> Option<Reference> {
    serde_json::from_str(trigger.annotation(DEPENDENCY)?).ok()
}

fn admit_trigger(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    object.default_spec("filter", json!({}));
    let spec: TriggerSpec = object.spec_if_valid();
    if spec.broker_ref.is_some() {
        let message =
            "is not supported; put the Trigger in its Broker's namespace, and use spec.broker";
        report.error("spec.brokerRef".into(), message);
    } else {
        check_name(&spec.broker, "spec.broker".into(), report);
    }
    if spec.broker.len() <= 63 {
        object.metadata.labels.insert(BROKER_LABEL.into(), spec.broker.clone());
    }
    spec.compile(report);
    spec.subscriber.check("spec.subscriber".into(), report);
    Delivery::check(spec.delivery.as_ref(), &FieldPath::spec(), report);
    if object.annotation(DEPENDENCY).is_some() {
        let path = FieldPath::annotation(DEPENDENCY);
        match dependency(object) {
            Some(reference) => reference.check(&path, report),
            None => report.error(path, "expected JSON with apiVersion, kind and name"),
        }
    }
    let injection = "eventing.knative.dev/injection";
    if object.annotation(injection).is_some() {
        report.warn(FieldPath::annotation(injection), "is ignored; declare the Broker");
    }
}

pub static EVENT_TYPE: Kind = Kind {
    group: GROUP,
    versions: &["v1beta2", "v1beta3", "v1beta1"],
    name: "EventType",
    plural: "eventtypes",
    columns: &[
        Column::new("Type", |o| described_attribute(o, "type")).at(".spec.type"),
        Column::new("Source", |o| described_attribute(o, "source")).at(".spec.source"),
        Column::new("Schema", |o| o.text("spec.schema").into()).at(".spec.schema"),
        Column::new("Reference Name", |o| o.text("spec.reference.name").into())
            .at(".spec.reference.name"),
        Column::new("Reference Kind", |o| o.text("spec.reference.kind").into())
            .at(".spec.reference.kind"),
        Column::new("Description", |o| o.text("spec.description").into()).at(".spec.description"),
        Column::READY,
        Column::REASON,
    ],
    immutable: &["spec"],
    content: Content::spec::<EventTypeSpec>(),
    admit: admit_event_type,
    ..Kind::USUAL
};

/// Describes a type of event, for people to look up. It has no effect on routing.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EventTypeSpec {
    #[serde(rename = "type")]
    pub kind: String,
    pub source: String,
    pub schema: String,
    pub schema_data: String,
    pub description: String,
    /// Short for a reference to a Broker.
    pub broker: String,
    /// Where such events can be had.
    pub reference: Option<Reference>,
    /// The form of v1beta3, in place of type, source and schema.
    pub attributes: Vec<AttributeDefinition>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AttributeDefinition {
    pub name: String,
    pub required: bool,
    pub value: String,
}

fn described_attribute(object: &Object, name: &str) -> String {
    let listed = object
        .spec_if_valid::<EventTypeSpec>()
        .attributes
        .into_iter()
        .find(|found| found.name == name);
    listed.map_or_else(|| object.text(&format!("spec.{name}")).into(), |found| found.value)
}

fn admit_event_type(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    let spec: EventTypeSpec = object.spec_if_valid();
    if !spec.broker.is_empty() {
        let broker: Value =
            json!({"apiVersion": BROKER.api_version(), "kind": BROKER.name, "name": spec.broker});
        object.default_spec("reference", broker);
    }
    if spec.attributes.is_empty() {
        report.require("spec.type".into(), &spec.kind);
    }
    spec.reference.iter().for_each(|reference| reference.check(&"spec.reference".into(), report));
}
