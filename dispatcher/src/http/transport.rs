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
    /// The cause lies with Leat or its settings and not with the sink, so no attempt is spent.
    Unavailable(String),
    Failed(String),
}

impl SendError {
    pub(super) fn into_cause(self) -> String {
        let (Self::Failed(why) | Self::Unavailable(why)) = self;
        why
    }

    pub(super) fn connecting(cause: &dyn std::error::Error) -> Self {
        Self::Failed(format!("cannot connect: {cause}"))
    }
}
