//! The HTTP proxy through which local processes reach cluster names. It gets all their plain HTTP, so it
//! passes on what is meant for other hosts.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{PROXY_AUTHENTICATE, PROXY_AUTHORIZATION};
use http::{Method, Request, StatusCode, Uri};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use leat_platform::http_server::{self, Handler, Peer};
use leat_platform::tokens::{Passes, is_same};
use leat_platform::{error_chain, http_client};
use tokio::io::{copy_bidirectional, duplex};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::directory::{DOMAIN, Names, Stream, search_list};

const BUFFER_BYTES: usize = 64 * 1024;

#[derive(Clone)]
pub(crate) struct Proxy {
    address: SocketAddr,
    names: Arc<Names>,
    passes: Passes,
}

impl Proxy {
    pub async fn start(names: Arc<Names>, stop: CancellationToken) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let proxy = Self { address: listener.local_addr()?, names, passes: Passes::default() };
        tokio::spawn(http_server::serve(listener, proxy.clone(), None, stop));
        Ok(proxy)
    }

    /// The user in the URL tells the namespace, and the password keeps other local users out.
    pub fn url(&self, namespace: &str) -> String {
        format!("http://{namespace}:{}@{}", self.passes.to(namespace), self.address)
    }

    fn namespace_of(&self, request: &Request<Incoming>) -> Option<String> {
        let (_, encoded) =
            request.headers().get(PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        let (namespace, pass) = decoded.split_once(':')?;
        is_same(&self.passes.to(namespace), pass).then(|| namespace.to_owned())
    }

    async fn open(&self, namespace: &str, to: &Uri) -> io::Result<Box<dyn Stream>> {
        let (host, port) =
            (to.host().unwrap_or_default().to_ascii_lowercase(), to.port_u16().unwrap_or(80));
        let (directory, whole) = (self.names.directory().await, host.trim_end_matches('.'));
        let mut candidates = search_list(namespace)
            .into_iter()
            .map(|domain| format!("{host}.{domain}"))
            .chain([whole.to_owned()]);
        match candidates.find_map(|name| directory.find(&name, Some(port))) {
            Some(place) => {
                let (names, (near, far)) = (self.names.clone(), duplex(BUFFER_BYTES));
                tokio::spawn(
                    async move { names.directory().await.connect(place, Box::new(far)).await },
                );
                Ok(Box::new(near))
            }
            None if whole.ends_with(DOMAIN) || whole.ends_with(".svc") => {
                Err(io::Error::other("there is no such Service or port"))
            }
            None => Ok(Box::new(TcpStream::connect(format!("{host}:{port}")).await?)),
        }
    }

    async fn pass_on(
        &self,
        namespace: &str,
        mut request: Request<Incoming>,
    ) -> io::Result<Response> {
        let mut far = self.open(namespace, request.uri()).await?;
        if request.method() == Method::CONNECT {
            tokio::spawn(async move {
                let near = hyper::upgrade::on(request).await.ok()?;
                copy_bidirectional(&mut TokioIo::new(near), &mut far).await.ok()
            });
            return Ok(StatusCode::OK.into_response());
        }
        *request.uri_mut() =
            request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        for name in ["proxy-authorization", "proxy-connection"] {
            request.headers_mut().remove(name);
        }
        let (mut sender, driver) =
            http_client::builder().handshake(TokioIo::new(far)).await.map_err(io::Error::other)?;
        tokio::spawn(driver);
        Ok(sender.send_request(request).await.map_err(io::Error::other)?.map(Body::new))
    }
}

impl Handler for Proxy {
    async fn handle(&self, request: Request<Incoming>, _: &Peer) -> Response {
        let Some(namespace) = self.namespace_of(&request) else {
            let challenge = [(PROXY_AUTHENTICATE, "Basic realm=\"leat\"")];
            return (StatusCode::PROXY_AUTHENTICATION_REQUIRED, challenge).into_response();
        };
        let host = request.uri().host().unwrap_or_default().to_owned();
        self.pass_on(&namespace, request).await.unwrap_or_else(|cause| {
            (StatusCode::BAD_GATEWAY, format!("cannot reach {host}: {}\n", error_chain(&cause)))
                .into_response()
        })
    }
}
