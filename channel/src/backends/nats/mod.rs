//! The NATS JetStream backend. Describing a channel needs no client, so only `live` lies behind the
//! `nats` feature.

#[cfg(feature = "nats")]
mod live;
mod spec;

use std::sync::Arc;

pub use self::spec::{Connection, FeedSpec, Login, Spec, StreamConfig};
use super::Feed;
use super::streams::{Backend, Layout, Streams};
use crate::LogError;

#[derive(Debug, Default)]
pub(super) struct Nats {
    #[cfg(feature = "nats")]
    servers: super::streams::Shared<Connection, live::Server>,
}

#[cfg(not(feature = "nats"))]
const LEFT_OUT: &str = "this Leat was built without NATS; build it with the default features";

impl Backend for Nats {
    type Spec = Spec;

    fn layout(spec: &Spec) -> &Layout {
        &spec.layout
    }

    #[cfg(feature = "nats")]
    fn streams(&self, spec: &Spec) -> Result<Arc<dyn Streams>, LogError> {
        let server = self.servers.get_or(&spec.connection, live::Server::new);
        Ok(Arc::new(live::NatsStreams { server, spec: spec.clone() }))
    }

    #[cfg(not(feature = "nats"))]
    fn streams(&self, _: &Spec) -> Result<Arc<dyn Streams>, LogError> {
        Err(LogError::new(LEFT_OUT))
    }
}

impl Nats {
    #[cfg(feature = "nats")]
    pub async fn feed(&self, spec: &FeedSpec) -> Result<Box<dyn Feed>, LogError> {
        let server = self.servers.get_or(&spec.connection, live::Server::new);
        Ok(Box::new(live::NatsFeed::open(server, spec.clone()).await?))
    }

    #[cfg(feature = "nats")]
    pub async fn forget_feed(&self, spec: &FeedSpec) -> Result<(), LogError> {
        live::NatsFeed::forget(&self.servers.get_or(&spec.connection, live::Server::new), spec)
            .await
    }

    #[cfg(not(feature = "nats"))]
    pub async fn forget_feed(&self, _: &FeedSpec) -> Result<(), LogError> {
        Ok(())
    }

    #[cfg(not(feature = "nats"))]
    pub async fn feed(&self, _: &FeedSpec) -> Result<Box<dyn Feed>, LogError> {
        Err(LogError::new(LEFT_OUT))
    }
}
