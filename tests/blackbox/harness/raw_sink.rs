use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// A server that reads the head of each connection's first request, and leaves the rest to a
/// script. It can do what no HTTP library would.
pub struct RawSink {
    pub url: String,
    heads: Arc<Mutex<Vec<String>>>,
    _running: JoinSet<()>,
}

impl RawSink {
    pub async fn start<F: Future<Output: Send> + Send + 'static>(
        script: impl Fn(String, TcpStream) -> F + Clone + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (heads, mut running) = (Arc::<Mutex<Vec<String>>>::default(), JoinSet::new());
        let seen = heads.clone();
        running.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut stream, _)) = listener.accept().await {
                let (seen, script) = (seen.clone(), script.clone());
                connections.spawn(async move {
                    let head = read_head(&mut stream).await;
                    // The doctor connects and sends nothing.
                    if !head.is_empty() {
                        seen.lock().push(head.clone());
                        script(head, stream).await;
                    }
                });
            }
        });
        Self { url, heads, _running: running }
    }

    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().clone()
    }
}

/// Reads the head of a request, or as much of it as comes.
async fn read_head(stream: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte.into());
    }
    head
}
