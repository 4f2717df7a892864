//! The names of the Kafka topics and consumer groups behind resources. Every replica must derive
//! the same names. They are the names that Knative uses, so that Leat can take over from it.

use std::collections::BTreeMap;

use leat_event::kafka::{MAX_TOPIC_LEN, is_topic_char};
use serde_json::Value;

use super::client_settings::parse_client_settings;
use crate::kinds::{BROKER, CHANNEL, IN_MEMORY_CHANNEL, SUBSCRIPTION, TRIGGER};
use crate::setting::settings;
use crate::settings::flag;
use crate::{FieldPath, InvalidValue, Kind, Object, Report, Role, Setting};

const KAFKA_CHANNEL: &str = "KafkaChannel";

settings! {
    TOPIC: String = Setting {
        name: "leat.dev/kafka-topic",
        roles: &[],
        kinds: &["Broker", KAFKA_CHANNEL],
        parse: topic_name,
    };
    /// A topic that Leat must not create. This is Knative's annotation.
    EXTERNAL_TOPIC: String = Setting {
        name: "kafka.eventing.knative.dev/external.topic",
        roles: &[],
        kinds: &["Broker", KAFKA_CHANNEL],
        parse: topic_name,
    };
    GROUP: String = Setting {
        name: "leat.dev/kafka-group",
        roles: &[Role::Subscriber],
        kinds: &[],
        parse: group_name,
    };
    CLIENT_SETTINGS: BTreeMap<String, String> = Setting {
        name: "leat.dev/kafka-settings",
        roles: &[],
        kinds: &["Broker", KAFKA_CHANNEL, "KafkaSink", "KafkaSource"],
        parse: parse_client_settings,
    };
    DETECT_EVENTS: bool = Setting {
        name: "leat.dev/detect-cloudevents",
        roles: &[],
        kinds: &["KafkaSource"],
        parse: flag,
    };
}

/// The keys in `status.annotations` that record the topic and the consumer group in use.
pub const TOPIC_IN_USE: &str = "default.topic";
pub const GROUP_IN_USE: &str = "group.id";

/// The topic of a Broker or a KafkaChannel. The caller must still shorten a name that is too long
/// for Kafka.
pub fn topic_of(channel: &Object) -> String {
    let (namespace, name) = (&channel.metadata.namespace, &channel.metadata.name);
    // On other kinds, admission has not checked Knative's annotation.
    let given = channel.annotation(EXTERNAL_TOPIC.name).or(channel.annotation(TOPIC.name));
    match given.filter(|_| channel.kind.takes(&TOPIC)) {
        Some(given) => given.to_owned(),
        None if channel.kind == &BROKER => format!("knative-broker-{namespace}-{name}"),
        None if channel.kind == &IN_MEMORY_CHANNEL => {
            format!("leat-channel.{namespace}.{name}")
        }
        None => format!("knative-messaging-kafka.{namespace}.{name}"),
    }
}

/// The consumer group of a Trigger or a Subscription.
pub fn group_of(subscriber: &Object) -> String {
    let (namespace, name) = (&subscriber.metadata.namespace, &subscriber.metadata.name);
    match subscriber.annotation(GROUP.name) {
        Some(given) => given.to_owned(),
        None if subscriber.kind == &TRIGGER => format!("knative-trigger-{namespace}-{name}"),
        None => format!("kafka.{namespace}.{}.{name}", subscriber.text("spec.channel.name")),
    }
}

/// Copies an exported resource's topic or consumer group into the matching `leat.dev/` annotation.
/// An export gives these names only in fields that a client may not write.
pub(super) fn adopt_export(kind: &Kind, document: &mut Value) {
    let text = |pointer: &str| document.pointer(pointer).and_then(Value::as_str);
    let in_use = |name: &str| text(&format!("/status/annotations/{name}")).map(str::to_owned);
    let by_uid = || {
        let channel_kind = text("/spec/channel/kind")?;
        // Leat's own export of a Subscription that is not on Kafka has this status annotation.
        let is_knatives = text("/status/annotations/leat.dev~1channel").is_none();
        let may_be_kafka = channel_kind == KAFKA_CHANNEL || channel_kind == CHANNEL.name;
        let namespace = text("/metadata/namespace").unwrap_or("default");
        let (channel, uid) = (text("/spec/channel/name")?, text("/metadata/uid")?);
        (may_be_kafka && is_knatives).then(|| format!("kafka.{namespace}.{channel}.{uid}"))
    };
    let (annotation, name) = if kind.takes(&TOPIC) {
        (TOPIC.name, in_use(TOPIC_IN_USE))
    } else if kind == &TRIGGER {
        (GROUP.name, in_use(GROUP_IN_USE))
    } else if kind == &SUBSCRIPTION {
        (GROUP.name, in_use(GROUP_IN_USE).or_else(by_uid))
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

fn topic_name(name: &str) -> Result<String, InvalidValue> {
    if name.len() > MAX_TOPIC_LEN
        || matches!(name, "" | "." | "..")
        || !name.chars().all(is_topic_char)
    {
        return Err(InvalidValue(format!(
            "expected a topic of up to {MAX_TOPIC_LEN} letters, digits, '.', '_' and '-', found {:?}",
            name.chars().take(80).collect::<String>()
        )));
    }
    Ok(name.to_owned())
}

pub(super) fn group_name(name: &str) -> Result<String, InvalidValue> {
    if name.is_empty() || name.len() > 1000 || name.contains(char::is_control) {
        return Err(InvalidValue(
            "expected a consumer group of 1 to 1000 printable characters".into(),
        ));
    }
    Ok(name.to_owned())
}

pub(super) fn check_topic(name: &str, path: FieldPath, report: &mut Report) {
    if let Err(why) = topic_name(name) {
        report.error(path, why);
    }
}

/// Refuses an update that changes a topic or a group in use, since that would leave the backlog
/// behind.
pub(super) fn check(object: &Object, previous: Option<&Object>, report: &mut Report) {
    let (in_use, setting, name_of): (_, _, fn(&Object) -> String) = match object.kind {
        kind if kind.takes(&GROUP) => (GROUP_IN_USE, &GROUP, group_of),
        kind if !kind.takes(&TOPIC) => return,
        _ if object.annotation(EXTERNAL_TOPIC.name).is_some() => {
            (TOPIC_IN_USE, &EXTERNAL_TOPIC, topic_of)
        }
        _ => (TOPIC_IN_USE, &TOPIC, topic_of),
    };
    if let Some(previous) = previous
        && let Some(used) = previous.status.annotation(in_use)
        && name_of(previous) != name_of(object)
    {
        let message =
            format!("must go on naming {used:?}, which is in use; or delete the resource first");
        report.error(FieldPath::annotation(setting.name), message);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kind_whose_annotation_is_not_checked_cannot_choose_its_topic() {
        let annotations = json!({EXTERNAL_TOPIC.name: "leat-outbox.pingsources.bank.tick@leat"});
        let metadata = json!({"namespace": "shop", "name": "c", "annotations": annotations});
        let document = json!({"apiVersion": "messaging.knative.dev/v1", "kind": "InMemoryChannel", "metadata": metadata});
        assert_eq!(topic_of(&serde_json::from_value(document).unwrap()), "leat-channel.shop.c");
    }
}
