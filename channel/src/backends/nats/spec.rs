//! Describes a channel's streams or a source's consumer, and how to connect to their servers.

use serde_json::{Map, Value};

use crate::backends::streams::{Layout, Purpose};
use crate::backends::{Mapping, Secret, Tls};

/// Settings of a stream, by their names in JetStream's API.
pub type StreamConfig = Map<String, Value>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    pub connection: Connection,
    pub layout: Layout,
    /// Another name for the stream of the first partition.
    pub first_stream: Option<String>,
    /// The settings for the streams of events. The other streams take only the replicas and the
    /// placement from here.
    pub config: StreamConfig,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Connection {
    /// The URLs of some servers of one cluster, without credentials.
    pub urls: Vec<String>,
    pub login: Option<Login>,
    /// With this, TLS is required. Without it, it is used where the URL or the server asks for it.
    pub tls: Option<Tls>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Login {
    Password {
        user: String,
        password: Secret,
    },
    Token(Secret),
    /// The seed of an NKey.
    Nkey(Secret),
    /// The text of a credentials file, with a user's JWT and seed.
    Credentials(Secret),
}

/// What a NatsSource reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedSpec {
    pub connection: Connection,
    /// `None` is the stream that has the subject, which is created if there is none.
    pub stream: Option<String>,
    pub subject: Option<String>,
    /// The durable consumer.
    pub consumer: String,
    /// Whether the consumer is created if it is missing.
    pub creates_consumer: bool,
    /// Whether a new consumer skips the messages that the stream has already.
    pub starts_at_end: bool,
    pub mapping: Mapping,
}

impl Spec {
    /// Returns a stream's name and its subject. This is a stored format.
    pub fn names(&self, purpose: Purpose) -> (String, String) {
        let (channel, suffix) = (self.layout.name().replace('.', "_"), purpose.suffix());
        let given = self
            .first_stream
            .clone()
            .filter(|_| purpose == Purpose::Events(crate::Partition::FIRST, 0));
        (
            given.unwrap_or_else(|| format!("LEAT_{channel}_{suffix}")),
            format!("_leat.{channel}.{suffix}"),
        )
    }
}
