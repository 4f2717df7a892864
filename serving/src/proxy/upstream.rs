//! Connections to one instance.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::HOST;
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri, Version};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use leat_platform::http_server::MAX_HEADERS;
use parking_lot::Mutex;
use tokio::net::TcpStream;

/// Servers close idle connections after as little as two seconds, and a request whose body is being
/// streamed cannot be sent again. A new connection on loopback costs little.
const LONGEST_IDLE: Duration = Duration::from_secs(1);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) type Body = Either<Incoming, Full<Bytes>>;

pub(crate) struct Upstream {
    address: SocketAddr,
    speaks_h2c: bool,
    /// Requests under way. It changes under its pool's lock.
    busy: AtomicUsize,
    /// The last used is last. There are never more than were once busy.
    idle: Mutex<Vec<(Instant, http1::SendRequest<Body>)>>,
    shared: Mutex<Option<http2::SendRequest<Body>>>,
}

pub(crate) enum Connection {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Upstream {
    pub fn new(address: SocketAddr, speaks_h2c: bool) -> Self {
        let (busy, idle, shared) = Default::default();
        Self { address, speaks_h2c, busy, idle, shared }
    }

    pub fn busy(&self) -> usize {
        self.busy.load(Ordering::Relaxed)
    }

    pub fn occupy(&self) {
        self.busy.fetch_add(1, Ordering::Relaxed);
    }

    pub fn vacate(&self) {
        self.busy.fetch_sub(1, Ordering::Relaxed);
    }

    pub async fn drained(&self) {
        while self.busy() > 0 {
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    /// Many servers do not end while a connection is open.
    pub fn hang_up(&self) {
        self.idle.lock().clear();
        *self.shared.lock() = None;
    }

    /// A server with one thread serves no other connection while one is open.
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
                if idle.ready().await.is_ok() {
                    return Ok(Connection::Http1(idle));
                }
            }
        }
        Box::pin(self.connect()).await
    }

    /// For a connection whose response has been read to its end.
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
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(stream);
        if self.speaks_h2c {
            let (sender, driver) =
                http2::handshake(TokioExecutor::new(), stream).await.map_err(io::Error::other)?;
            tokio::spawn(driver);
            return Ok(Connection::Http2(self.shared.lock().insert(sender).clone()));
        }
        let handshake = http1::Builder::new().max_headers(MAX_HEADERS).handshake(stream);
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(driver.with_upgrades());
        Ok(Connection::Http1(sender))
    }
}

impl Connection {
    /// Takes a request in the form of HTTP/1.1: a path, and a `Host`.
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
