//! The names of the Kafka topics and consumer groups behind resources. Every replica must derive
//! the same names. They are the names that Knative uses, so that Leat can take over from it.

use leat_event::kafka::{MAX_TOPIC_LEN, is_topic_char};
use serde_json::Value;

use crate::fields::settings::{KAFKA_GROUP, KAFKA_TOPIC};
use crate::kinds::{BROKER, CHANNEL, KAFKA_CHANNEL, SUBSCRIPTION, TRIGGER};
use crate::{Context, FieldPath, Kind, Object, Report};

pub const EXTERNAL_TOPIC: &str = "kafka.eventing.knative.dev/external.topic";
pub const DELIVERY_ORDER: &str = "kafka.eventing.knative.dev/delivery.order";
/// The keys in `status.annotations` that record the topic and the consumer group in use.
pub const TOPIC_IN_USE: &str = "default.topic";
pub const GROUP_IN_USE: &str = "group.id";

/// The topic of a Broker or a KafkaChannel. The caller must still shorten a name that is too long
/// for Kafka.
pub fn topic_of(channel: &Object) -> String {
    let (namespace, name) = (&channel.metadata.namespace, &channel.metadata.name);
    match channel.annotation(EXTERNAL_TOPIC).or(channel.annotation(KAFKA_TOPIC)) {
        Some(given) => given.to_owned(),
        None if channel.kind == &BROKER => format!("knative-broker-{namespace}-{name}"),
        None => format!("knative-messaging-kafka.{namespace}.{name}"),
    }
}

/// The consumer group of a Trigger or a Subscription.
pub fn group_of(subscriber: &Object) -> String {
    let (namespace, name) = (&subscriber.metadata.namespace, &subscriber.metadata.name);
    match subscriber.annotation(KAFKA_GROUP) {
        Some(given) => given.to_owned(),
        None if subscriber.kind == &TRIGGER => format!("knative-trigger-{namespace}-{name}"),
        None => format!("kafka.{namespace}.{}.{name}", subscriber.text("spec.channel.name")),
    }
}

/// Whether the `delivery.order` annotation asks for ordered delivery; `None` if it is absent or
/// invalid.
pub fn wants_order(subscriber: &Object) -> Option<bool> {
    match subscriber.annotation(DELIVERY_ORDER)?.trim().to_ascii_lowercase().as_str() {
        "ordered" => Some(true),
        "unordered" => Some(false),
        _ => None,
    }
}

/// Copies an exported resource's topic or consumer group into the matching `leat.dev/` annotation.
/// An export gives these names only in fields that a client may not write.
pub fn adopt_exported(kind: &Kind, document: &mut Value) {
    let text = |pointer: &str| document.pointer(pointer).and_then(Value::as_str);
    let in_use = |name: &str| text(&format!("/status/annotations/{name}")).map(str::to_owned);
    let by_uid = || {
        let channel_kind = text("/spec/channel/kind")?;
        // Leat's own export of a Subscription that is not on Kafka has this status annotation.
        let is_knatives = text("/status/annotations/leat.dev~1channel").is_none();
        let may_be_kafka = channel_kind == KAFKA_CHANNEL.name || channel_kind == CHANNEL.name;
        let namespace = text("/metadata/namespace").unwrap_or("default");
        let (channel, uid) = (text("/spec/channel/name")?, text("/metadata/uid")?);
        (may_be_kafka && is_knatives).then(|| format!("kafka.{namespace}.{channel}.{uid}"))
    };
    let (annotation, name) = if kind == &BROKER || kind == &KAFKA_CHANNEL {
        (KAFKA_TOPIC, in_use(TOPIC_IN_USE))
    } else if kind == &TRIGGER {
        (KAFKA_GROUP, in_use(GROUP_IN_USE))
    } else if kind == &SUBSCRIPTION {
        (KAFKA_GROUP, in_use(GROUP_IN_USE).or_else(by_uid))
    } else {
        return;
    };
    if let Some(name) = name
        && let Some(metadata) = document.get_mut("metadata").and_then(Value::as_object_mut)
        && let annotations @ (Value::Null | Value::Object(_)) =
            metadata.entry("annotations").or_insert(Value::Null)
        && annotations[annotation].is_null()
    {
        annotations[annotation] = name.into();
    }
}

pub(crate) fn check_topic_name(name: &str) -> Result<(), String> {
    if name.len() > MAX_TOPIC_LEN
        || matches!(name, "" | "." | "..")
        || !name.chars().all(is_topic_char)
    {
        return Err(format!(
            "expected a topic of up to {MAX_TOPIC_LEN} letters, digits, '.', '_' and '-', found {:?}",
            name.chars().take(80).collect::<String>()
        ));
    }
    Ok(())
}

pub(crate) fn check_group(name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > 1000 || name.contains(char::is_control) {
        return Err("expected a consumer group of 1 to 1000 printable characters".into());
    }
    Ok(())
}

pub(crate) fn check_topic(name: &str, path: FieldPath, report: &mut Report) {
    if let Err(why) = check_topic_name(name) {
        report.error(path, why);
    }
}

/// Checks a Broker's or a KafkaChannel's external topic, and that an update keeps the topic in use.
pub(crate) fn check_topic_stays(object: &Object, context: &Context<'_>, report: &mut Report) {
    let external = object.annotation(EXTERNAL_TOPIC);
    external
        .iter()
        .for_each(|name| check_topic(name, FieldPath::annotation(EXTERNAL_TOPIC), report));
    let annotation = if external.is_some() { EXTERNAL_TOPIC } else { KAFKA_TOPIC };
    check_name_unchanged(object, context, (TOPIC_IN_USE, annotation), topic_of, report);
}

/// Checks a Trigger's or a Subscription's order annotations, and that an update keeps the consumer
/// group in use.
pub(crate) fn check_subscriber(object: &Object, context: &Context<'_>, report: &mut Report) {
    if object.annotation(DELIVERY_ORDER).is_some() && wants_order(object).is_none() {
        report
            .error(FieldPath::annotation(DELIVERY_ORDER), "expected \"ordered\" or \"unordered\"");
    }
    if object.order().is_some() && object.annotation(DELIVERY_ORDER).is_some() {
        report.warn(
            FieldPath::annotation(DELIVERY_ORDER),
            "is ignored, since leat.dev/order is given",
        );
    }
    check_name_unchanged(object, context, (GROUP_IN_USE, KAFKA_GROUP), group_of, report);
}

/// Refuses an update that changes a topic or a group in use, since that would leave the backlog
/// behind.
fn check_name_unchanged(
    object: &Object,
    context: &Context<'_>,
    (in_use, annotation): (&str, &str),
    name_of: fn(&Object) -> String,
    report: &mut Report,
) {
    if let Some(previous) = context.previous
        && let Some(used) = previous.status.annotation(in_use)
        && name_of(previous) != name_of(object)
    {
        let message =
            format!("must go on naming {used:?}, which is in use; or delete the resource first");
        report.error(FieldPath::annotation(annotation), message);
    }
}
