//! Serves the connections that programs make to cluster names.

use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use hyper::body::Incoming;
use leat_broker::ingress::Ingress;
use leat_platform::http_server::{Handler, Peer, serve_local};
use leat_reconcile::Runtime;
use leat_serving::{Directory, Place, Serving, Stream};
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;

use super::front::Front;

pub struct ClusterNames {
    pub runtime: Arc<Runtime>,
    pub front: Front,
}

/// Every request on the connection goes to the entrance of this name.
struct ToRoute(Serving, String);

/// Every request on the connection goes to ingress, with this before its path.
struct ToIngress(Arc<Ingress>, String);

#[async_trait]
impl Directory for ClusterNames {
    fn find(&self, host: &str, port: Option<u16>) -> Option<Place> {
        self.runtime.resolver().place_of(host, port)
    }

    async fn connect(&self, place: Place, mut near: Box<dyn Stream>) {
        let Front { ingress, serving, .. } = self.front.clone();
        let far = match place {
            Place::Route(entrance) => return serve_local(near, ToRoute(serving, entrance)).await,
            Place::Ingress(prefix) => return serve_local(near, ToIngress(ingress, prefix)).await,
            Place::Port(entrance) => serving.dial(&entrance).await,
            Place::Elsewhere(address) => TcpStream::connect(address).await.ok(),
        };
        if let Some(mut far) = far {
            let _ = far.set_nodelay(true);
            let _ = copy_bidirectional(&mut near, &mut far).await;
        }
    }
}

impl Handler for ToRoute {
    async fn handle(&self, request: Request<Incoming>, peer: &Peer) -> Response {
        self.0.forward(&self.1, request, peer).await
    }
}

impl Handler for ToIngress {
    async fn handle(&self, mut request: Request<Incoming>, _: &Peer) -> Response {
        *request.uri_mut() =
            format!("{}{}", self.1, request.uri().path()).parse().unwrap_or_default();
        self.0.handle(request.map(Body::new)).await
    }
}
