//! Verifies JWTs against the keys that their issuers publish by OpenID Connect discovery.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::StatusCode;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use leat_dispatcher::{ConnectOptions, HttpClient};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use crate::problem::Problem;

/// A key that its issuer has withdrawn is accepted for at most this long, if the issuer answers.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// Anyone can send a token with an unknown key, so such tokens share one request in this time.
const PAUSE: Duration = Duration::from_secs(1);
const LEEWAY_SECONDS: u64 = 30;

/// Publishes an issuer's keys.
#[async_trait]
pub trait KeySource: Debug + Send + Sync {
    /// Whether a token with this `iss` may be the issuer's.
    fn may_have_issued(&self, iss: &str) -> bool;

    /// Returns the keys, as a JWK set.
    async fn key_set(&self) -> Result<Value, String>;
}

/// An issuer that is known by its URL.
#[derive(Debug)]
struct Discovered(String);

#[derive(Debug, Default)]
pub struct Issuers(Vec<(Arc<Issuer>, AbortOnDropHandle<()>)>);

#[derive(Debug)]
struct Issuer {
    source: Arc<dyn KeySource>,
    /// When the last refresh began. It is locked while one is under way.
    refreshed_at: tokio::sync::Mutex<Option<Instant>>,
    known: Mutex<Known>,
}

#[derive(Debug, Clone, Default)]
struct Known {
    /// Each key with its id. They stay while a refresh fails.
    keys: Arc<[(Option<String>, DecodingKey)]>,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Claims {
    iss: String,
    sub: String,
}

impl Issuers {
    pub fn start(urls: &[String], cluster: Option<Arc<dyn KeySource>>) -> Self {
        let start = |source: Arc<dyn KeySource>| {
            let issuer = Arc::new(Issuer {
                source,
                refreshed_at: Default::default(),
                known: Mutex::default(),
            });
            (issuer.clone(), AbortOnDropHandle::new(tokio::spawn(issuer.keep_fresh())))
        };
        let discovered =
            urls.iter().map(|url| Arc::new(Discovered(url.clone())) as Arc<dyn KeySource>);
        Self(discovered.chain(cluster).map(start).collect())
    }

    /// Keys and tokens must not be open to change on their way.
    pub fn is_secure(url: &Url) -> bool {
        url.scheme() == "https"
            || (url.scheme() == "http" && leat_platform::proxy::is_loopback(url))
    }

    /// Returns why some issuer's keys cannot be fetched, if that is so.
    pub fn error(&self) -> Option<String> {
        self.0.iter().find_map(|(issuer, _)| issuer.known.lock().error.clone())
    }

    /// Returns the token's subject, or `None` if it is no JWT of a known issuer.
    pub(super) async fn verify(
        &self,
        token: &str,
        audiences: &[String],
    ) -> Result<Option<String>, Problem> {
        let header = jsonwebtoken::decode_header(token).ok();
        let unchecked = jsonwebtoken::dangerous::insecure_decode_claims::<Claims>(token).ok();
        let issuer = unchecked.and_then(|claims| {
            self.0.iter().find(|(issuer, _)| issuer.source.may_have_issued(&claims.iss))
        });
        let Some((header, (issuer, _))) = header.zip(issuer) else { return Ok(None) };
        let fits = |(id, key): &&(Option<String>, DecodingKey)| {
            (header.kid.is_none() || *id == header.kid)
                && key.family().algorithms().contains(&header.alg)
        };
        let mut known = issuer.known.lock().clone();
        if !known.keys.iter().any(|key| fits(&key)) {
            // A task does it, so that a sender who disconnects cannot have the request made again.
            let _ = tokio::spawn(issuer.clone().refresh(Instant::now())).await;
            known = issuer.known.lock().clone();
        }
        let mut validation = Validation::new(header.alg);
        validation.set_audience(audiences);
        validation.set_required_spec_claims(&["exp", "aud"]);
        (validation.leeway, validation.validate_nbf) = (LEEWAY_SECONDS, true);
        let mut cause = None;
        for (_, key) in known.keys.iter().filter(fits) {
            match jsonwebtoken::decode::<Claims>(token, key, &validation) {
                Ok(verified) => return Ok(Some(verified.claims.sub)),
                Err(error) if *error.kind() == ErrorKind::InvalidSignature && cause.is_some() => {}
                Err(error) => cause = Some(error.into_kind()),
            }
        }
        let cause = match cause {
            None if known.error.is_some() => {
                let detail = "the keys of the token's issuer cannot be fetched; try again later";
                return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail));
            }
            Some(ErrorKind::ExpiredSignature) => "has expired".into(),
            Some(ErrorKind::ImmatureSignature) => "is not valid yet".into(),
            Some(ErrorKind::InvalidAudience) => {
                format!("is not for the audience {}", audiences.join(" or "))
            }
            Some(ErrorKind::MissingRequiredClaim(name)) => format!("has no {name}"),
            _ => "is not signed with a key of its issuer".into(),
        };
        Err(Problem::new(StatusCode::UNAUTHORIZED, format!("the token {cause}")))
    }
}

impl Issuer {
    async fn keep_fresh(self: Arc<Self>) {
        loop {
            self.clone().refresh(Instant::now()).await;
            let is_failing = self.known.lock().error.is_some();
            sleep(if is_failing { RETRY_INTERVAL } else { REFRESH_INTERVAL }).await;
        }
    }

    /// Fetches the keys, unless a refresh has begun since that time.
    async fn refresh(self: Arc<Self>, since: Instant) {
        let mut refreshed_at = self.refreshed_at.lock().await;
        match *refreshed_at {
            Some(last) if last >= since => return,
            Some(last) => sleep_until(last + PAUSE).await,
            None => {}
        }
        *refreshed_at = Some(Instant::now());
        let fetched = self.source.key_set().await.map(|set| signing_keys(&set));
        let mut known = self.known.lock();
        match fetched {
            Ok(keys) => *known = Known { keys: keys.into(), error: None },
            Err(error) => {
                if known.error.replace(error.clone()).is_none() {
                    tracing::warn!("{error}");
                }
            }
        }
    }
}

#[async_trait]
impl KeySource for Discovered {
    fn may_have_issued(&self, iss: &str) -> bool {
        is_same_url(&self.0, iss)
    }

    async fn key_set(&self) -> Result<Value, String> {
        let fetched = async {
            let discovery = fetch(&format!(
                "{}/.well-known/openid-configuration",
                self.0.trim_end_matches('/')
            ))
            .await?;
            let named = discovery["issuer"].as_str().unwrap_or_default();
            if !is_same_url(named, &self.0) {
                return Err(format!("it calls itself \"{named:.200}\""));
            }
            fetch(discovery["jwks_uri"].as_str().ok_or("its configuration has no jwks_uri")?).await
        };
        fetched.await.map_err(|cause| {
            format!("cannot fetch the keys of {}: {cause}; check --oidc-issuer", self.0)
        })
    }
}

/// A set may also hold keys for encryption, or of types that are unknown here.
fn signing_keys(set: &Value) -> Vec<(Option<String>, DecodingKey)> {
    let signing = set["keys"].as_array().into_iter().flatten().filter(|key| key["use"] != "enc");
    let keys = signing.filter_map(|json| {
        let jwk = Jwk::deserialize(json).ok()?;
        let key =
            DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
        Some((jwk.common.key_id, key))
    });
    keys.collect()
}

async fn fetch(url: &str) -> Result<Value, String> {
    let url = Url::parse(url)
        .ok()
        .filter(Issuers::is_secure)
        .ok_or(format!("{url:.200} is not an https URL"))?;
    match HttpClient::default().fetcher(&url, &ConnectOptions::default()).get().await? {
        (StatusCode::OK, body) => {
            serde_json::from_slice(&body).map_err(|error| format!("{url} is not JSON: {error}"))
        }
        (status, _) => Err(format!("{url} answered {status}")),
    }
}

/// Some issuers end their URL with a slash, which their users often leave out.
fn is_same_url(one: &str, other: &str) -> bool {
    one.trim_end_matches('/') == other.trim_end_matches('/')
}
