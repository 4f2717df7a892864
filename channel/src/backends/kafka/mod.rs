//! The Kafka backend: a log over topics, shared by every process that opens them.
//!
//! Describing such a log needs no Kafka client, so only `live` lies behind the `kafka` feature.

mod consumed;

#[cfg(feature = "kafka")]
mod live;
pub(crate) mod open;
mod provider;
mod source;
mod spec;

use self::consumed::Consumed;
#[cfg(feature = "kafka")]
use self::consumed::Decoder;
pub(super) use self::provider::KafkaProvider;
pub use self::source::{EVENT_TYPE, KeyType, RecordDecoder};
pub use self::spec::{Cluster, OAuth, Role, Sasl, Spec, TopicConfig, topic_name};
