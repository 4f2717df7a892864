//! Connections to one port of one instance.

use std::io;

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::HOST;
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri, Version};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use leat_platform::http_client::{self, ClientStream};
use parking_lot::Mutex;

use tokio::time::timeout;

use crate::network::Dialer;

/// Servers close idle connections after as little as two seconds, and a request whose body is being
/// streamed cannot be sent again. A new connection on loopback costs little.
const LONGEST_IDLE: Duration = Duration::from_secs(1);
const READY_WITHIN: Duration = Duration::from_millis(100);

pub(crate) type Body = Either<Incoming, Full<Bytes>>;

pub(crate) struct Endpoint {
    pub dialer: Dialer,
    speaks_h2c: bool,
    /// Idle connections, with the most recently used last. There are never more than were once busy
    /// at the same time.
    idle: Mutex<Vec<(Instant, http1::SendRequest<Body>)>>,
    shared: Mutex<Option<http2::SendRequest<Body>>>,
}

pub(crate) enum Connection {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Endpoint {
    pub fn new(dialer: Dialer, speaks_h2c: bool) -> Self {
        let (idle, shared) = Default::default();
        Self { dialer, speaks_h2c, idle, shared }
    }

    /// Closes the pooled connections, since many servers do not exit while a connection is open.
    pub fn hang_up(&self) {
        self.idle.lock().clear();
        *self.shared.lock() = None;
    }

    /// Closes connections that have been idle too long, since a single-threaded server serves no
    /// other connection while one is open.
    pub fn close_idle(&self) {
        self.idle.lock().retain(|(since, _)| since.elapsed() <= LONGEST_IDLE);
    }

    pub async fn connection(&self) -> io::Result<Connection> {
        if self.speaks_h2c {
            if let Some(shared) = self.shared.lock().clone().filter(|shared| !shared.is_closed()) {
                return Ok(Connection::Http2(shared));
            }
        } else {
            while let Some(mut idle) = self.take_idle() {
                // One that is not ready soon is still writing a request that was answered early.
                if idle.is_ready()
                    || matches!(Box::pin(timeout(READY_WITHIN, idle.ready())).await, Ok(Ok(())))
                {
                    return Ok(Connection::Http1(idle));
                }
            }
        }
        Box::pin(self.connect()).await
    }

    /// Returns a connection to the pool. Its response must have been read to the end.
    pub fn keep(&self, connection: Connection) {
        if let Connection::Http1(connection) = connection {
            self.idle.lock().push((Instant::now(), connection));
        }
    }

    fn take_idle(&self) -> Option<http1::SendRequest<Body>> {
        let mut idle = self.idle.lock();
        let (since, connection) = idle.pop()?;
        if since.elapsed() > LONGEST_IDLE {
            idle.clear();
            return None;
        }
        Some(connection)
    }

    async fn connect(&self) -> io::Result<Connection> {
        let stream = TokioIo::new(ClientStream::new(self.dialer.connect().await?)?);
        if self.speaks_h2c {
            let (sender, driver) =
                http2::handshake(TokioExecutor::new(), stream).await.map_err(io::Error::other)?;
            tokio::spawn(driver);
            return Ok(Connection::Http2(self.shared.lock().insert(sender).clone()));
        }
        let handshake = http_client::builder().handshake(stream);
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(driver.with_upgrades());
        Ok(Connection::Http1(sender))
    }
}

impl Connection {
    /// Sends a request, which must be in HTTP/1.1's form, with a path and a `Host` header.
    pub async fn send(&mut self, mut request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1(sender) => sender.send_request(request).await,
            Self::Http2(sender) => {
                let host = request.headers_mut().remove(HOST);
                let mut parts = std::mem::take(request.uri_mut()).into_parts();
                parts.scheme = Some(Scheme::HTTP);
                let authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
                parts.authority = authority.or(Some(Authority::from_static("localhost")));
                *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
                *request.version_mut() = Version::HTTP_2;
                sender.send_request(request).await
            }
        }
    }
}
