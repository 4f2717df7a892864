use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;

/// Carries requests to one server.
pub trait Transport: Sync {
    type Connection: Send;

    /// Sends a request. It may call `request` and send the result more than once.
    fn send(
        &self,
        request: impl Fn() -> Request<Full<Bytes>> + Send,
    ) -> impl Future<Output = Result<(Response<Incoming>, Self::Connection), SendError>> + Send;

    /// Takes back a connection whose response has been read to its end.
    fn keep(&self, connection: Self::Connection);
}

#[derive(Debug)]
pub enum SendError {
    /// The host has a cluster name, which only a cluster's DNS can resolve.
    Unresolved(String),
    Failed(String),
}
