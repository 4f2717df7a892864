//! Which topics a log lies on, and how they are reached.

use std::collections::BTreeMap;
use std::fmt;

use leat_event::http::Format;
use leat_event::kafka::{MAX_TOPIC_LEN, is_topic_char};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    pub cluster: Cluster,
    /// Appends go to the first.
    pub topics: Vec<String>,
    /// How to create a topic that is missing; with `None` the log waits for someone else to.
    pub shape: Option<TopicConfig>,
    pub role: Role,
    /// Where dead letters go. It is created when the first one comes.
    pub dead_letter_topic: String,
    /// Tells its dead letters from those of others that use the same topics. It has no space.
    pub owner: String,
    /// The largest event that this process takes, for the topics that it creates.
    pub max_event_bytes: usize,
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
    /// `None` is three, or as many brokers as there are.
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
}

/// All in PEM.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tls {
    /// `None` trusts the system's authorities.
    pub authority: Option<String>,
    /// The client's certificate and key.
    pub identity: Option<(String, Secret)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sasl {
    pub mechanism: String,
    pub user: String,
    pub password: Secret,
}

/// Text that must not reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// Makes a legal name of a topic from `wanted`. One that has to change gets a checksum of the
/// original, so that two do not become one.
pub fn topic_name(wanted: &str) -> String {
    if wanted.len() <= MAX_TOPIC_LEN && wanted.chars().all(is_topic_char) {
        return wanted.to_owned();
    }
    let legal = wanted.chars().map(|c| if is_topic_char(c) { c } else { '-' });
    let start: String = legal.take(MAX_TOPIC_LEN - 9).collect();
    format!("{start}-{:08x}", crc32fast::hash(wanted.as_bytes()))
}
