//! Opens connections to one origin.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use leat_platform::http_server::MAX_HEADERS;
use leat_platform::unblock;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tower::{ServiceExt, service_fn};
use url::Url;

use super::SendError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A burst of new connections shares one look-up, which occupies a blocking thread.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

pub(super) type Connection = http1::SendRequest<Full<Bytes>>;

type Lookup = Result<Vec<SocketAddr>, String>;

#[derive(Debug)]
pub(super) struct Connector {
    host: String,
    port: u16,
    secure: bool,
    ca_certs: Option<String>,
    tls: OnceCell<Arc<ClientConfig>>,
    last_lookup: Mutex<Option<(Instant, Lookup)>>,
}

impl Connector {
    pub fn new(url: &Url, ca_certs: Option<&str>) -> Self {
        Self {
            host: url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned(),
            port: url.port_or_known_default().unwrap_or(80),
            secure: url.scheme() == "https",
            ca_certs: ca_certs.map(str::to_owned),
            tls: OnceCell::new(),
            last_lookup: Mutex::default(),
        }
    }

    pub async fn connect(&self) -> Result<Connection, SendError> {
        let addresses = self.look_up().await.map_err(|cause| self.unknown_host(&cause))?;
        let opened = timeout(CONNECT_TIMEOUT, self.open(addresses)).await;
        opened
            .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
            .map_err(|cause| SendError::Failed(format!("cannot connect: {cause}")))
    }

    async fn look_up(&self) -> Lookup {
        let mut last = self.last_lookup.lock().await;
        if let Some((_, lookup)) = last.as_ref().filter(|(at, _)| at.elapsed() < LOOKUP_LIFETIME) {
            return lookup.clone();
        }
        let found = lookup_host((self.host.as_str(), self.port)).await;
        let lookup = found.map(Iterator::collect).map_err(|error| error.to_string());
        last.insert((Instant::now(), lookup)).1.clone()
    }

    fn unknown_host(&self, cause: &str) -> SendError {
        let host = &self.host;
        match host.trim_end_matches('.').trim_end_matches(".cluster.local").strip_suffix(".svc") {
            Some(service) => SendError::Unresolved(format!(
                "DNS does not know the cluster name {host}; give it an address with \
                 --resolve {service}=http://HOST:PORT"
            )),
            None => SendError::Failed(format!("cannot resolve {host}: {cause}")),
        }
    }

    /// Tries IPv6 and IPv4 side by side, and shares the time limit among the addresses of each, so
    /// that one which does not answer leaves time for the others.
    async fn dial(&self, addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
        let found = addresses.into_iter();
        let resolver = service_fn(move |_| std::future::ready(Ok::<_, Infallible>(found.clone())));
        let mut connector = HttpConnector::new_with_resolver(resolver);
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        // The host is a stand-in, since the resolver already has the addresses.
        let uri = Uri::try_from(format!("http://host:{}", self.port)).map_err(io::Error::other)?;
        let stream = connector.oneshot(uri).await.map_err(|error| {
            io::Error::other(error.source().map_or(error.to_string(), ToString::to_string))
        })?;
        Ok(stream.into_inner())
    }

    async fn open(&self, addresses: Vec<SocketAddr>) -> io::Result<Connection> {
        let stream = self.dial(addresses).await?;
        if !self.secure {
            return handshake(stream).await;
        }
        let config = self.tls.get_or_try_init(|| async {
            let ca_certs = self.ca_certs.clone();
            unblock(move || tls_config(ca_certs.as_deref())).await.map_err(io::Error::other)?
        });
        let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
        handshake(TlsConnector::from(config.await?.clone()).connect(name, stream).await?).await
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<Connection> {
    let (connection, driver) = http1::Builder::new()
        .max_headers(MAX_HEADERS)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    tokio::spawn(driver);
    Ok(connection)
}

fn tls_config(ca_certs: Option<&str>) -> io::Result<Arc<ClientConfig>> {
    let mut roots = SYSTEM_ROOTS.clone();
    if let Some(pem) = ca_certs {
        roots.roots.extend(parse_certificates(pem).map_err(io::Error::other)?.roots);
    }
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()))
}

/// Reads one or more certificates in PEM.
fn parse_certificates(pem: &str) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        let certificate = certificate.map_err(|error| format!("CACerts is not PEM: {error}"))?;
        roots
            .add(certificate)
            .map_err(|error| format!("CACerts holds a bad certificate: {error}"))?;
    }
    if roots.is_empty() { Err("CACerts holds no certificate".into()) } else { Ok(roots) }
}
