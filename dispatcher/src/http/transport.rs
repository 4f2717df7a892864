use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;

/// Carries requests to one server.
pub trait Transport: Sync {
    type Connection: Send;

    /// It may make the request more than once.
    fn send(
        &self,
        request: impl Fn() -> Request<Full<Bytes>> + Send,
    ) -> impl Future<Output = Result<(Response<Incoming>, Self::Connection), SendError>> + Send;

    /// Takes back a connection whose response has been read to its end.
    fn keep(&self, connection: Self::Connection);
}

#[derive(Debug)]
pub enum SendError {
    /// A name that only a cluster's DNS knows.
    Unresolved(String),
    Failed(String),
}
