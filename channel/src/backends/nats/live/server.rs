//! The connection to a cluster, which all its channels and sources share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, Event, Request, RequestErrorKind};
use bytes::Bytes;
use leat_platform::error_chain;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::LogError;
use crate::backends::nats::{Connection, Login};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The client gives a connection up after two pings without an answer.
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// For this long, a failure to connect is also the answer to other callers, and a server's complaint
/// is taken as the cause of a timeout.
const FAILURE_LIFETIME: Duration = Duration::from_millis(500);
const COMPLAINT_LIFETIME: Duration = Duration::from_secs(15);

type Recent = Mutex<Option<(Instant, String)>>;

#[derive(Debug)]
pub(crate) struct Server {
    connection: Connection,
    client: OnceCell<Client>,
    failure: Recent,
    /// What the server last complained of, such as a missing permission. It tells that to the
    /// connection, and leaves the request without an answer.
    complaint: Arc<Recent>,
}

/// JetStream's reason for refusing a request.
#[derive(Debug, Deserialize)]
pub(super) struct ApiError {
    #[serde(default)]
    pub err_code: u32,
    #[serde(default)]
    pub description: String,
}

impl Server {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            client: OnceCell::new(),
            failure: Mutex::default(),
            complaint: Arc::default(),
        }
    }

    /// Fails at once while the client is reconnecting, where it would queue the requests.
    pub(super) async fn client(&self) -> Result<&Client, LogError> {
        let connect = async || {
            if let Some(why) = recent(&self.failure, FAILURE_LIFETIME) {
                return Err(why);
            }
            let connected = timeout(REQUEST_TIMEOUT, self.connect())
                .await
                .unwrap_or(Err("it does not answer".into()));
            connected.inspect_err(|why| *self.failure.lock() = Some((Instant::now(), why.clone())))
        };
        let client = match self.client.get() {
            Some(client) => client,
            None => Box::pin(self.client.get_or_try_init(connect))
                .await
                .map_err(|why| self.unreachable(&why))?,
        };
        match client.connection_state() {
            State::Disconnected => Err(self.unreachable(&self.explained("the connection is lost"))),
            State::Connected | State::Pending => Ok(client),
        }
    }

    async fn connect(&self) -> Result<Client, String> {
        let Connection { urls, login, tls } = &self.connection;
        let complaint = self.complaint.clone();
        let options = ConnectOptions::new()
            .name("leat")
            .ping_interval(PING_INTERVAL)
            .connection_timeout(Duration::from_secs(2))
            .request_timeout(Some(REQUEST_TIMEOUT))
            .reconnect_delay_callback(|tries| Duration::from_millis(100 * tries.min(10) as u64))
            .event_callback(move |event| {
                match event {
                    Event::ServerError(error) => {
                        *complaint.lock() = Some((Instant::now(), error.to_string()))
                    }
                    Event::Connected => *complaint.lock() = None,
                    _ => {}
                }
                async {}
            });
        let options = match tls {
            None => options,
            Some(tls) => {
                let config = tls.client_config().await.map_err(|error| error.to_string())?;
                options.require_tls(true).tls_client_config(Arc::unwrap_or_clone(config))
            }
        };
        let options = match login.clone() {
            None => options,
            Some(Login::Password { user, password }) => options.user_and_password(user, password.0),
            Some(Login::Token(token)) => options.token(token.0),
            Some(Login::Nkey(seed)) => options.nkey(seed.0),
            Some(Login::Credentials(file)) => options
                .credentials(&file.0)
                .map_err(|_| "the credentials file lacks a JWT or a seed")?,
        };
        options.connect(urls).await.map_err(|error| match std::error::Error::source(&error) {
            Some(cause) => error_chain(cause),
            None => error.to_string(),
        })
    }

    /// Sends a request to a stream or to JetStream's API, and returns the answer's payload.
    pub(super) async fn request(
        &self,
        subject: async_nats::Subject,
        request: Request,
        what: &str,
    ) -> Result<Bytes, LogError> {
        let answer = self.client().await?.send_request(subject, request).await;
        answer.map(|message| message.payload).map_err(|error| {
            LogError::new(match error.kind() {
                RequestErrorKind::TimedOut => self.explained(&format!("NATS does not answer for {what}")),
                RequestErrorKind::NoResponders => {
                    format!("no NATS server answers for {what}; it has no leader, or JetStream is off for this account")
                }
                _ => format!("a request to NATS for {what} has failed: {error}"),
            })
        })
    }

    /// Calls JetStream's API, such as `STREAM.INFO.x`. `what` names the stream in messages.
    pub(super) async fn call(
        &self,
        method: &str,
        body: Option<Value>,
        what: &str,
    ) -> Result<Result<Value, ApiError>, LogError> {
        let request =
            Request::new().payload(body.map(|json| json.to_string()).unwrap_or_default().into());
        let answer = self.request(format!("$JS.API.{method}").into(), request, what).await?;
        let answer: Value = serde_json::from_slice(&answer).map_err(|_| not_jetstream(what))?;
        Ok(ApiError::deserialize(&answer["error"]).map_or(Ok(answer), Err))
    }

    pub(super) fn explained(&self, symptom: &str) -> String {
        match recent(&self.complaint, COMPLAINT_LIFETIME) {
            Some(complaint) => format!("{symptom} ({complaint})"),
            None => symptom.to_owned(),
        }
    }

    fn unreachable(&self, why: &str) -> LogError {
        LogError::new(format!("cannot reach NATS at {}: {why}", self.connection.urls.join(",")))
    }
}

impl ApiError {
    pub const NO_STREAM: u32 = 10059;
    pub const NO_CONSUMER: u32 = 10014;
    pub const NAME_IN_USE: u32 = 10058;
    pub const NO_PEERS: u32 = 10005;

    /// `action` is what was asked, such as "create the stream x".
    pub fn refused(&self, action: &str) -> LogError {
        LogError::new(format!("NATS refuses to {action}: {}", self.description))
    }
}

pub(super) fn not_jetstream(what: &str) -> LogError {
    LogError::new(format!(
        "the answer for {what} is not from JetStream; stop the program that answers"
    ))
}

fn recent(slot: &Recent, lifetime: Duration) -> Option<String> {
    slot.lock().clone().filter(|(at, _)| at.elapsed() < lifetime).map(|(_, text)| text)
}
