//! A server in memory, whose requests and answers are sometimes under way for seconds. Like RabbitMQ,
//! it can only delete a stream whole.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::backends::streams::{
    Cursor, Info, Message, Outgoing, Purpose, Refusal, Stream, Streams,
};
use crate::{LogError, Offset};

type Messages = watch::Sender<Vec<Bytes>>;

#[derive(Debug)]
pub struct SlowServer {
    pub streams: Mutex<HashMap<String, Messages>>,
    /// How many messages the streams of events have taken.
    pub taken: Mutex<usize>,
    random: Mutex<fastrand::Rng>,
}

impl SlowServer {
    pub fn new(seed: u64) -> Arc<Self> {
        let (streams, taken) = Default::default();
        Arc::new(Self { streams, taken, random: fastrand::Rng::with_seed(seed).into() })
    }

    async fn travel(&self) {
        let longest = if self.random.lock().u8(..100) == 0 { 7000 } else { 30 };
        let millis = self.random.lock().u64(1..longest);
        sleep(Duration::from_millis(millis)).await;
    }
}

impl Streams for Arc<SlowServer> {
    fn server(&self) -> &'static str {
        "the slow server"
    }

    fn can_drop(&self) -> bool {
        false
    }

    fn stream(&self, purpose: Purpose) -> Arc<dyn Stream> {
        Arc::new(Handle { server: self.clone(), name: purpose.suffix() })
    }
}

#[derive(Debug)]
struct Handle {
    server: Arc<SlowServer>,
    name: String,
}

impl Handle {
    async fn request<T>(&self, act: impl FnOnce(&mut HashMap<String, Messages>) -> T) -> T {
        self.server.travel().await;
        let answer = act(&mut self.server.streams.lock());
        self.server.travel().await;
        answer
    }

    async fn on_stream<T>(&self, act: impl FnOnce(&Messages) -> T) -> Result<T, LogError> {
        self.request(|all| all.get(&self.name).map(act).ok_or_else(deleted)).await
    }
}

fn deleted() -> LogError {
    LogError::new("the stream was deleted")
}

#[async_trait]
impl Stream for Handle {
    fn name(&self) -> &str {
        &self.name
    }

    async fn inspect(&self) -> Result<Option<Info>, LogError> {
        let end = self.on_stream(|all| Offset::new(all.borrow().len() as u64)).await.ok();
        Ok(end.map(|end| Info { offsets: Offset::ZERO..end, replicas: 3, is_volatile: false }))
    }

    async fn create(&self) -> Result<(), LogError> {
        self.request(|all| _ = all.entry(self.name.clone()).or_default()).await;
        Ok(())
    }

    async fn delete(&self) -> Result<(), LogError> {
        self.request(|all| all.remove(&self.name)).await;
        Ok(())
    }

    async fn append(&self, messages: Vec<Outgoing>) -> Result<usize, Refusal> {
        let append = |all: &Messages| {
            *self.server.taken.lock() += if self.name == "state" { 0 } else { messages.len() };
            all.send_modify(|all| all.extend(messages.into_iter().map(|message| message.payload)));
            0
        };
        Ok(self.on_stream(append).await?)
    }

    async fn open(&self, next: Offset) -> Result<Box<dyn Cursor>, LogError> {
        let messages = self.on_stream(Messages::subscribe).await?;
        Ok(Box::new(SlowCursor { server: self.server.clone(), messages, next }))
    }
}

struct SlowCursor {
    server: Arc<SlowServer>,
    messages: watch::Receiver<Vec<Bytes>>,
    next: Offset,
}

#[async_trait]
impl Cursor for SlowCursor {
    async fn next(&mut self) -> Result<Vec<Message>, LogError> {
        let next = self.next.get() as usize;
        let grown = self.messages.wait_for(|all| all.len() > next);
        let payloads = match timeout(Duration::from_secs(3), grown).await {
            Ok(all) => all.map_err(|_| deleted())?[next..].to_vec(),
            Err(_) => Vec::new(),
        };
        self.server.travel().await;
        let message = |payload| {
            self.next += 1;
            Message { offset: self.next - 1, time: Timestamp::now(), headers: None, payload }
        };
        Ok(payloads.into_iter().map(message).collect())
    }
}
