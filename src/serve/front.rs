//! The main listener: a Service's host leads to the proxy, and any other to ingress.

use std::sync::Arc;

use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use hyper::Uri;
use hyper::body::Incoming;
use hyper::header::HOST;
use leat_broker::ingress::{Ingress, Insider};
use leat_platform::http_server::{Handler, Peer};
use leat_reconcile::Runtime;
use leat_serving::Serving;

#[derive(Clone)]
pub struct Front {
    pub ingress: Arc<Ingress>,
    pub serving: Serving,
    /// In a cluster, a channel is also reached by its host name.
    pub channels: Option<Arc<Runtime>>,
}

impl Handler for Front {
    async fn handle(&self, mut request: Request<Incoming>, peer: &Peer) -> Response {
        match self.serving.route_of(&mut request) {
            // Unboxed, this would enlarge the future that is copied for every event.
            Some(split) => Box::pin(split.forward(request, peer)).await,
            None => {
                if let Some((namespace, path)) = self.serving.trusted_caller(request.uri().path())
                    && let (Ok(header), Ok(path)) = (namespace.parse(), path.parse())
                {
                    let insider = Insider {
                        identity: format!("system:serviceaccount:{namespace}:default"),
                        namespace: header,
                    };
                    *request.uri_mut() = path;
                    request.extensions_mut().insert(insider);
                }
                if let Some(path) = self.channel_path(&request) {
                    *request.uri_mut() = path;
                }
                // Only a consumer's request needs this, and an extension would cost each event an allocation.
                if request.uri().path().starts_with("/pullsinks/") {
                    request.extensions_mut().insert(peer.hangup.clone());
                }
                self.ingress.handle(request.map(Body::new)).await
            }
        }
    }
}

impl Front {
    fn channel_path(&self, request: &Request<Incoming>) -> Option<Uri> {
        let runtime = self.channels.as_ref().filter(|_| request.uri().path() == "/")?;
        let host = request.uri().host().or_else(|| request.headers().get(HOST)?.to_str().ok())?;
        // A pod's resolver completes `name.namespace`, and any cluster domain may follow it.
        let mut labels = host.split([':', '.']);
        let (name, namespace) = labels.next().zip(labels.next())?;
        runtime.resolver().channel_path(&format!("{name}.{namespace}.svc"))?.parse().ok()
    }
}
