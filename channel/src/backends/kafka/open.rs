use std::sync::Arc;

use super::Spec;
use super::consumed::Decoder;
use crate::{Log, LogError};

/// Opens a log. It returns within a few seconds even while Kafka is unavailable, which
/// [`Log::health`] then reports.
pub(crate) async fn open(spec: Spec) -> Result<Arc<dyn Log>, LogError> {
    let decoder: Decoder = match spec.source.clone() {
        Some(source) => Arc::new(move |record| source.event(record)),
        None => Arc::new(|record| record.detect_event().map(|event| record.locate(event))),
    };
    open_with(spec, decoder).await
}

#[cfg(feature = "kafka")]
pub(crate) async fn open_with(spec: Spec, decoder: Decoder) -> Result<Arc<dyn Log>, LogError> {
    Ok(Arc::new(super::live::KafkaLog::open(spec, decoder).await?))
}

#[cfg(not(feature = "kafka"))]
async fn open_with(_: Spec, _: Decoder) -> Result<Arc<dyn Log>, LogError> {
    Err(LogError::new("this Leat was built without Kafka; build it with the default features"))
}
