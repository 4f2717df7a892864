//! Gets a token, with OAuth 2.0 client credentials or from another issuer, and sends it with each delivery.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, StatusCode};
use leat_platform::oauth;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use url::{Url, form_urlencoded};

use super::Fetcher;
use crate::{Outcome, Request, Target};

/// The least time between two requests for a token, however many deliveries want one.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OAuthClient {
    pub token_url: Url,
    pub id: String,
    pub secret: String,
    pub scope: Option<String>,
    pub audience: Option<String>,
}

/// Gives out bearer tokens.
#[async_trait]
pub trait TokenIssuer: fmt::Debug + Send + Sync {
    /// Returns a new token, and how long it lasts.
    async fn issue(&self) -> Result<(String, Duration), String>;
}

#[derive(Debug)]
pub(super) struct ClientCredentials {
    pub client: OAuthClient,
    pub fetcher: Fetcher,
}

/// The token that all deliveries with one issuer share.
#[derive(Debug)]
pub(super) struct TokenSource {
    issuer: Box<dyn TokenIssuer>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    token: Option<Token>,
    /// When the last request ended, and why it failed if it did.
    last_request: Option<(Instant, Option<String>)>,
}

#[derive(Debug, Clone)]
struct Token {
    header: HeaderValue,
    fetched_at: Instant,
    lifetime: Duration,
}

impl TokenSource {
    pub fn new(issuer: impl TokenIssuer + 'static) -> Self {
        Self { issuer: Box::new(issuer), state: Mutex::default() }
    }

    /// Returns a token other than the one that the sink has `refused`. A token is renewed after three
    /// quarters of its life, and serves for the rest if that fails.
    async fn token(&self, refused: Option<&Token>) -> Result<Token, String> {
        let mut state = self.state.lock().await;
        state.token.take_if(|token| {
            token.fetched_at.elapsed() >= token.lifetime
                || refused.is_some_and(|refused| refused.fetched_at == token.fetched_at)
        });
        if let Some(token) = &state.token
            && token.fetched_at.elapsed() < token.lifetime * 3 / 4
        {
            return Ok(token.clone());
        }
        match &state.last_request {
            Some((ended, Some(why))) if ended.elapsed() < PAUSE => {
                return state.token.clone().ok_or_else(|| why.clone());
            }
            Some((ended, _)) => sleep_until(*ended + PAUSE).await,
            None => {}
        }
        let fetched = self.issuer.issue().await.and_then(|(token, lifetime)| {
            let header =
                sensitive(format!("Bearer {token}")).ok_or("its token is not one line of text")?;
            Ok(Token { header, fetched_at: Instant::now(), lifetime })
        });
        state.last_request = Some((Instant::now(), fetched.clone().err()));
        match fetched {
            Ok(token) => Ok(state.token.insert(token).clone()),
            Err(why) => state.token.clone().ok_or(why),
        }
    }
}

#[async_trait]
impl TokenIssuer for ClientCredentials {
    async fn issue(&self) -> Result<(String, Duration), String> {
        let origin = self.client.token_url.origin().ascii_serialization();
        self.fetch().await.map_err(|cause| format!("cannot get a token from {origin}: {cause}"))
    }
}

impl ClientCredentials {
    /// RFC 6749 has every server take the client's secret in the header, but some take it only in the
    /// body.
    async fn fetch(&self) -> Result<(String, Duration), String> {
        let OAuthClient { id, secret, scope, audience, .. } = &self.client;
        let fields = [
            ("scope", scope.as_deref()),
            ("audience", audience.as_deref()),
            ("client_id", Some(id)),
            ("client_secret", Some(secret)),
        ];
        let pair = [id, secret]
            .map(|text| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes())));
        let basic = sensitive(format!("Basic {}", BASE64_STANDARD.encode(pair.join(":"))));
        let mut answer = self.fetcher.post_form(oauth::request_form(&fields[..2]), basic).await?;
        if matches!(answer.0, StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED) {
            answer = self.fetcher.post_form(oauth::request_form(&fields), None).await?;
        }
        oauth::read_answer(answer.0, &answer.1)
    }
}

fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

#[derive(Debug)]
pub(super) struct OAuthTarget {
    pub inner: Arc<dyn Target>,
    pub tokens: Arc<TokenSource>,
}

#[async_trait]
impl Target for OAuthTarget {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        let mut refused = None;
        loop {
            let token = match request.unless_withdrawn(self.tokens.token(refused.as_ref())).await {
                Some(Ok(token)) => token,
                Some(Err(why)) => return Outcome::Unavailable(why),
                None => return Outcome::withdrawn(),
            };
            let credentials = request
                .credentials
                .cloned()
                .unwrap_or_default()
                .with_authorization(token.header.clone());
            match self.inner.deliver(Request { credentials: Some(&credentials), ..request }).await {
                Outcome::Failed(failure, _) if failure.status == Some(401) && refused.is_none() => {
                    refused = Some(token)
                }
                outcome => return outcome,
            }
        }
    }

    async fn probe(&self) -> Result<(), String> {
        self.inner.probe().await
    }

    fn note_given_up(&self, event_id: &str, status: Option<u16>) {
        self.inner.note_given_up(event_id, status);
    }

    fn has_oauth(&self) -> bool {
        true
    }

    fn address(&self) -> &str {
        self.inner.address()
    }
}

impl fmt::Debug for OAuthClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OAuthClient")
    }
}
