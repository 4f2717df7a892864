//! Opens connections to one origin, directly or through a proxy.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt, TryFutureExt};
use http::header::PROXY_AUTHORIZATION;
use http::{Request, Uri};
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use leat_platform::proxy::{self, Intercept, InvalidProxy};
use leat_platform::{http_client, unblock};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OnceCell, oneshot};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tower::{ServiceExt, service_fn};
use url::Url;

use super::dialer::Dialer;

use super::{AddressRule, ConnectOptions, SendError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A sink may answer before it has read the request. The rest of the request is written for this
/// long after the connection is given up.
const WRITE_GRACE: Duration = Duration::from_secs(60);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

#[derive(Debug)]
pub(super) struct Connection {
    pub sender: http1::SendRequest<Full<Bytes>>,
    /// Dropping this starts the grace period of the task that drives the connection.
    _in_use: oneshot::Sender<()>,
}

#[derive(Debug)]
pub(super) struct Connector {
    /// The scheme, the host and the port, which is stated even if it is the usual one.
    origin: Uri,
    is_secure: bool,
    direct: Dialer,
    proxy: Result<Option<(Intercept, Dialer)>, InvalidProxy>,
    options: ConnectOptions,
    tls: OnceCell<Arc<ClientConfig>>,
}

impl Connector {
    pub fn new(url: &Url, options: &ConnectOptions, rule: Option<Arc<AddressRule>>) -> Self {
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(80));
        let with_dialer = |proxy: Intercept| {
            let usual = match proxy.uri().scheme_str() {
                Some("http") => 80,
                Some("https") => 443,
                _ => 1080,
            };
            let (host, port) = (proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16());
            let dialer = Dialer::new(host, port.unwrap_or(usual), None);
            (proxy, dialer)
        };
        Self {
            origin: format!("{}://{host}:{port}", url.scheme()).parse().unwrap_or_default(),
            is_secure: url.scheme() == "https",
            direct: Dialer::new(host, port, rule),
            proxy: proxy::for_url(url).map(|proxy| proxy.map(with_dialer)),
            options: options.clone(),
            tls: OnceCell::new(),
        }
    }

    /// Addresses a request to the proxy, if that is to read it. A tunnel needs no such change.
    pub fn address(&self, mut request: Request<Full<Bytes>>) -> Request<Full<Bytes>> {
        if let Ok(Some((proxy, _))) = &self.proxy
            && !self.needs_tunnel(proxy)
        {
            let origin = self.origin.to_string();
            let origin = origin.trim_end_matches('/').trim_end_matches(":80");
            *request.uri_mut() = format!("{origin}{}", request.uri()).parse().unwrap_or_default();
            let credentials = proxy.basic_auth().map(|value| (PROXY_AUTHORIZATION, value.clone()));
            request.headers_mut().extend(credentials);
        }
        request
    }

    fn needs_tunnel(&self, proxy: &Intercept) -> bool {
        self.is_secure || is_socks(proxy) || self.options.is_external
    }

    pub async fn connect(&self) -> Result<Connection, SendError> {
        let late = |_| Err(SendError::connecting(&io::Error::from(io::ErrorKind::TimedOut)));
        timeout(CONNECT_TIMEOUT, self.open()).await.unwrap_or_else(late)
    }

    async fn open(&self) -> Result<Connection, SendError> {
        let mut stream: Box<dyn Stream> = match &self.proxy {
            Ok(None) => Box::new(self.direct.dial().await?),
            Ok(Some((proxy, dialer))) => {
                self.through(proxy, dialer).await.map_err(|error| match error {
                    SendError::Failed(why) => {
                        SendError::Failed(format!("through the proxy {}: {why}", proxy.uri()))
                    }
                    unavailable => unavailable,
                })?
            }
            Err(invalid) => return Err(SendError::Unavailable(invalid.to_string())),
        };
        if self.is_secure {
            stream = self.secure(&self.direct.host, stream).await?;
        }
        let handshake = http_client::builder().handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(|error| SendError::connecting(&error))?;
        let (_in_use, given_up) = oneshot::channel();
        tokio::spawn(async move {
            tokio::select! {
                _ = driver => {}
                _ = async { (given_up.await, sleep(WRITE_GRACE).await) } => {}
            }
        });
        Ok(Connection { sender, _in_use })
    }

    async fn through(
        &self,
        proxy: &Intercept,
        dialer: &Dialer,
    ) -> Result<Box<dyn Stream>, SendError> {
        // The proxy is given the address that was judged, since it might resolve the name to another.
        let origin = match self.options.is_external {
            true => self
                .direct
                .addresses()
                .await?
                .first()
                .and_then(|address| format!("http://{address}").parse().ok())
                .unwrap_or_default(),
            false => self.origin.clone(),
        };
        let mut stream: Box<dyn Stream> = Box::new(dialer.dial().await?);
        if proxy.uri().scheme_str() == Some("https") {
            stream = self.secure(&dialer.host, stream).await?;
        }
        if !self.needs_tunnel(proxy) {
            return Ok(stream);
        }
        tunnel(stream, proxy, origin).await
    }

    async fn secure(
        &self,
        host: &str,
        stream: Box<dyn Stream>,
    ) -> Result<Box<dyn Stream>, SendError> {
        let handshake = async {
            let config = self.tls.get_or_try_init(|| async {
                let options = self.options.clone();
                let config = move || {
                    let identity = options
                        .identity
                        .as_ref()
                        .map(|identity| (&*identity.chain, &*identity.key));
                    leat_platform::trust::client_config(options.ca_certs.as_deref(), identity)
                };
                unblock(config).await.map_err(io::Error::other)?
            });
            let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
            TlsConnector::from(config.await?.clone()).connect(name, stream).await
        };
        Ok(Box::new(handshake.await.map_err(|error| SendError::connecting(&error))?))
    }
}

/// Asks the proxy at the other end of `stream` to connect it to `origin`. The future is boxed,
/// since the compiler cannot prove inside an async function that hyper-util's is `Send`.
fn tunnel(
    stream: Box<dyn Stream>,
    proxy: &Intercept,
    origin: Uri,
) -> BoxFuture<'static, Result<Box<dyn Stream>, SendError>> {
    let mut stream = Some(TokioIo::new(stream));
    let opened = service_fn(move |_: Uri| {
        std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    });
    if is_socks(proxy) {
        let mut socks = SocksV5::new(proxy.uri().clone(), opened);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        let tunnelled = socks.oneshot(origin).map_ok(TokioIo::into_inner);
        return tunnelled.map_err(|error| SendError::connecting(&error)).boxed();
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), opened);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let tunnelled = tunnel.oneshot(origin).map_ok(TokioIo::into_inner);
    tunnelled.map_err(|error| SendError::connecting(&error)).boxed()
}

fn is_socks(proxy: &Intercept) -> bool {
    proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks"))
}
