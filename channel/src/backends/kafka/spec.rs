//! Describes the topics that hold a log, and how to connect to their cluster.

use std::collections::BTreeMap;

use leat_event::http::Format;
use leat_event::kafka::{MAX_TOPIC_LEN, is_topic_char};

use super::RecordDecoder;
use crate::backends::{Secret, Tls};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    pub cluster: Cluster,
    /// The topics to read. Appends go to the first.
    pub topics: Vec<String>,
    /// How to create a topic that is missing. With `None`, the log waits for someone else to create
    /// it.
    pub topic_config: Option<TopicConfig>,
    pub role: Role,
    /// The topic for dead letters. It is created when the first one is written.
    pub dead_letter_topic: String,
    /// Distinguishes this log's dead letters and state from those of other logs that use the same
    /// topics. It must not contain a space. The provider sets it to the channel's name.
    pub owner: String,
    /// The largest event that this process accepts. It sets the size limit of the topics that are
    /// created. The provider sets this too.
    pub max_event_bytes: usize,
    /// How records become events in a KafkaSource. Without this, each must be a CloudEvent.
    pub source: Option<RecordDecoder>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Leat writes the topic, in this format. A new subscriber starts at the end.
    Writer(Format),
    /// Others write the topics.
    Reader { from_earliest: bool },
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TopicConfig {
    pub partitions: u32,
    /// The replication factor. `None` means three, or the number of brokers if that is lower.
    pub replication: Option<u32>,
    /// Kafka's own topic settings, such as `retention.ms`.
    pub config: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cluster {
    /// `HOST:PORT`, separated by commas.
    pub bootstrap: String,
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
    /// librdkafka's own settings. They override Leat's in every client.
    pub settings: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sasl {
    pub mechanism: String,
    pub user: String,
    pub password: Secret,
    /// For `OAUTHBEARER`, where `user` and `password` are the client's id and secret.
    pub oauth: Option<OAuth>,
}

/// Where to get tokens with OAuth's client credentials grant.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OAuth {
    pub token_url: String,
    pub scope: Option<String>,
    /// The SASL extensions to send with each token.
    pub extensions: Vec<(String, String)>,
}

/// Makes a legal topic name from `wanted`. A name that has to change gets a checksum of the
/// original, so that different names do not collide.
pub fn topic_name(wanted: &str) -> String {
    if wanted.len() <= MAX_TOPIC_LEN && wanted.chars().all(is_topic_char) {
        return wanted.to_owned();
    }
    let legal = wanted.chars().map(|c| if is_topic_char(c) { c } else { '-' });
    let start: String = legal.take(MAX_TOPIC_LEN - 9).collect();
    format!("{start}-{:08x}", crc32fast::hash(wanted.as_bytes()))
}
