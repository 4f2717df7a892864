//! The main listener: a Service's host leads to the proxy, and any other to ingress.

use std::sync::Arc;

use axum::body::Body;
use axum::http::Request;
use axum::response::Response;
use hyper::body::Incoming;
use leat_broker::ingress::{Ingress, Insider};
use leat_platform::http_server::{Handler, Peer};
use leat_serving::Serving;

#[derive(Clone)]
pub struct Front {
    pub ingress: Arc<Ingress>,
    pub serving: Serving,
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
                self.ingress.handle(request.map(Body::new)).await
            }
        }
    }
}
