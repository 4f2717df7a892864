//! What a RabbitmqSource reads: a queue, over AMQP 0-9-1.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::{AMQPAuthority, AMQPScheme, AMQPUri, AMQPUserInfo};
use lapin::{Channel, ConnectionProperties, Consumer, ExchangeKind};
use leat_event::{Event, InvalidEvent, check_extension_name};
use leat_platform::vital;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::LogError;
use crate::backends::foreign::Plain;
use crate::backends::rabbitmq::{Connection, FeedSpec, Node};
use crate::backends::{FEED_BATCH, Feed};

const WAIT: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The prefixes that attributes have in the headers: those of the AMQP binding, and those that
/// Knative and Spring write.
const PREFIXES: [&str; 4] = ["cloudevents:", "cloudevents_", "ce-", "ce_"];
const ATTRIBUTES: [&str; 8] =
    ["specversion", "id", "source", "type", "time", "subject", "dataschema", "datacontenttype"];
/// Knative writes this for an event that has no time.
const NO_TIME: &[u8] = b"0001-01-01T00:00:00Z";

pub(crate) struct QueueFeed {
    spec: FeedSpec,
    channel: Channel,
    consumer: Consumer,
    /// The tag of the last message that was returned.
    last: Option<u64>,
    _closing: DropGuard,
}

impl QueueFeed {
    pub async fn open(spec: FeedSpec) -> Result<Self, LogError> {
        let consume = async |channel: Channel| {
            channel.basic_qos(FEED_BATCH, Default::default()).await?;
            let (queue, none) = (spec.queue.as_str().into(), FieldTable::default());
            let consumer =
                channel.basic_consume(queue, "".into(), Default::default(), none).await?;
            Ok((channel, consumer))
        };
        let ((channel, consumer), _closing) = with_queue(&spec, consume).await?;
        Ok(Self { spec, channel, consumer, last: None, _closing })
    }

    /// Makes sure that the queue exists, and takes no message from it.
    pub async fn prepare(spec: &FeedSpec) -> Result<(), LogError> {
        let look = async |channel: Channel| {
            let options = QueueDeclareOptions { passive: true, ..Default::default() };
            channel.queue_declare(spec.queue.as_str().into(), options, FieldTable::default()).await
        };
        with_queue(spec, look).await.map(drop)
    }

    fn event(&self, delivery: &Delivery) -> Result<Event, LogError> {
        let properties = &delivery.properties;
        let given = properties
            .message_id()
            .as_ref()
            .map(ShortString::to_string)
            .filter(|id| !id.is_empty());
        let id = given.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let plain = Plain {
            id: &id,
            subject: &id,
            time: properties
                .timestamp()
                .and_then(|seconds| Timestamp::from_second(seconds.try_into().ok()?).ok()),
            content_type: properties.content_type().as_ref().map(ShortString::as_str),
            body: &delivery.data,
        };
        self.spec
            .mapping
            .event(decode(properties.headers().as_ref(), &plain, &self.spec.mapping.source), &plain)
    }

    fn ended(&self, why: impl std::fmt::Display) -> LogError {
        LogError::new(format!("RabbitMQ has stopped sending the queue {}: {why}", self.spec.queue))
    }
}

#[async_trait]
impl Feed for QueueFeed {
    async fn next(&mut self) -> Result<Vec<Event>, LogError> {
        let (mut events, mut next) = (Vec::new(), timeout(WAIT, self.consumer.next()).await.ok());
        while let Some(item) = next {
            let delivery = item
                .ok_or_else(|| self.ended("the queue or its node has gone"))?
                .map_err(|error| self.ended(error))?;
            events.push(self.event(&delivery)?);
            self.last = Some(delivery.delivery_tag);
            next = self.consumer.next().now_or_never();
        }
        Ok(events)
    }

    async fn acknowledge(&mut self) -> Result<(), LogError> {
        let Some(last) = self.last.take() else { return Ok(()) };
        self.channel
            .basic_ack(last, BasicAckOptions { multiple: true })
            .await
            .map_err(|error| self.ended(error))
    }

    async fn give_back(&mut self) {
        let _ = timeout(WAIT, self.channel.close(REPLY_SUCCESS, "OK".into())).await;
    }
}

/// Connects, declares what the spec asks for, and calls `begin`. The connection lasts as long as the guard.
async fn with_queue<T, F: Future<Output = lapin::Result<T>>>(
    spec: &FeedSpec,
    begin: impl FnOnce(Channel) -> F,
) -> Result<(T, DropGuard), LogError> {
    let connection = Arc::new(connect_to_any(&spec.connection).await?);
    let closing = close_on_drop(connection.clone());
    let begun = async {
        declare(&connection, spec).await?;
        begin(connection.create_channel().await?).await
    };
    let refused =
        |why: String| LogError::new(format!("cannot read the queue {}: {why}", spec.queue));
    let begun = timeout(CONNECT_TIMEOUT, begun)
        .await
        .map_err(|_| refused("RabbitMQ does not answer".into()))?
        .map_err(|error| refused(error.to_string()))?;
    Ok((begun, closing))
}

/// Dropping lapin's handles is not enough. A `basic_consume` that is cancelled leaves a consumer which
/// has no handle and keeps the connection open, so the messages that it is sent would never come back.
fn close_on_drop(connection: Arc<lapin::Connection>) -> DropGuard {
    let dropped = CancellationToken::new();
    let guard = dropped.clone().drop_guard();
    vital::spawn(async move {
        dropped.cancelled().await;
        let _ = timeout(CONNECT_TIMEOUT, connection.close(REPLY_SUCCESS, "OK".into())).await;
    });
    guard
}

async fn connect_to_any(settings: &Connection) -> Result<lapin::Connection, LogError> {
    let mut error = LogError::new("no RabbitMQ node is named");
    for node in &settings.nodes {
        let why = match timeout(CONNECT_TIMEOUT, connect(node, settings)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it does not answer".to_owned(),
        };
        error = LogError::new(format!(
            "cannot reach RabbitMQ at {}:{}: {why}",
            node.host, node.amqp_port
        ));
    }
    Err(error)
}

async fn connect(node: &Node, settings: &Connection) -> lapin::Result<lapin::Connection> {
    let (username, password) =
        settings.login.clone().map(|(user, password)| (user, password.0)).unwrap_or_default();
    let mut uri = AMQPUri {
        scheme: if settings.tls.is_some() { AMQPScheme::AMQPS } else { AMQPScheme::AMQP },
        authority: AMQPAuthority {
            userinfo: AMQPUserInfo { username, password },
            host: node.host.clone(),
            port: node.amqp_port,
        },
        vhost: settings.virtual_host.clone(),
        ..AMQPUri::default()
    };
    uri.query.heartbeat = Some(10);
    uri.query.connection_timeout = Some(3000);
    uri.query.auth_mechanism =
        settings.login.is_none().then_some(lapin::uri::SASLMechanism::External);
    let tls = settings.tls.clone().unwrap_or_default();
    let identity = tls
        .identity
        .map(|(chain, key)| OwnedIdentity::PKCS8 { pem: chain.into(), key: key.0.into() });
    let properties = ConnectionProperties::default().with_connection_name("leat".into());
    let tls = OwnedTLSConfig { identity, cert_chain: tls.authority };
    lapin::Connection::connect_uri_with_config(
        uri,
        properties,
        tls,
        lapin::runtime::default_runtime()?,
    )
    .await
}

async fn declare(connection: &lapin::Connection, spec: &FeedSpec) -> lapin::Result<()> {
    let (queue, none) = (|| ShortString::from(spec.queue.as_str()), FieldTable::default);
    if let Some(name) = &spec.exchange {
        // A passive declaration of what is missing closes its channel. What exists is left as it is.
        let exchange = || ShortString::from(name.as_str());
        let declare_exchange = async |passive| {
            let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
            connection
                .create_channel()
                .await?
                .exchange_declare(exchange(), ExchangeKind::Headers, options, none())
                .await
        };
        if declare_exchange(true).await.is_err() {
            declare_exchange(false).await?;
        }
        let declare_queue = async |passive| {
            let (options, mut arguments) =
                (QueueDeclareOptions { passive, durable: true, ..Default::default() }, none());
            arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
            connection.create_channel().await?.queue_declare(queue(), options, arguments).await
        };
        if declare_queue(true).await.is_err() {
            declare_queue(false).await?;
        }
        connection
            .create_channel()
            .await?
            .queue_bind(queue(), exchange(), "".into(), Default::default(), none())
            .await?;
    }
    Ok(())
}

/// Reads a message that claims to be a CloudEvent. Knative writes attributes without a prefix, and
/// gives the source's own `source` to an event that has none.
fn decode(
    headers: Option<&FieldTable>,
    plain: &Plain<'_>,
    source: &str,
) -> Option<Result<Event, InvalidEvent>> {
    let all = headers.into_iter().flat_map(|headers| headers.inner());
    let all: Vec<_> = all
        .filter_map(|(name, value)| Some((name.as_str().to_ascii_lowercase(), text_of(value)?)))
        .collect();
    let unprefixed = |name: &str| {
        PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).map(str::to_owned)
    };
    let has_no_prefix = all.iter().any(|(name, _)| name == "specversion");
    let mut normal = Vec::from_iter(
        plain
            .content_type
            .filter(|text| !text.is_empty())
            .map(|text| ("content-type".to_owned(), text.as_bytes().to_vec())),
    );
    for (name, value) in all {
        let is_attribute = |name: &String| {
            ATTRIBUTES.contains(&name.as_str()) || check_extension_name(name).is_ok()
        };
        if value.is_empty() || value == NO_TIME {
            continue;
        }
        if matches!(&*name, "traceparent" | "tracestate")
            || (name == "content-type" && normal.iter().all(|(other, _)| *other != name))
        {
            normal.push((name, value));
        } else if let Some(name) =
            unprefixed(&name).or(has_no_prefix.then_some(name).filter(is_attribute))
        {
            normal.push((format!("ce_{name}"), value));
        }
    }
    let mut headers: Vec<_> =
        normal.iter().map(|(name, value)| (name.as_str(), &value[..])).collect();
    if headers.iter().all(|(name, _)| *name != "ce_source") {
        headers.push(("ce_source", source.as_bytes()));
    }
    let body = Some(plain.body).filter(|body| !body.is_empty());
    leat_event::kafka::claims_event(&headers).then(|| leat_event::kafka::decode(&headers, body))
}

fn text_of(value: &AMQPValue) -> Option<Vec<u8>> {
    let text = match value {
        AMQPValue::LongString(text) => return Some(text.as_bytes().to_vec()),
        AMQPValue::ShortString(text) => text.to_string(),
        AMQPValue::Boolean(flag) => flag.to_string(),
        AMQPValue::ShortShortInt(number) => number.to_string(),
        AMQPValue::ShortShortUInt(number) => number.to_string(),
        AMQPValue::ShortInt(number) => number.to_string(),
        AMQPValue::ShortUInt(number) => number.to_string(),
        AMQPValue::LongInt(number) => number.to_string(),
        AMQPValue::LongUInt(number) => number.to_string(),
        AMQPValue::LongLongInt(number) => number.to_string(),
        AMQPValue::Float(number) => number.to_string(),
        AMQPValue::Double(number) => number.to_string(),
        AMQPValue::Timestamp(seconds) => {
            Timestamp::from_second((*seconds).try_into().ok()?).ok()?.to_string()
        }
        AMQPValue::ByteArray(bytes) => BASE64_STANDARD.encode(bytes.as_slice()),
        _ => return None,
    };
    Some(text.into_bytes())
}
