//! The accept loop of every listener: HTTP/1.1 and HTTP/2, with or without TLS.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::LogThrottle;

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: u32 = 10_000;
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
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let handler = Arc::new(handler);
    let failures = LogThrottle::default();
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    // Each connection gets a child token, so that they do not contend for one lock.
                    let served = connect(stream, handler.clone(), tls.clone(), stop.child_token());
                    tokio::spawn(async move { (served.await, slot) });
                }
                Err(error) => {
                    failures.log(move |times| {
                        tracing::warn!(
                            %error,
                            times,
                            "cannot accept a connection; see `ulimit -n`"
                        )
                    });
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        }
    };
    stop.run_until_cancelled(accept).await;
    drop(listener);
    let _ = slots.acquire_many(MAX_CONNECTIONS).await;
}

async fn connect(
    stream: TcpStream,
    handler: Arc<impl Handler>,
    tls: Option<Arc<rustls::ServerConfig>>,
    stop: CancellationToken,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let ip = stream.peer_addr().ok()?.ip().to_canonical().to_string().parse().ok()?;
    let peer = Peer { ip, is_secure: tls.is_some() };
    let Some(tls) = tls else { return serve_connection(stream, handler, peer, stop).await };
    let handshake = timeout(IDLE_TIMEOUT, TlsAcceptor::from(tls).accept(stream));
    let stream = stop.run_until_cancelled(handshake).await?.ok()?.ok()?;
    serve_connection(stream, handler, peer, stop).await
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: Arc<impl Handler>,
    peer: Peer,
    stop: CancellationToken,
) -> Option<()> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    builder.http1().max_buf_size(MAX_HEADER_BYTES).max_headers(MAX_HEADERS);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT);
    builder.http2().max_header_list_size(MAX_HEADER_BYTES as u32);
    let (context, has_request) = (Arc::new((handler, peer)), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_request.store(true, Ordering::Relaxed);
        let context = context.clone();
        async move { Ok::<_, Infallible>(context.0.handle(request, &context.1).await) }
    });
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    // hyper's own timer starts only once it has seen which protocol the peer speaks.
    let serving = async {
        match timeout(IDLE_TIMEOUT, connection.as_mut()).await {
            Err(_) if has_request.load(Ordering::Relaxed) => connection.as_mut().await.ok(),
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
            let (peer, started) =
                (Peer { ip: HeaderValue::from_static("::1"), is_secure: true }, Instant::now());
            timeout(
                2 * IDLE_TIMEOUT,
                serve_connection(stream, Arc::new(Router::new()), peer, stop),
            )
            .await
            .unwrap();
            assert_eq!(started.elapsed(), if is_stopping { Duration::ZERO } else { IDLE_TIMEOUT });
        }
    }
}
