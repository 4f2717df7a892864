//! Says where a channel's history lies: in a log of its own beside the channel's, which nothing subscribes to. These
//! names are a stored format.

use std::time::Duration;

use leat_event::http::Format;
use serde_json::json;

use super::streams::Layout;
use super::{kafka, nats, rabbitmq};
use crate::ChannelName;

pub const HISTORY_RETENTION: Duration = Duration::from_secs(14 * DAY.as_secs());
const DAY: Duration = Duration::from_secs(24 * 3600);
const MOST_BYTES: u64 = 1 << 30;
/// NATS would reserve a limit in bytes in advance, so it gets a count.
const MOST_MESSAGES: u64 = 1_000_000;

pub(super) fn name(channel: &ChannelName) -> ChannelName {
    ChannelName { plural: format!("{}-history", channel.plural), ..channel.clone() }
}

pub(super) fn on_kafka(channel: &kafka::Spec) -> kafka::Spec {
    let config = [
        ("retention.ms", HISTORY_RETENTION.as_millis().to_string()),
        ("retention.bytes", MOST_BYTES.to_string()),
        ("segment.ms", DAY.as_millis().to_string()),
        ("segment.bytes", (MOST_BYTES / 8).to_string()),
    ];
    let topic_config = kafka::TopicConfig {
        partitions: 1,
        replication: channel.topic_config.as_ref().and_then(|config| config.replication),
        config: config.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
    };
    kafka::Spec {
        topics: vec![kafka::topic_name(&format!("{}.leat-history", channel.topics.concat()))],
        topic_config: Some(topic_config),
        role: kafka::Role::Writer(Format::Binary),
        ..channel.clone()
    }
}

pub(super) fn on_nats(channel: &nats::Spec) -> nats::Spec {
    let mut config = channel.config.clone();
    config.retain(|name, _| ["num_replicas", "placement", "storage"].contains(&name.as_str()));
    let limits = [
        ("max_age", json!(HISTORY_RETENTION.as_nanos() as u64)),
        ("max_msgs", json!(MOST_MESSAGES)),
        ("discard", json!("old")),
    ];
    config.extend(limits.map(|(name, value)| (name.to_owned(), value)));
    nats::Spec {
        connection: channel.connection.clone(),
        layout: layout(&channel.layout),
        first_stream: None,
        config,
    }
}

pub(super) fn on_rabbitmq(channel: &rabbitmq::Spec) -> rabbitmq::Spec {
    rabbitmq::Spec {
        layout: layout(&channel.layout),
        max_age: Some(HISTORY_RETENTION),
        max_bytes: Some(MOST_BYTES),
        ..channel.clone()
    }
}

fn layout(channel: &Layout) -> Layout {
    let mut layout = Layout::new(&format!("history.{}", channel.name()), 1);
    layout.least_retention = HISTORY_RETENTION;
    layout
}
