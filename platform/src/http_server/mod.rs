//! The accept loop of every listener: HTTP/1.1 and HTTP/2, with or without TLS.

mod closing;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{HeaderValue, Method, Request, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::closing::Hangup;
use self::closing::{OpenRequests, ServerStream};
use crate::{LogThrottle, descriptors};

/// A listener has at most this many connections, and at most half of the process's descriptors.
/// Beyond that, the oldest connection is closed as soon as it is idle, to let a new one in.
const MAX_CONNECTIONS: u64 = 10_000;
/// A connection has this long to send its first request before it may be closed to make room.
const LEAST_AGE: Duration = Duration::from_millis(250);
const EVICTION_INTERVAL: Duration = Duration::from_millis(5);
/// The timeout for a handshake or a request's headers, which also ends idle HTTP/1.1 connections.
/// It is longer than the 90 s for which Go's client keeps them, so that the client closes first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Room for an event with as many attributes as it may have.
pub const MAX_HEADERS: usize = 320;
/// Room for an event's attributes when every byte of them is escaped.
const MAX_HEADER_BYTES: usize = 256 * 1024;

/// Who is at the other end of a connection.
#[derive(Debug)]
pub struct Peer {
    /// The peer's IP address as a header value, ready for forwarding.
    pub ip: HeaderValue,
    pub is_secure: bool,
    pub hangup: Hangup,
}

/// Answers requests. The main listener implements this without a `Router`, since it routes by host
/// and is on the hot path.
pub trait Handler: Send + Sync + 'static {
    fn handle(
        &self,
        request: Request<Incoming>,
        peer: &Peer,
    ) -> impl Future<Output = Response> + Send;
}

impl Handler for Router {
    async fn handle(&self, request: Request<Incoming>, _: &Peer) -> Response {
        let Ok(response) = TowerToHyperService::new(self.clone()).call(request).await;
        response
    }
}

/// Serves until `stop`, then returns once the requests under way are answered.
pub async fn serve(
    listener: TcpListener,
    handler: impl Handler,
    tls: Option<Arc<rustls::ServerConfig>>,
    stop: CancellationToken,
) {
    let most = MAX_CONNECTIONS.min(descriptors::limit() / 2) as u32;
    let (slots, crowded) = (Arc::new(Semaphore::new(most as usize)), Arc::new(Notify::new()));
    let handler = Arc::new(handler);
    let failures = LogThrottle::default();
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let slot = make_room(&slots, &crowded).await;
                    // Each connection gets a child token, so that they do not contend for one lock.
                    let (stop, crowded) = (stop.child_token(), crowded.clone());
                    let requests = Arc::<OpenRequests>::default();
                    let served = connect(
                        stream,
                        handler.clone(),
                        tls.clone(),
                        requests.clone(),
                        stop.clone(),
                    );
                    tokio::spawn(async move {
                        // The eviction is a task of its own, so that requests do not poll it.
                        let _eviction =
                            AbortOnDropHandle::new(tokio::spawn(evict(stop, crowded, requests)));
                        (served.await, slot)
                    });
                }
                Err(error) => {
                    failures.log(move |times| {
                        tracing::warn!(
                            %error,
                            times,
                            "cannot accept a connection; see `ulimit -n`"
                        )
                    });
                    descriptors::are_short();
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
    };
    stop.run_until_cancelled(accept).await;
    drop(listener);
    let _ = slots.acquire_many(most).await;
}

async fn make_room(slots: &Arc<Semaphore>, crowded: &Notify) -> OwnedSemaphorePermit {
    loop {
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            return slot;
        }
        crowded.notify_one();
        if let Ok(Ok(slot)) = timeout(EVICTION_INTERVAL, slots.clone().acquire_owned()).await {
            return slot;
        }
    }
}

/// Has a connection closed after its current request, once its place is needed.
async fn evict(stop: CancellationToken, crowded: Arc<Notify>, requests: Arc<OpenRequests>) {
    sleep(LEAST_AGE).await;
    // A connection that is in use is kept through a shortage, since its client could not open
    // another.
    let idle_in_shortage = async {
        loop {
            descriptors::shortage().await;
            let before = requests.idle_after();
            sleep(LEAST_AGE).await;
            if before.is_some() && requests.idle_after() == before {
                return;
            }
        }
    };
    tokio::select! {
        () = crowded.notified() => {}
        () = idle_in_shortage => {}
    }
    stop.cancel();
}

/// RFC 9112 has a server refuse such a request, since proxies may disagree on where it is going.
fn has_unclear_host(request: &Request<Incoming>) -> bool {
    match request.headers().get_all(HOST).iter().count() {
        0 => request.version() == Version::HTTP_11 && request.method() != Method::CONNECT,
        count => count > 1,
    }
}

fn unclear_host() -> Response {
    let problem = serde_json::json!({
        "title": "Bad Request",
        "status": 400,
        "detail": "send exactly one Host header",
    });
    let content_type = [(CONTENT_TYPE, "application/problem+json")];
    (StatusCode::BAD_REQUEST, content_type, format!("{problem}\n")).into_response()
}

async fn connect(
    stream: TcpStream,
    handler: Arc<impl Handler>,
    tls: Option<Arc<rustls::ServerConfig>>,
    requests: Arc<OpenRequests>,
    stop: CancellationToken,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let ip = stream.peer_addr().ok()?.ip().to_canonical().to_string().parse().ok()?;
    let peer = Peer { ip, is_secure: tls.is_some(), hangup: requests.hangup.clone() };
    let Some(tls) = tls else {
        return serve_connection(stream, handler, peer, requests, stop).await;
    };
    let handshake = timeout(IDLE_TIMEOUT, TlsAcceptor::from(tls).accept(stream));
    let stream = stop.run_until_cancelled(handshake).await?.ok()?.ok()?;
    serve_connection(stream, handler, peer, requests, stop).await
}

/// Serves a connection that a program on this machine has made by other means than a listener.
pub async fn serve_local(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: impl Handler,
) {
    let requests = Arc::<OpenRequests>::default();
    let peer = Peer {
        ip: HeaderValue::from_static("127.0.0.1"),
        is_secure: false,
        hangup: requests.hangup.clone(),
    };
    serve_connection(stream, Arc::new(handler), peer, requests, CancellationToken::new()).await;
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: Arc<impl Handler>,
    peer: Peer,
    requests: Arc<OpenRequests>,
    stop: CancellationToken,
) -> Option<()> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    builder.http1().max_buf_size(MAX_HEADER_BYTES).max_headers(MAX_HEADERS);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT);
    builder.http2().max_header_list_size(MAX_HEADER_BYTES as u32);
    let context = Arc::new((handler, peer));
    let stream = TokioIo::new(ServerStream::new(stream, requests.clone()));
    let service = service_fn(|request| {
        let (context, open) = (context.clone(), requests.open());
        async move {
            let is_tunnel = request.method() == Method::CONNECT;
            let response = match has_unclear_host(&request) {
                true => unclear_host(),
                false => context.0.handle(request, &context.1).await,
            };
            if response.status() == StatusCode::SWITCHING_PROTOCOLS || is_tunnel {
                open.note_upgrade();
            }
            // The closure only keeps the request open for as long as the body lives.
            let keep_open = move |error| (error, &open).0;
            Ok::<_, Infallible>(response.map(|body| body.map_err(keep_open)))
        }
    });
    let mut connection = pin!(builder.serve_connection_with_upgrades(stream, service));
    // hyper's own timer starts only once it has seen which protocol the peer speaks.
    let serving = async {
        match timeout(IDLE_TIMEOUT, connection.as_mut()).await {
            Err(_) if requests.idle_after() != Some(0) => connection.as_mut().await.ok(),
            ended => ended.ok()?.ok(),
        }
    };
    if let Some(ended) = stop.run_until_cancelled(serving).await {
        return ended;
    }
    connection.as_mut().graceful_shutdown();
    connection.await.ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_peer_that_never_asks_is_let_go_in_time_or_at_a_stop() {
        for (said, is_stopping) in [("", false), ("PRI * ", false), ("GET /", false), ("", true)] {
            let ((mut client, stream), stop) = (tokio::io::duplex(64), CancellationToken::new());
            client.write_all(said.as_bytes()).await.unwrap();
            is_stopping.then(|| stop.cancel());
            let (peer, started) = (
                Peer {
                    ip: HeaderValue::from_static("::1"),
                    is_secure: true,
                    hangup: Hangup::default(),
                },
                Instant::now(),
            );
            timeout(
                2 * IDLE_TIMEOUT,
                serve_connection(stream, Arc::new(Router::new()), peer, Arc::default(), stop),
            )
            .await
            .unwrap();
            assert_eq!(started.elapsed(), if is_stopping { Duration::ZERO } else { IDLE_TIMEOUT });
        }
    }
}
