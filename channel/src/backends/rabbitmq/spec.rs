//! Describes a channel's streams or a source's queue, and how to connect to their cluster.

use std::time::Duration;

use crate::backends::streams::{Layout, Purpose};
use crate::backends::{Mapping, Secret, Tls};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    pub connection: Connection,
    pub layout: Layout,
    /// The age at which a new stream loses its events, delivered or not.
    pub max_age: Option<Duration>,
    /// The size beyond which a new stream loses its oldest events.
    pub max_bytes: Option<u64>,
    /// How many nodes get a copy of a new stream. `None` leaves it to the server.
    pub replicas: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Connection {
    /// Some nodes of one cluster.
    pub nodes: Vec<Node>,
    pub virtual_host: String,
    /// The user and the password. Without them, the client's certificate names the user.
    pub login: Option<(String, Secret)>,
    pub tls: Option<Tls>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub host: String,
    pub amqp_port: u16,
    pub stream_port: u16,
}

/// What a RabbitmqSource reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedSpec {
    pub connection: Connection,
    pub queue: String,
    /// With this, the queue and the exchange are declared where they are missing, and bound.
    pub exchange: Option<String>,
    pub mapping: Mapping,
}

impl Spec {
    /// This is a stored format.
    pub fn stream_name(&self, purpose: Purpose) -> String {
        format!("leat.{}.{}", self.layout.name(), purpose.suffix())
    }
}
