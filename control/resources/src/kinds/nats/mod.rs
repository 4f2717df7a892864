//! The NATS backend, the kind of Knative's NATS extension, and NatsSource.

mod channel;
mod config;
mod source;
mod stream;

pub use self::channel::{NATS, NATS_CHANNEL, NatsChannelSpec};
pub use self::stream::StreamSettings;

pub use self::config::{
    BROKER_CONFIG, BROKER_DEFAULTS, BROKER_SERVER, CHANNEL_SERVER, SERVER_KEY, ServerConfig,
    broker_stream, parse_urls,
};
pub use self::source::{DeliverPolicy, NATS_SOURCE, NatsSourceSpec};
