//! A channel's streams. JetStream numbers messages from one, so an offset is one less.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use async_nats::{HeaderMap, Request, Subject};
use async_trait::async_trait;
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::pull::{Place, Puller, headers_of};
use super::server::{ApiError, Server, not_jetstream};
use crate::backends::nats::{Spec, StreamConfig};
use crate::backends::streams::{
    Cursor, Info, Message, Outgoing, Purpose, Refusal, Stream, Streams, is_own,
};
use crate::{LogError, Offset, Partition};

/// One append has at most this many messages unanswered, since a stream refuses a long queue.
const IN_FLIGHT: usize = 128;
const PULLED_MESSAGES: usize = 512;
/// The server deletes a consumer of Leat's that was not used for this long.
const CONSUMER_LIFETIME: Duration = Duration::from_secs(30);
/// The headers that carry a message's id take less than this.
const ID_HEADER_BYTES: usize = 64;
/// JetStream gives this header to a message that it has copied from another stream.
const SOURCE_HEADER: &str = "Nats-Stream-Source";
const TOO_LARGE: u32 = 10054;
/// The codes for a server, an account or a stream that has no room.
const FULL: [u32; 5] = [10002, 10023, 10028, 10047, 10077];

#[derive(Debug)]
pub(crate) struct NatsStreams {
    pub server: Arc<Server>,
    pub spec: Spec,
}

impl Streams for NatsStreams {
    fn server(&self) -> &'static str {
        "NATS"
    }

    fn can_drop(&self) -> bool {
        true
    }

    fn stream(&self, purpose: Purpose) -> Arc<dyn Stream> {
        let ((name, subject), mut config) = (self.spec.names(purpose), self.spec.config.clone());
        config.retain(|setting, _| match (purpose, setting.as_str()) {
            (_, "num_replicas" | "placement") => true,
            (Purpose::Events(partition, _), "subjects" | "sources") => {
                partition == Partition::FIRST
            }
            (purpose, _) => matches!(purpose, Purpose::Events(..)),
        });
        let others = config.get("subjects").and_then(Value::as_array).cloned().unwrap_or_default();
        config.insert("subjects".into(), [json!(subject)].into_iter().chain(others).collect());
        if let (Purpose::Events(..), Some(window)) = (purpose, self.spec.layout.dedup_window) {
            // JetStream refuses a window that is under 100 ms, or longer than it keeps messages.
            let longest = config
                .get("max_age")
                .and_then(Value::as_u64)
                .filter(|age| *age > 0)
                .unwrap_or(i64::MAX as u64);
            let window =
                window.max(Duration::from_millis(100)).as_nanos().min(longest.into()) as u64;
            config.insert("duplicate_window".into(), window.into());
        }
        let what = format!("the stream {name}");
        Arc::new(NatsStream {
            server: self.server.clone(),
            name,
            what,
            subject: subject.into(),
            config,
            reached: matches!(purpose, Purpose::Events(..)).then(Reached::default),
        })
    }
}

#[derive(Debug)]
struct NatsStream {
    server: Arc<Server>,
    name: String,
    what: String,
    subject: Subject,
    /// The settings that the resource asks for. Any others are left to the server's operator.
    config: StreamConfig,
    /// Only a stream of events has this.
    reached: Option<Reached>,
}

/// Notices a server that has come back without the end of a stream. The client reconnects by itself,
/// so an event could otherwise get 202 for an offset that the subscribers have passed.
#[derive(Debug, Default)]
struct Reached {
    /// The highest sequence number that the stream was known to have.
    sequence: AtomicU64,
    has_gone_back: AtomicBool,
}

#[derive(Deserialize)]
struct Acknowledgement {
    error: Option<ApiError>,
    seq: Option<u64>,
    #[serde(default)]
    duplicate: bool,
}

impl NatsStream {
    async fn call(
        &self,
        method: &str,
        body: Option<Value>,
    ) -> Result<Result<Value, ApiError>, LogError> {
        self.server.call(&format!("{method}.{}", self.name), body, &self.what).await
    }

    /// Like `call`, where any refusal is an error. `action` is a verb for the message.
    async fn require(
        &self,
        method: &str,
        body: Option<Value>,
        action: &str,
    ) -> Result<Value, LogError> {
        self.call(method, body)
            .await?
            .map_err(|error| error.refused(&format!("{action} {}", self.what)))
    }

    async fn publish(&self, message: Outgoing) -> Result<bool, Refusal> {
        let (size, mut request) =
            (message.payload.len() as u64, Request::new().payload(message.payload));
        if let Some(id) = message.id.and_then(|id| id.parse::<async_nats::HeaderValue>().ok()) {
            let mut headers = HeaderMap::new();
            headers.insert(async_nats::header::NATS_MESSAGE_ID, id);
            request = request.headers(headers);
        }
        let known = self
            .reached
            .as_ref()
            .map(|reached| (reached, reached.sequence.load(Ordering::Relaxed)));
        let answer = self.server.request(self.subject.clone(), request, &self.what).await?;
        match serde_json::from_slice(&answer) {
            Ok(Acknowledgement { error: Some(error), .. }) => Err(match error.err_code {
                TOO_LARGE => {
                    let info = self.require("STREAM.INFO", None, "describe").await?;
                    Refusal::TooLarge {
                        size,
                        limit: info["config"]["max_msg_size"].as_u64().unwrap_or(0),
                    }
                }
                code if FULL.contains(&code) => {
                    Refusal::Full(error.refused(&format!("add to {}", self.what)))
                }
                _ => error.refused(&format!("add to {}", self.what)).into(),
            }),
            Ok(Acknowledgement { seq: Some(sequence), duplicate, .. }) => {
                if let Some((reached, known)) = known {
                    reached.sequence.fetch_max(sequence, Ordering::Relaxed);
                    let has_gone_back = !duplicate && sequence <= known;
                    if reached.has_gone_back.fetch_or(has_gone_back, Ordering::Relaxed)
                        || has_gone_back
                    {
                        return Err(LogError::new(format!(
                            "{} was deleted or cut short",
                            self.what
                        ))
                        .into());
                    }
                }
                Ok(duplicate)
            }
            _ => Err(not_jetstream(&self.what).into()),
        }
    }
}

#[async_trait]
impl Stream for NatsStream {
    fn name(&self) -> &str {
        &self.name
    }

    async fn inspect(&self) -> Result<Option<Info>, LogError> {
        let info = match self.call("STREAM.INFO", None).await? {
            Ok(info) => info,
            Err(error) if error.err_code == ApiError::NO_STREAM => return Ok(None),
            Err(error) => return Err(error.refused(&format!("describe {}", self.what))),
        };
        let replicas = info["config"]["num_replicas"].as_u64().unwrap_or(1) as usize;
        // Without a leader a follower may answer, and its copy can be behind.
        if replicas > 1 && info["cluster"]["leader"].as_str().is_none_or(str::is_empty) {
            return Err(LogError::new(format!(
                "{} has no leader; start the NATS servers that are down",
                self.what
            )));
        }
        let number =
            |name: &str| info["state"][name].as_u64().ok_or_else(|| not_jetstream(&self.what));
        let offsets =
            Offset::new(number("first_seq")?.saturating_sub(1))..Offset::new(number("last_seq")?);
        if let Some(reached) = &self.reached {
            reached.sequence.fetch_max(offsets.end.get(), Ordering::Relaxed);
            // The stream that this handle knew is gone, so the log has to be opened anew.
            if reached.has_gone_back.load(Ordering::Relaxed) {
                return Ok(None);
            }
        }
        Ok(Some(Info { offsets, replicas, is_volatile: info["config"]["storage"] == "memory" }))
    }

    async fn create(&self) -> Result<(), LogError> {
        let is_clustered =
            self.server.client().await?.server_info().cluster.is_some_and(|name| !name.is_empty());
        let mut choices = if is_clustered { vec![2, 3] } else { vec![1] };
        loop {
            // A full stream refuses new events, where JetStream would drop the oldest by default.
            let mut config = json!({"name": self.name, "retention": "limits", "storage": "file", "discard": "new", "num_replicas": choices.pop()});
            self.config.iter().for_each(|(setting, value)| config[setting] = value.clone());
            match self.call("STREAM.CREATE", Some(config)).await? {
                Ok(_) => return Ok(()),
                Err(error) if error.err_code == ApiError::NAME_IN_USE => return self.adopt().await,
                Err(error) if error.err_code == ApiError::NO_PEERS && !choices.is_empty() => {}
                Err(error) => return Err(error.refused(&format!("create {}", self.what))),
            }
        }
    }

    async fn adopt(&self) -> Result<(), LogError> {
        let current = self.require("STREAM.INFO", None, "describe").await?["config"].take();
        let subjects = current["subjects"].as_array().cloned().unwrap_or_default();
        if !subjects.contains(&json!(self.subject.as_str()))
            || current["retention"] != "limits"
            || current["no_ack"] == true
        {
            return Err(LogError::new(format!(
                "{} is not this channel's, which needs the subject {}, acknowledgements and the retention Limits; \
                 give the channel another stream, and drain this one with a NatsSource",
                self.what, self.subject
            )));
        }
        let mut wanted = current.clone();
        // JetStream cannot change the storage of a stream.
        let changeable = self.config.iter().filter(|(setting, _)| *setting != "storage");
        changeable.for_each(|(setting, value)| wanted[setting] = value.clone());
        if let Some(age) = wanted["max_age"].as_u64().filter(|age| *age > 0) {
            wanted["duplicate_window"] =
                wanted["duplicate_window"].as_u64().map(|window| window.min(age)).into();
        }
        if wanted != current {
            self.require("STREAM.UPDATE", Some(wanted), "change").await?;
        }
        Ok(())
    }

    async fn delete(&self) -> Result<(), LogError> {
        match self.call("STREAM.DELETE", None).await? {
            Err(error) if error.err_code != ApiError::NO_STREAM => {
                Err(error.refused(&format!("delete {}", self.what)))
            }
            _ => Ok(()),
        }
    }

    async fn append(&self, mut messages: Vec<Outgoing>) -> Result<usize, Refusal> {
        let limit = self.server.client().await?.max_payload();
        let size = |message: &Outgoing| {
            message.payload.len() + message.id.as_ref().map_or(0, |_| ID_HEADER_BYTES)
        };
        if let Some(size) = messages.iter().map(size).find(|size| *size > limit) {
            return Err(Refusal::TooLarge { size: size as u64, limit: limit as u64 });
        }
        if messages.len() == 1 {
            return self.publish(messages.remove(0)).await.map(usize::from);
        }
        let mut duplicates = 0;
        for chunk in messages.chunks(IN_FLIGHT) {
            // The requests go out in the order in which they are first polled.
            let publishes: Vec<_> =
                chunk.iter().map(|message| self.publish(message.clone())).collect();
            for is_duplicate in tokio::task::unconstrained(join_all(publishes)).await {
                duplicates += usize::from(is_duplicate?);
            }
        }
        Ok(duplicates)
    }

    async fn open(&self, from: Offset) -> Result<Box<dyn Cursor>, LogError> {
        let config = json!({
            "description": "Leat reads the stream through this, and keeps its progress elsewhere",
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": from.get().saturating_add(1),
            "ack_policy": "none",
            "inactive_threshold": CONSUMER_LIFETIME.as_nanos() as u64,
            "num_replicas": 1,
            "mem_storage": true,
        });
        let created = self
            .require(
                "CONSUMER.CREATE",
                Some(json!({"stream_name": self.name, "config": config})),
                "read",
            )
            .await?;
        let consumer = created["name"].as_str().ok_or_else(|| not_jetstream(&self.what))?;
        let puller = Puller::new(self.server.clone(), &self.name, consumer).await?;
        Ok(Box::new(NatsCursor {
            puller,
            deletion: format!("CONSUMER.DELETE.{}.{consumer}", self.name),
            from,
            received: 0,
        }))
    }

    async fn drop_below(&self, offset: Offset) -> Result<(), LogError> {
        // A purge up to the sequence 0 or 1 would be taken as one of everything.
        if offset > Offset::ZERO {
            self.require("STREAM.PURGE", Some(json!({"seq": offset.get() + 1})), "trim").await?;
        }
        Ok(())
    }
}

struct NatsCursor {
    puller: Puller,
    /// The method that deletes the consumer.
    deletion: String,
    from: Offset,
    received: u64,
}

#[async_trait]
impl Cursor for NatsCursor {
    async fn next(&mut self) -> Result<Vec<Message>, LogError> {
        let mut pulled = Vec::new();
        // A request from an earlier call may have ended just then, so it does not count as the wait.
        for _ in 0..if self.puller.has_request() { 2 } else { 1 } {
            if !self.puller.has_request() {
                self.puller.request(PULLED_MESSAGES, true).await?;
            }
            self.puller.receive(&mut pulled).await?;
            if !pulled.is_empty() {
                break;
            }
        }
        let mut messages = Vec::with_capacity(pulled.len());
        for message in pulled {
            self.received += 1;
            // Nothing is acknowledged, so only the consumer's own count shows a message that went astray.
            let place = Place::of(&message).filter(|place| place.in_consumer == self.received);
            let place = place.ok_or_else(|| {
                LogError::new(format!("a message of {} went astray", self.puller.what))
            })?;
            let headers =
                Some(headers_of(&message)).filter(|headers| !headers.is_empty()).map(Box::new);
            let offset = Offset::new(place.in_stream.saturating_sub(1));
            // A channel must not get another channel's events by naming its stream as a source.
            let is_copy = message
                .headers
                .as_ref()
                .is_some_and(|headers| headers.get(SOURCE_HEADER).is_some());
            let payload = if is_copy && is_own(&message.payload) {
                Default::default()
            } else {
                message.payload
            };
            if offset >= self.from {
                messages.push(Message { offset, time: place.time, headers, payload });
            }
        }
        Ok(messages)
    }
}

impl Drop for NatsCursor {
    fn drop(&mut self) {
        let (server, method) = (self.puller.server.clone(), std::mem::take(&mut self.deletion));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { server.call(&method, None, "a consumer").await.is_ok() });
        }
    }
}
