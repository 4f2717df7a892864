use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use parking_lot::Mutex;
use tokio::net::TcpSocket;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::until;

#[derive(Debug, Clone)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at: Instant,
    /// How many requests came before it.
    pub index: usize,
}

impl Received {
    /// Returns a header's value, or an empty string if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn number(&self) -> u32 {
        self.header("ce-id").parse().unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

/// An HTTP server that records its requests.
pub struct Sink {
    pub url: String,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// The socket is bound but not listening, so that the port is held and refuses connections.
    socket: Option<TcpSocket>,
    received: Arc<Mutex<Vec<Received>>>,
    running: Option<DropGuard>,
}

impl Sink {
    pub fn down() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap());
        Self { url, tls: None, socket: Some(socket), received: Arc::default(), running: None }
    }

    pub fn accepting() -> Self {
        let mut sink = Self::down();
        sink.accept();
        sink
    }

    pub fn answering<F: Future<Output: IntoResponse> + Send + 'static>(
        script: impl Fn(Received) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let mut sink = Self::down();
        sink.answer(script);
        sink
    }

    pub fn accept(&mut self) {
        self.answer(|_| async { StatusCode::ACCEPTED });
    }

    pub fn answer<F: Future<Output: IntoResponse> + Send + 'static>(
        &mut self,
        script: impl Fn(Received) -> F + Clone + Send + Sync + 'static,
    ) {
        let all = self.received.clone();
        let record = move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let mut all = all.lock();
            let received = Received {
                path: uri.to_string(),
                headers,
                body,
                at: Instant::now(),
                index: all.len(),
            };
            all.push(received.clone());
            let answer = script(received);
            async move { answer.await.into_response() }
        };
        let router =
            Router::new().fallback(record).layer(axum::extract::DefaultBodyLimit::disable());
        let (listener, stop) =
            (self.socket.take().unwrap().listen(1024).unwrap(), CancellationToken::new());
        tokio::spawn(leat_platform::http_server::serve(
            listener,
            router,
            self.tls.clone(),
            stop.clone(),
        ));
        self.running = Some(stop.drop_guard());
    }

    pub fn at(&self, path: &str) -> String {
        format!("{}{path}", self.url)
    }

    pub fn received(&self, path: &str) -> Vec<Received> {
        self.received.lock().iter().filter(|received| received.path == path).cloned().collect()
    }

    pub fn numbers(&self, path: &str) -> BTreeSet<u32> {
        self.received(path).iter().map(Received::number).collect()
    }

    pub async fn requests(&self, path: &str, count: usize) -> Vec<Received> {
        let what = format!("{count} request(s) at {path}");
        until(&what, async || Some(self.received(path)).filter(|all| all.len() >= count)).await
    }

    pub async fn first(&self, path: &str) -> Received {
        self.requests(path, 1).await.remove(0)
    }

    /// Waits until each of these events has come.
    pub async fn gets(&self, path: &str, numbers: impl IntoIterator<Item = u32>) {
        let wanted: BTreeSet<_> = numbers.into_iter().collect();
        let missing = || &wanted - &self.numbers(path);
        let what = std::fmt::from_fn(|f| {
            let (count, first) = (missing().len(), Vec::from_iter(missing().into_iter().take(20)));
            write!(f, "{count} event(s) at {path}, of which the first are {first:?}")
        });
        until(&what, async || missing().is_empty().then_some(())).await;
    }
}
