//! The RabbitMQ backend. Describing a channel needs no client, so only `live` lies behind the
//! `rabbitmq` feature.

#[cfg(feature = "rabbitmq")]
mod live;
mod spec;

use std::sync::Arc;

pub use self::spec::{Connection, FeedSpec, Node, Spec};
use super::Feed;
use super::streams::{Backend, Layout, Streams};
use crate::LogError;

#[derive(Debug, Default)]
pub(super) struct Rabbitmq {
    #[cfg(feature = "rabbitmq")]
    clusters: super::streams::Shared<Connection, live::Cluster>,
}

#[cfg(not(feature = "rabbitmq"))]
const LEFT_OUT: &str = "this Leat was built without RabbitMQ; build it with the default features";

impl Backend for Rabbitmq {
    type Spec = Spec;

    fn layout(spec: &Spec) -> &Layout {
        &spec.layout
    }

    #[cfg(feature = "rabbitmq")]
    fn streams(&self, spec: &Spec) -> Result<Arc<dyn Streams>, LogError> {
        let cluster = self.clusters.get_or(&spec.connection, live::Cluster::new);
        Ok(Arc::new(live::RabbitStreams { cluster, spec: spec.clone() }))
    }

    #[cfg(not(feature = "rabbitmq"))]
    fn streams(&self, _: &Spec) -> Result<Arc<dyn Streams>, LogError> {
        Err(LogError::new(LEFT_OUT))
    }
}

impl Rabbitmq {
    #[cfg(feature = "rabbitmq")]
    pub async fn feed(&self, spec: &FeedSpec) -> Result<Box<dyn Feed>, LogError> {
        Ok(Box::new(live::QueueFeed::open(spec.clone()).await?))
    }

    #[cfg(feature = "rabbitmq")]
    pub async fn prepare_feed(&self, spec: &FeedSpec) -> Result<(), LogError> {
        live::QueueFeed::prepare(spec).await
    }

    #[cfg(not(feature = "rabbitmq"))]
    pub async fn prepare_feed(&self, _: &FeedSpec) -> Result<(), LogError> {
        Err(LogError::new(LEFT_OUT))
    }

    #[cfg(not(feature = "rabbitmq"))]
    pub async fn feed(&self, _: &FeedSpec) -> Result<Box<dyn Feed>, LogError> {
        Err(LogError::new(LEFT_OUT))
    }
}
