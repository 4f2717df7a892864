//! The NATS backend, the kind of Knative's NATS extension, and NatsSource.

mod channel;
mod config;
mod source;

pub use self::channel::{NATS, NATS_CHANNEL, NatsChannelSpec, StreamSettings};
pub(crate) use self::config::check_key;
pub use self::config::{
    BROKER_DEFAULTS, BROKER_SERVER, CHANNEL_SERVER, ServerConfig, broker_stream, parse_urls,
};
pub use self::source::{DeliverPolicy, NATS_SOURCE, NatsSourceSpec};
