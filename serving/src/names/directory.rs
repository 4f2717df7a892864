//! Finds out where a name leads.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::SetOnce;

pub(super) const DOMAIN: &str = "cluster.local";

/// What a cluster name and a port lead to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Place {
    /// The entrance of a Route, which takes HTTP.
    Route(String),
    /// The entrance of a Deployment's port, which takes any protocol.
    Port(String),
    /// Leat's ingress, with this before each path.
    Ingress(String),
    /// A `host:port` outside Leat.
    Elsewhere(String),
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

#[async_trait]
pub trait Directory: Send + Sync {
    /// `host` is a whole cluster name. Without a port, any of its ports will do.
    fn find(&self, host: &str, port: Option<u16>) -> Option<Place>;

    /// Serves a program's connection, and returns when that has ended.
    async fn connect(&self, place: Place, stream: Box<dyn Stream>);
}

/// Programs may start before the server is ready. Their calls wait until it has a directory.
#[derive(Default)]
pub(crate) struct Names(pub SetOnce<Arc<dyn Directory>>);

impl Names {
    pub async fn directory(&self) -> &dyn Directory {
        &**self.0.wait().await
    }
}

/// The domains that a short name is tried in.
pub(super) fn search_list(namespace: &str) -> [String; 3] {
    [format!("{namespace}.svc.{DOMAIN}"), format!("svc.{DOMAIN}"), DOMAIN.into()]
}
