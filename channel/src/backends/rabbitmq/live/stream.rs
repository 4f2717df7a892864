//! A channel's streams.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rabbitmq_stream_protocol::commands::create_stream::CreateStreamCommand;
use rabbitmq_stream_protocol::commands::credit::CreditCommand;
use rabbitmq_stream_protocol::commands::declare_publisher::DeclarePublisherCommand;
use rabbitmq_stream_protocol::commands::delete::Delete;
use rabbitmq_stream_protocol::commands::delete_publisher::DeletePublisherCommand;
use rabbitmq_stream_protocol::commands::subscribe::{OffsetSpecification, SubscribeCommand};
use rabbitmq_stream_protocol::commands::unsubscribe::UnSubscribeCommand;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::cluster::{Cluster, Location, Seat};
use super::connection::{Confirms, Connection, REQUEST_TIMEOUT, refusal};
use super::frames::{self, MESSAGE_OVERHEAD, PUBLISH_OVERHEAD, encode};
use crate::backends::rabbitmq::Spec;
use crate::backends::streams::{
    Cursor, Info, Message, Outgoing, Purpose, Refusal, Stream, Streams,
};
use crate::{LogError, Offset};

const MIB: u64 = 1024 * 1024;
/// A state stream must always keep a snapshot, what follows it, and the next one while that is written.
const STATE_BYTES: u64 = 128 * MIB;

/// How many chunks the server may send ahead of their reader.
const CREDIT: u16 = 16;
const IDLE_WAIT: Duration = Duration::from_secs(3);
const UNCONFIRMED: &str =
    "it confirms no message; check for a disk alarm, and that most of the nodes are up";

#[derive(Debug)]
pub(crate) struct RabbitStreams {
    pub cluster: Arc<Cluster>,
    pub spec: Spec,
}

impl Streams for RabbitStreams {
    fn server(&self) -> &'static str {
        "RabbitMQ"
    }

    fn can_drop(&self) -> bool {
        false
    }

    fn stream(&self, purpose: Purpose) -> Arc<dyn Stream> {
        // The server deletes only whole segments, which have 500 MB by default.
        let (segment, limit) = match purpose {
            Purpose::Events(..) => {
                let age =
                    self.spec.max_age.map(|age| ("max-age", format!("{}s", age.as_secs().max(1))));
                (32 * MIB, age)
            }
            Purpose::State => (4 * MIB, Some(("max-length-bytes", STATE_BYTES.to_string()))),
            Purpose::DeadLetters(_) => (32 * MIB, None),
        };
        let size = self.spec.max_bytes.filter(|_| matches!(purpose, Purpose::Events(..)));
        let size = size.map(|bytes| ("max-length-bytes", bytes.to_string()));
        let replicas = self.spec.replicas.map(|count| ("initial-cluster-size", count.to_string()));
        let usual = [
            ("stream-max-segment-size-bytes", segment.to_string()),
            ("queue-leader-locator", "balanced".into()),
        ];
        let arguments = usual
            .into_iter()
            .chain(limit)
            .chain(size)
            .chain(replicas)
            .map(|(name, value)| (name.to_owned(), value));
        Arc::new(RabbitStream {
            cluster: self.cluster.clone(),
            name: self.spec.stream_name(purpose),
            arguments: arguments.collect(),
            seat: Mutex::default(),
            publisher: Mutex::default(),
            declaring: tokio::sync::Mutex::default(),
            last_chunk: Mutex::default(),
        })
    }
}

#[derive(Debug)]
struct RabbitStream {
    cluster: Arc<Cluster>,
    name: String,
    arguments: HashMap<String, String>,
    seat: Mutex<Option<Arc<Seat>>>,
    publisher: Mutex<Option<Arc<Publisher>>>,
    declaring: tokio::sync::Mutex<()>,
    /// The first offset of a chunk that was once the last, and its end. The server's statistics give
    /// only the former.
    last_chunk: Mutex<Option<(Offset, Offset)>>,
}

#[derive(Debug)]
struct Publisher {
    connection: Arc<Connection>,
    id: u8,
    next_message: AtomicU64,
}

impl RabbitStream {
    /// Connects to the stream's present leader. Returns `None` if the stream does not exist.
    async fn leader(&self) -> Result<Option<(Arc<Connection>, Location)>, LogError> {
        let Some(location) = self.cluster.locate(&self.name).await? else {
            self.last_chunk.lock().take();
            return Ok(None);
        };
        let is_right = |seat: &Arc<Seat>| {
            seat.connection.is_open() && seat.connection.advertised == location.leader
        };
        let known = self.seat.lock().clone().filter(is_right);
        let seat = match known {
            Some(seat) => seat,
            None => self.cluster.seat(&location.leader).await?,
        };
        Ok(Some((self.seat.lock().insert(seat).connection.clone(), location)))
    }

    async fn connection(&self) -> Result<Arc<Connection>, LogError> {
        let missing = || LogError::new(format!("the stream {} has been deleted", self.name));
        Ok(self.leader().await?.ok_or_else(missing)?.0)
    }

    fn live_publisher(&self) -> Option<Arc<Publisher>> {
        let publisher = self.publisher.lock().clone()?;
        let is_live = publisher.connection.routes.publishers.lock().live(publisher.id).is_some();
        is_live.then_some(publisher)
    }

    async fn declare_publisher(&self) -> Result<Arc<Publisher>, LogError> {
        let _one_at_a_time = timeout(REQUEST_TIMEOUT, self.declaring.lock())
            .await
            .map_err(|_| LogError::new("RabbitMQ does not answer"))?;
        if let Some(publisher) = self.live_publisher() {
            return Ok(publisher);
        }
        let connection = self.connection().await?;
        let id = connection.routes.publishers.lock().add(&self.name, Confirms::new())?;
        let publisher = Arc::new(Publisher { connection, id, next_message: 1.into() });
        // The publisher has no name, since the server would drop what it takes for a named one's repeats.
        let declare = |correlation| {
            encode(DeclarePublisherCommand::new(correlation, id, None, self.name.clone()))
        };
        publisher.connection.require(&format!("add to the stream {}", self.name), declare).await?;
        Ok(self.publisher.lock().insert(publisher).clone())
    }

    async fn subscribe(
        &self,
        connection: Arc<Connection>,
        from: Offset,
        credit: u16,
    ) -> Result<Subscription, LogError> {
        let (sender, chunks) = mpsc::unbounded_channel();
        let id = connection.routes.subscriptions.lock().add(&self.name, sender)?;
        let subscription = Subscription { connection, id, chunks, from, taken: 0 };
        let start = OffsetSpecification::Offset(from.get());
        let subscribe = |correlation| {
            encode(SubscribeCommand::new(
                correlation,
                id,
                self.name.clone(),
                start,
                credit,
                HashMap::new(),
            ))
        };
        subscription
            .connection
            .require(&format!("read the stream {}", self.name), subscribe)
            .await?;
        Ok(subscription)
    }

    /// Reads the chunk that starts at `first`, to see where it ends.
    async fn end_of_chunk(
        &self,
        connection: Arc<Connection>,
        first: Offset,
    ) -> Result<Offset, LogError> {
        if let Some((_, end)) = self.last_chunk.lock().filter(|(known, _)| *known == first) {
            return Ok(end);
        }
        let last = self.subscribe(connection, first, 1).await?.next().await?.pop();
        let uncommitted = || {
            LogError::new(format!(
                "the stream {} commits nothing; check that most of its nodes are up",
                self.name
            ))
        };
        Ok(self.last_chunk.lock().insert((first, last.ok_or_else(uncommitted)?.offset + 1)).1)
    }
}

#[async_trait]
impl Stream for RabbitStream {
    fn name(&self) -> &str {
        &self.name
    }

    async fn inspect(&self) -> Result<Option<Info>, LogError> {
        let Some((connection, location)) = self.leader().await? else { return Ok(None) };
        let asked = connection.request(REQUEST_TIMEOUT, |id| frames::stats_request(id, &self.name));
        let stats = match asked.await? {
            (frames::OK, body) => frames::stats(body).unwrap_or_default(),
            (frames::NO_STREAM, _) => return Ok(None),
            (code, _) => return Err(refusal(&format!("describe the stream {}", self.name), code)),
        };
        // A new leader has no committed chunk for a moment, so the last one that it has written counts.
        let (Some(first), Some(last)) = (stats.get("first_chunk_id"), stats.get("last_chunk_id"))
        else {
            return Err(LogError::new(
                "this RabbitMQ gives no statistics of a stream; Leat needs 3.13 or later",
            ));
        };
        let offsets = match [*first, *last].map(|id| u64::try_from(id).ok().map(Offset::new)) {
            [first, Some(last)] => {
                first.unwrap_or_default()..self.end_of_chunk(connection, last).await?
            }
            [_, None] => Offset::ZERO..Offset::ZERO,
        };
        Ok(Some(Info { offsets, replicas: 1 + location.replicas.len(), is_volatile: false }))
    }

    async fn create(&self) -> Result<(), LogError> {
        let create =
            |id| encode(CreateStreamCommand::new(id, self.name.clone(), self.arguments.clone()));
        match self.cluster.administer(create).await? {
            frames::OK | frames::STREAM_EXISTS => Ok(()),
            code => Err(refusal(&format!("create the stream {}", self.name), code)),
        }
    }

    async fn delete(&self) -> Result<(), LogError> {
        match self.cluster.administer(|id| encode(Delete::new(id, self.name.clone()))).await? {
            frames::OK | frames::NO_STREAM => Ok(()),
            code => Err(refusal(&format!("delete the stream {}", self.name), code)),
        }
    }

    async fn append(&self, messages: Vec<Outgoing>) -> Result<usize, Refusal> {
        let publisher = match self.live_publisher() {
            Some(publisher) => publisher,
            None => Box::pin(self.declare_publisher()).await?,
        };
        let (connection, size) =
            (&publisher.connection, |message: &Outgoing| message.payload.len() + MESSAGE_OVERHEAD);
        let room = connection.frame_max.saturating_sub(PUBLISH_OVERHEAD);
        if let Some(size) = messages.iter().map(size).find(|size| *size > room) {
            return Err(Refusal::TooLarge { size: size as u64, limit: room as u64 });
        }
        if messages.is_empty() {
            return Ok(0);
        }
        // The server stores a publisher's messages in order, so the last one's confirmation is enough.
        let (reply, confirmed) = oneshot::channel();
        if let Some(waiting) = connection.routes.publishers.lock().live(publisher.id) {
            let mut id = publisher.next_message.fetch_add(messages.len() as u64, Ordering::Relaxed);
            let mut rest = &messages[..];
            while !rest.is_empty() {
                let mut bytes = 0;
                let fits = |message: &&Outgoing| {
                    bytes += size(message);
                    bytes <= room
                };
                let (frame, later) = rest.split_at(rest.iter().take_while(fits).count());
                connection.send(frames::publish(publisher.id, id, frame));
                (id, rest) = (id + frame.len() as u64, later);
            }
            waiting.insert(id - 1, reply);
        } else {
            drop(reply);
        }
        Ok(connection.wait(REQUEST_TIMEOUT, confirmed, UNCONFIRMED).await.map(|()| 0)?)
    }

    async fn open(&self, from: Offset) -> Result<Box<dyn Cursor>, LogError> {
        Ok(Box::new(self.subscribe(self.connection().await?, from, CREDIT).await?))
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        let id = self.id;
        let_go(
            &self.connection,
            move |correlation| encode(DeletePublisherCommand::new(correlation, id)),
            move |connection| {
                connection.routes.publishers.lock().all.remove(&id);
            },
        );
    }
}

struct Subscription {
    connection: Arc<Connection>,
    id: u8,
    chunks: mpsc::UnboundedReceiver<Bytes>,
    /// The first chunk may start before this offset.
    from: Offset,
    /// How many chunks were taken since the server was last given credit.
    taken: u16,
}

#[async_trait]
impl Cursor for Subscription {
    async fn next(&mut self) -> Result<Vec<Message>, LogError> {
        let mut messages = Vec::new();
        while messages.is_empty() {
            if self.taken >= CREDIT / 2 {
                self.connection
                    .send(encode(CreditCommand::new(self.id, std::mem::take(&mut self.taken))));
            }
            let mut chunks = Vec::new();
            match timeout(IDLE_WAIT, self.chunks.recv_many(&mut chunks, CREDIT.into())).await {
                Ok(0) => return Err(self.connection.failure()),
                Ok(count) => self.taken += count as u16,
                Err(_) => break,
            }
            for chunk in chunks {
                let all = frames::chunk(chunk).ok_or_else(|| {
                    LogError::new("RabbitMQ has sent a damaged chunk; check its disk")
                })?;
                messages.extend(all.into_iter().filter(|message| message.offset >= self.from));
            }
        }
        Ok(messages)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let id = self.id;
        let_go(
            &self.connection,
            move |correlation| encode(UnSubscribeCommand::new(correlation, id)),
            move |connection| {
                connection.routes.subscriptions.lock().all.remove(&id);
            },
        );
    }
}

/// Ends a publisher or a subscription on the server, and then frees its id.
fn let_go(
    connection: &Arc<Connection>,
    request: impl FnOnce(u32) -> Vec<u8> + Send + 'static,
    free: impl FnOnce(&Connection) + Send + 'static,
) {
    let connection = connection.clone();
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(async move {
            let _ = connection.exchange(REQUEST_TIMEOUT, request).await;
            free(&connection);
        });
    }
}
