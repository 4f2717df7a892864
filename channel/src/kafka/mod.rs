//! The Kafka backend: a log over topics, shared by every process that opens them.
//!
//! Describing such a log needs no Kafka client, so only `live` lies behind the `kafka` feature.

mod consumed;
#[cfg(feature = "kafka")]
mod live;
mod spec;

use std::sync::Arc;

pub use self::consumed::{Consumed, Decoder};
pub use self::spec::{Cluster, Role, Sasl, Secret, Spec, Tls, TopicConfig, topic_name};
use crate::{Log, LogError};

/// Opens a log. It returns within a few seconds even while Kafka is unavailable, which
/// [`Log::health`] then reports.
#[cfg(feature = "kafka")]
pub async fn open(spec: Spec, decoder: Decoder) -> Result<Arc<dyn Log>, LogError> {
    Ok(Arc::new(live::KafkaLog::open(spec, decoder).await?))
}

#[cfg(not(feature = "kafka"))]
pub async fn open(_: Spec, _: Decoder) -> Result<Arc<dyn Log>, LogError> {
    Err(LogError::new("this Leat was built without Kafka; build it with the default features"))
}
