//! What a NatsSource reads: a durable consumer on someone else's stream.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, Subject, Subscriber};
use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use leat_event::Event;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::pull::{Place, Puller, WAIT, headers_of};
use super::server::{ApiError, REQUEST_TIMEOUT, Server};
use crate::LogError;
use crate::backends::foreign::{self, Plain};
use crate::backends::nats::FeedSpec;
use crate::backends::{FEED_BATCH, Feed};

const BATCH: usize = FEED_BATCH as usize;
/// After a crash, what was not acknowledged is sent again after this time.
const ACK_WAIT: Duration = Duration::from_secs(10);
const ABANDONED_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// The names of the streams that Leat makes for subjects start with this.
const OWN_STREAM: &str = "SOURCE_LEAT_";

pub(crate) struct NatsFeed {
    server: Arc<Server>,
    spec: FeedSpec,
    stream: String,
    input: Input,
    /// The reply subjects of the messages that were last returned.
    unacknowledged: Vec<Subject>,
}

enum Input {
    Pull(Puller),
    /// Knative's channels have push consumers, which a source can take over.
    Push(Subscriber),
}

impl NatsFeed {
    pub async fn open(server: Arc<Server>, spec: FeedSpec) -> Result<Self, LogError> {
        let stream = match (&spec.stream, &spec.subject) {
            (Some(stream), _) => stream.clone(),
            (None, subject) => stream_with(&server, subject.as_deref().unwrap_or_default()).await?,
        };
        let what = format!("the stream {stream}");
        let info = server.call(&format!("STREAM.INFO.{stream}"), None, &what).await?;
        let info = info.map_err(|error| error.refused(&format!("describe {what}")))?;
        let subjects = Vec::from_iter(
            info["config"]["subjects"].as_array().into_iter().flatten().filter_map(Value::as_str),
        );
        if let (None, Some(wanted)) = (&spec.stream, &spec.subject)
            && !subjects.iter().any(|subject| covers(subject, wanted))
        {
            if !stream.starts_with(OWN_STREAM)
                || !subjects.iter().all(|subject| covers(wanted, subject))
            {
                return Err(LogError::new(format!(
                    "{what} has only a part of {wanted}; widen its subjects, or name it in spec.stream to read that part"
                )));
            }
            let mut config = info["config"].clone();
            config["subjects"] = json!([wanted]);
            let widened =
                server.call(&format!("STREAM.UPDATE.{stream}"), Some(config), &what).await?;
            widened.map_err(|error| error.refused(&format!("widen {what}")))?;
        }
        if subjects.iter().any(|subject| subject.starts_with("_leat.")) {
            return Err(LogError::new(format!(
                "{what} is a channel of Leat's; subscribe to that instead"
            )));
        }
        let config = consumer(&server, &spec, &stream).await?;
        let input = match config["deliver_subject"].as_str() {
            None => Input::Pull(Puller::new(server.clone(), &stream, &spec.consumer).await?),
            Some(subject) => {
                let (client, subject) = (server.client().await?, subject.to_owned());
                let subscribed = match config["deliver_group"].as_str() {
                    Some(group) => client.queue_subscribe(subject, group.to_owned()).await,
                    None => client.subscribe(subject).await,
                };
                Input::Push(subscribed.map_err(|error| LogError::new(error.to_string()))?)
            }
        };
        Ok(Self { server, spec, stream, input, unacknowledged: Vec::new() })
    }

    /// Lets the server delete the source's consumer once nothing has read it for a week, if it is on a
    /// stream that Leat has made. That stream would otherwise keep every later message for it. The
    /// consumer is not deleted now, since another replica may still have the source.
    pub async fn forget(server: &Server, spec: &FeedSpec) -> Result<(), LogError> {
        let (None, Some(subject)) = (&spec.stream, &spec.subject) else { return Ok(()) };
        for stream in
            streams_with(server, subject).await?.iter().filter(|name| name.starts_with(OWN_STREAM))
        {
            let (path, what) =
                (format!("{stream}.{}", spec.consumer), format!("the stream {stream}"));
            if let Ok(mut info) = server.call(&format!("CONSUMER.INFO.{path}"), None, &what).await?
            {
                info["config"]["inactive_threshold"] = json!(ABANDONED_LIFETIME.as_nanos() as u64);
                let body = json!({"stream_name": stream, "config": info["config"]});
                let changed = server
                    .call(&format!("CONSUMER.DURABLE.CREATE.{path}"), Some(body), &what)
                    .await?;
                changed.map_err(|error| error.refused(&format!("change a consumer of {what}")))?;
            }
        }
        Ok(())
    }

    async fn receive(&mut self) -> Result<Vec<Message>, LogError> {
        let mut messages = Vec::new();
        match &mut self.input {
            // No request stays open while the events are stored, since what it brought would time out.
            Input::Pull(puller) => {
                for (count, waits) in [(BATCH, false), (1, true)] {
                    if messages.is_empty() {
                        puller.request(count, waits).await?;
                    }
                    while puller.has_request() {
                        puller.receive(&mut messages).await?;
                    }
                }
            }
            Input::Push(subscriber) => {
                let client = self.server.client().await?;
                let mut next = timeout(WAIT, subscriber.next()).await.ok().flatten();
                while let Some(message) = next {
                    match (message.status, &message.reply) {
                        (None, _) => messages.push(message),
                        // This is flow control, which waits for an empty answer.
                        (Some(_), Some(reply)) => {
                            _ = client.publish(reply.clone(), "".into()).await
                        }
                        (Some(_), None) => {}
                    }
                    next = (messages.len() < BATCH)
                        .then(|| subscriber.next().now_or_never())
                        .flatten()
                        .flatten();
                }
            }
        }
        Ok(messages)
    }

    fn event(&self, message: &Message) -> Result<Event, LogError> {
        let (headers, place) = (headers_of(message), Place::of(message));
        let decoded = foreign::decode(&headers, &message.payload);
        let decoded =
            (decoded.is_ok() || leat_event::http::claims_event(&headers)).then_some(decoded);
        let given = message
            .headers
            .as_ref()
            .and_then(|headers| headers.get(async_nats::header::NATS_MESSAGE_ID));
        let numbered = place
            .as_ref()
            .map(|place| format!("{}:{}", self.stream, place.in_stream))
            .unwrap_or_default();
        let plain = Plain {
            id: given.map_or(&numbered, |id| id.as_str()),
            subject: &message.subject,
            time: place.map(|place| place.time),
            content_type: headers
                .get(http::header::CONTENT_TYPE)
                .and_then(|value| value.to_str().ok()),
            body: &message.payload,
        };
        self.spec.mapping.event(decoded, &plain)
    }

    async fn answer_all(&self, answer: &'static str) -> Result<(), LogError> {
        let client = self.server.client().await?;
        for reply in &self.unacknowledged {
            client
                .publish(reply.clone(), answer.into())
                .await
                .map_err(|error| LogError::new(error.to_string()))?;
        }
        let _ = timeout(REQUEST_TIMEOUT, client.flush()).await;
        Ok(())
    }
}

#[async_trait]
impl Feed for NatsFeed {
    async fn next(&mut self) -> Result<Vec<Event>, LogError> {
        let messages = self.receive().await?;
        self.unacknowledged = messages.iter().filter_map(|message| message.reply.clone()).collect();
        messages.iter().map(|message| self.event(message)).collect()
    }

    fn found_stream(&self) -> Option<&str> {
        Some(self.stream.as_str()).filter(|name| !name.starts_with(OWN_STREAM))
    }

    async fn extend(&mut self) -> Result<(), LogError> {
        self.answer_all("+WPI").await
    }

    async fn acknowledge(&mut self) -> Result<(), LogError> {
        self.answer_all("+ACK").await
    }
}

/// The streams that have some of the subject's messages.
async fn streams_with(server: &Server, subject: &str) -> Result<Vec<String>, LogError> {
    let what = format!("the subject {subject}");
    let found = server.call("STREAM.NAMES", Some(json!({"subject": subject})), &what).await?;
    let found = found.map_err(|error| error.refused(&format!("look for {what}")))?;
    Ok(found["streams"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .map(str::to_owned)
        .collect())
}

/// Finds the stream that has the subject. If there is none it makes one, since a plain subscription
/// would miss whatever is published while Leat is away.
async fn stream_with(server: &Server, subject: &str) -> Result<String, LogError> {
    let what = format!("the subject {subject}");
    let names = streams_with(server, subject).await?;
    match &names[..] {
        [name] => Ok(name.to_owned()),
        [] => {
            let name = own_stream(subject);
            let is_clustered =
                server.client().await?.server_info().cluster.is_some_and(|name| !name.is_empty());
            // The stream must not answer the requests that the subject's own subscribers answer.
            let config = json!({
                "name": name, "subjects": [subject], "retention": "interest", "no_ack": true,
                "num_replicas": if is_clustered { 3 } else { 1 },
            });
            let created =
                server.call(&format!("STREAM.CREATE.{name}"), Some(config), &what).await?;
            created
                .map(|_| name)
                .map_err(|error| error.refused(&format!("create a stream for {what}")))
        }
        _ => Err(LogError::new(format!(
            "{what} is in the streams {}; name one in spec.stream",
            names.join(", ")
        ))),
    }
}

/// Returns the settings of the source's consumer, after creating or updating it where that is needed.
async fn consumer(server: &Server, spec: &FeedSpec, stream: &str) -> Result<Value, LogError> {
    let (name, what) =
        (&spec.consumer, format!("the consumer {} of the stream {stream}", spec.consumer));
    let mut config = match server
        .call(&format!("CONSUMER.INFO.{stream}.{name}"), None, &what)
        .await?
    {
        Ok(info) if info["config"]["ack_policy"] != "explicit" => {
            return Err(LogError::new(format!(
                "{what} could lose messages, since its ack policy is not explicit; name another"
            )));
        }
        Ok(mut info) => info["config"].take(),
        Err(error) if error.err_code == ApiError::NO_CONSUMER && spec.creates_consumer => json!({
            "durable_name": name,
            "deliver_policy": if spec.starts_at_end { "new" } else { "all" },
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT.as_nanos() as u64,

        }),
        Err(error) => return Err(error.refused(&format!("describe {what}"))),
    };
    let found = config.clone();
    // A message must stay for however long Leat cannot store it.
    config["max_deliver"] = json!(-1);
    if spec.creates_consumer
        && let Some(settings) = config.as_object_mut()
    {
        settings.remove("inactive_threshold");
    }
    if spec.creates_consumer && config["filter_subject"].as_str() != spec.subject.as_deref() {
        config["filter_subject"] = spec.subject.clone().unwrap_or_default().into();
    }
    if config == found {
        return Ok(config);
    }
    let body = json!({"stream_name": stream, "config": config});
    let created =
        server.call(&format!("CONSUMER.DURABLE.CREATE.{stream}.{name}"), Some(body), &what).await?;
    created.map(|_| config).map_err(|error| error.refused(&format!("create {what}")))
}

fn own_stream(subject: &str) -> String {
    format!(
        "{OWN_STREAM}{}",
        uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_URL, subject.as_bytes()).simple()
    )
}

/// Whether every subject that matches `narrow` also matches `wide`.
fn covers(wide: &str, narrow: &str) -> bool {
    let (mut wide, mut narrow) = (wide.split('.'), narrow.split('.'));
    loop {
        match (wide.next(), narrow.next()) {
            (Some(">"), Some(_)) | (None, None) => return true,
            (Some(outer), Some(inner)) if outer == inner || (outer == "*" && inner != ">") => {}
            _ => return false,
        }
    }
}
