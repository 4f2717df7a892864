//! One connection of the stream protocol, which many streams share.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use leat_platform::vital;
use parking_lot::Mutex;
use rabbitmq_stream_protocol::commands::heart_beat::HeartBeatCommand;
use rabbitmq_stream_protocol::commands::open::OpenCommand;
use rabbitmq_stream_protocol::commands::peer_properties::PeerPropertiesCommand;
use rabbitmq_stream_protocol::commands::sasl_authenticate::SaslAuthenticateCommand;
use rabbitmq_stream_protocol::commands::sasl_handshake::SaslHandshakeCommand;
use rabbitmq_stream_protocol::commands::tune::TunesCommand;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::codec::{LengthDelimitedCodec, LengthDelimitedCodecError};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::frames::{self, encode};
use crate::LogError;
use crate::backends::rabbitmq;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HEARTBEAT: Duration = Duration::from_secs(10);
/// A chunk is sent whole, so it can be much larger than the frames that the server takes.
const LARGEST_FRAME: usize = 256 * 1024 * 1024;
const WRITE_BYTES: usize = 256 * 1024;
const WRONG_PORT: &str =
    "it does not speak the stream protocol; check the port, and whether it has TLS";

/// A node's host and its port for streams.
pub(super) type Address = (String, u16);

#[derive(Debug)]
pub(super) struct Connection {
    /// The address by which the cluster knows this node.
    pub advertised: Address,
    /// The largest frame that the node takes.
    pub frame_max: usize,
    pub routes: Arc<Routes>,
    /// Each frame has a caller that waits for its answer, or a chunk that was taken, which bounds the queue.
    frames: mpsc::UnboundedSender<Vec<u8>>,
    correlation: AtomicU32,
    _closing: DropGuard,
}

/// Says where the frames that arrive go. Whoever waits learns of a failure when its sender is dropped.
#[derive(Debug, Default)]
pub(super) struct Routes {
    requests: Mutex<HashMap<u32, oneshot::Sender<Bytes>>>,
    pub publishers: Mutex<Ids<Confirms>>,
    /// A subscription's credit bounds its queue.
    pub subscriptions: Mutex<Ids<mpsc::UnboundedSender<Bytes>>>,
    tuning: watch::Sender<Option<u32>>,
    /// Why the connection has ended.
    end: OnceLock<String>,
    closed: CancellationToken,
}

/// The appends that wait, each by the publishing id of its last message.
pub(super) type Confirms = BTreeMap<u64, oneshot::Sender<()>>;

/// The publishers or the subscriptions, each with its stream. One that the server has ended keeps its
/// id until its user lets go, so that the id is not taken for another's.
#[derive(Debug)]
pub(super) struct Ids<T> {
    pub all: HashMap<u8, (String, Option<T>)>,
    last: u8,
}

impl<T> Default for Ids<T> {
    fn default() -> Self {
        Self { all: HashMap::new(), last: 0 }
    }
}

impl<T> Ids<T> {
    pub fn add(&mut self, stream: &str, value: T) -> Result<u8, LogError> {
        let free = (1..=u8::MAX)
            .map(|step| self.last.wrapping_add(step))
            .find(|id| !self.all.contains_key(id));
        self.last = free.ok_or_else(|| LogError::new("the connection to RabbitMQ is busy"))?;
        self.all.insert(self.last, (stream.to_owned(), Some(value)));
        Ok(self.last)
    }

    pub fn live(&mut self, id: u8) -> Option<&mut T> {
        self.all.get_mut(&id)?.1.as_mut()
    }

    fn end(&mut self, is_ended: impl Fn(u8, &str) -> bool) {
        let ended = self.all.iter_mut().filter(|(id, (stream, _))| is_ended(**id, stream));
        ended.for_each(|(_, (_, value))| *value = None);
    }
}

impl Connection {
    pub async fn open(
        (host, port): &Address,
        settings: &rabbitmq::Connection,
    ) -> Result<Self, String> {
        let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect((host.as_str(), *port))).await;
        let socket =
            socket.map_err(|_| "it does not answer")?.map_err(|error| error.to_string())?;
        socket.set_nodelay(true).map_err(|error| error.to_string())?;
        let (routes, (frames, queue)) = (Arc::<Routes>::default(), mpsc::unbounded_channel());
        let _closing = routes.closed.clone().drop_guard();
        match &settings.tls {
            None => drop(vital::spawn(routes.clone().run(socket, queue))),
            Some(tls) => {
                let connector = TlsConnector::from(
                    tls.client_config().await.map_err(|error| error.to_string())?,
                );
                let name =
                    host.clone().try_into().map_err(|_| "its host is no name for a certificate")?;
                let socket = timeout(REQUEST_TIMEOUT, connector.connect(name, socket)).await;
                let socket = socket
                    .map_err(|_| "it does not answer in TLS")?
                    .map_err(|error| error.to_string())?;
                vital::spawn(routes.clone().run(socket, queue));
            }
        }
        let advertised = (host.clone(), *port);
        let mut connection =
            Self { advertised, frame_max: 0, routes, frames, correlation: 0.into(), _closing };
        connection.sign_in(settings).await.map_err(|error| error.to_string())?;
        Ok(connection)
    }

    async fn sign_in(&mut self, settings: &rabbitmq::Connection) -> Result<(), LogError> {
        let properties = HashMap::from([("connection_name".to_owned(), "leat".to_owned())]);
        self.require("greet", |id| encode(PeerPropertiesCommand::new(id, properties))).await?;
        self.require("sign in", |id| encode(SaslHandshakeCommand::new(id))).await?;
        let (mechanism, data) = match &settings.login {
            Some((user, password)) => ("PLAIN", format!("\0{user}\0{}", password.0)),
            None => ("EXTERNAL", String::new()),
        };
        self.require("sign in", |id| {
            encode(SaslAuthenticateCommand::new(id, mechanism.into(), data.into()))
        })
        .await?;
        let mut tuning = self.routes.tuning.subscribe();
        let offered = timeout(REQUEST_TIMEOUT, tuning.wait_for(Option::is_some))
            .await
            .ok()
            .and_then(|offer| *offer.ok()?);
        let offered = offered.ok_or_else(|| self.failure())?;
        self.frame_max = if offered == 0 { LARGEST_FRAME } else { offered as usize };
        self.send(encode(TunesCommand::new(offered, HEARTBEAT.as_secs() as u32)));
        let action = format!("open the virtual host {}", settings.virtual_host);
        let mut answer = self
            .require(&action, |id| encode(OpenCommand::new(id, settings.virtual_host.clone())))
            .await?;
        let count = answer.try_get_u32().unwrap_or(0);
        let mut properties: HashMap<_, _> = (0..count)
            .map_while(|_| frames::string(&mut answer).zip(frames::string(&mut answer)))
            .collect();
        let port = properties.get("advertised_port").and_then(|port| port.parse().ok());
        if let Some(address) = properties.remove("advertised_host").zip(port) {
            self.advertised = address;
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        !self.routes.closed.is_cancelled()
    }

    pub fn send(&self, frame: Vec<u8>) {
        let _ = self.frames.send(frame);
    }

    /// Sends the request that `frame` makes for a correlation id, and returns the whole response,
    /// less its length. A node that does not answer in time loses the connection.
    pub async fn exchange(
        &self,
        patience: Duration,
        frame: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<Bytes, LogError> {
        let (id, (reply, answer)) =
            (self.correlation.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.routes.requests.lock().insert(id, reply);
        self.send(frame(id));
        self.wait(
            patience,
            answer,
            "it does not answer; check the node, and whether it has a disk alarm",
        )
        .await
    }

    /// Waits for an answer. `symptom` says what a timeout means.
    pub async fn wait<T>(
        &self,
        patience: Duration,
        answer: oneshot::Receiver<T>,
        symptom: &str,
    ) -> Result<T, LogError> {
        if !self.is_open() {
            return Err(self.failure());
        }
        match timeout(patience, answer).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(_)) => {}
            Err(_) => self.routes.close(symptom.into()),
        }
        Err(self.failure())
    }

    /// Returns a response's code, and what follows it.
    pub async fn request(
        &self,
        patience: Duration,
        frame: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<(u16, Bytes), LogError> {
        let mut body = self.exchange(patience, frame).await?.slice(8..);
        Ok((body.try_get_u16().unwrap_or(0), body))
    }

    /// Like `request`, where any refusal is an error. `action` is what was asked, for the message.
    pub async fn require(
        &self,
        action: &str,
        frame: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<Bytes, LogError> {
        match self.request(REQUEST_TIMEOUT, frame).await? {
            (frames::OK, body) => Ok(body),
            (code, _) => Err(refusal(action, code)),
        }
    }

    /// Says why something that used this connection has ended.
    pub fn failure(&self) -> LogError {
        LogError::new(match self.routes.end.get() {
            Some(why) => format!("the connection to RabbitMQ has ended: {why}"),
            None => "RabbitMQ has moved, stopped or deleted a stream".into(),
        })
    }
}

pub(super) fn refusal(action: &str, code: u16) -> LogError {
    LogError::new(format!("RabbitMQ refuses to {action}: {}", frames::describe(code)))
}

impl Routes {
    async fn run(
        self: Arc<Self>,
        socket: impl AsyncRead + AsyncWrite,
        mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
    ) {
        let (reader, mut writer) = tokio::io::split(socket);
        let read = async {
            let mut frames =
                LengthDelimitedCodec::builder().max_frame_length(LARGEST_FRAME).new_read(reader);
            frames.read_buffer_mut().reserve(64 * 1024);
            loop {
                let frame = timeout(HEARTBEAT * 3, frames.next())
                    .await
                    .map_err(|_| "it has fallen silent")?;
                let frame = frame.ok_or("the node has closed it")?.map_err(|error| match error
                    .get_ref()
                {
                    Some(cause) if cause.is::<LengthDelimitedCodecError>() => WRONG_PORT.to_owned(),
                    _ => error.to_string(),
                })?;
                self.route(frame.freeze()).ok_or(WRONG_PORT)?;
            }
        };
        let write = async {
            loop {
                let next = timeout(HEARTBEAT / 2, queue.recv()).await;
                let mut bytes = next
                    .unwrap_or_else(|_| Some(encode(HeartBeatCommand::default())))
                    .ok_or("it is not needed")?;
                // The tasks that are ready get to add their frames, so that one write carries them all.
                tokio::task::yield_now().await;
                while bytes.len() < WRITE_BYTES
                    && let Ok(frame) = queue.try_recv()
                {
                    bytes.extend(frame);
                }
                writer
                    .write_all(&bytes)
                    .await
                    .and(writer.flush().await)
                    .map_err(|error| error.to_string())?;
            }
        };
        let ended: Result<(), String> = tokio::select! {
            ended = read => ended,
            ended = write => ended,
            () = self.closed.cancelled() => Ok(()),
        };
        self.close(ended.err().unwrap_or_default());
    }

    /// Returns `None` for a frame that is malformed.
    fn route(&self, frame: Bytes) -> Option<()> {
        let mut body = frame.clone();
        let (key, _version) = (body.try_get_u16().ok()?, body.try_get_u16().ok()?);
        match key {
            frames::CONFIRM => {
                let (mut publishers, id) = (self.publishers.lock(), body.try_get_u8().ok()?);
                for _ in 0..body.try_get_u32().ok()? {
                    let confirmed = body.try_get_u64().ok()?;
                    publishers
                        .live(id)
                        .and_then(|waiting| waiting.remove(&confirmed))
                        .map(|reply| reply.send(()));
                }
            }
            frames::DELIVER => {
                let id = body.try_get_u8().ok()?;
                self.subscriptions.lock().live(id).map(|chunks| chunks.send(body));
            }
            frames::PUBLISH_ERROR => {
                let id = body.try_get_u8().ok()?;
                self.publishers.lock().end(|other, _| other == id);
            }
            frames::CREDIT_ERROR => {
                let (_code, id) = (body.try_get_u16().ok()?, body.try_get_u8().ok()?);
                self.subscriptions.lock().end(|other, _| other == id);
            }
            frames::METADATA_UPDATE => {
                let (_code, stream) = (body.try_get_u16().ok()?, frames::string(&mut body)?);
                self.publishers.lock().end(|_, other| other == stream);
                self.subscriptions.lock().end(|_, other| other == stream);
            }
            frames::TUNE => drop(self.tuning.send_replace(Some(body.try_get_u32().ok()?))),
            frames::CLOSE => {
                let (_correlation, _code) = (body.try_get_u32().ok()?, body.try_get_u16().ok()?);
                self.close(frames::string(&mut body)?);
            }
            _ if key & frames::RESPONSE != 0 => {
                let id = body.try_get_u32().ok()?;
                self.requests.lock().remove(&id).map(|reply| reply.send(frame));
            }
            _ => {}
        }
        Some(())
    }

    fn close(&self, why: String) {
        let _ = self.end.set(why);
        self.closed.cancel();
        self.requests.lock().clear();
        self.publishers.lock().end(|_, _| true);
        self.subscriptions.lock().end(|_, _| true);
    }
}
