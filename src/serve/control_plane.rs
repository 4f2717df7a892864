//! Where a server's resources come from.

use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use leat_apiserver::api::Api;
use leat_broker::access::KeySource;
use leat_cluster::Cluster;
use leat_operations::Declarations;
use rustls::ServerConfig;
use tokio_util::sync::CancellationToken;

use super::wiring::ServedOperations;

/// What is served on the API's listener, if anything, and on the admin listener beside the probes.
#[derive(Default)]
pub struct Offered {
    pub api: Option<(Router, Arc<ServerConfig>)>,
    pub console: Option<Arc<Api>>,
}

/// The methods are called in this order.
#[async_trait(?Send)]
pub trait ControlPlane {
    /// The keys that sign its service accounts' tokens.
    fn keys(&self) -> Option<Arc<dyn KeySource>> {
        None
    }

    fn cluster(&self) -> Cluster;

    fn declarations(&self) -> Box<dyn Declarations>;

    /// This is called once the resources have been reconciled.
    fn offer(&mut self, operations: ServedOperations, stop: CancellationToken) -> Offered;

    /// Runs while the server does, and never returns.
    async fn run(&mut self) {
        std::future::pending().await
    }

    /// This is called once the controller has stopped.
    async fn resign(&self) {}

    async fn close(&self);
}
