//! Fetches OAuth tokens with client credentials, and hands them to a log's clients.
//!
//! librdkafka can fetch tokens only when it is built with libcurl. rdkafka's callback for them is
//! never served in an admin client and takes no SASL extensions, so the tokens are pushed instead.

use std::ffi::CString;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use leat_platform::http_client::USER_AGENT;
use leat_platform::{error_chain, oauth, proxy, unblock};
use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_oauthbearer_set_token;
use rdkafka::types::RDKafkaRespErr;

use url::Url;

use super::client::{Native, REQUEST_TIMEOUT};
use crate::LogError;
use crate::backends::kafka::{Cluster, OAuth, Sasl};

const RETRY_DELAY: Duration = Duration::from_secs(2);

const MAX_RESPONSE_BYTES: usize = 256 * 1024;

pub(super) struct Tokens {
    sasl: Sasl,
    oauth: OAuth,
    url: Url,
    http: reqwest::Client,
    state: Mutex<State>,
}

struct State {
    /// The token, and when it expires.
    token: Option<(String, Timestamp)>,
    clients: Vec<Weak<dyn Native>>,
    refresh_due: Instant,
    /// Why the last refresh failed.
    error: Option<LogError>,
}

impl Tokens {
    /// Returns `None` for a cluster that takes no tokens. This blocks while certificates are loaded.
    pub fn new(cluster: &Cluster) -> Result<Option<Arc<Self>>, LogError> {
        let Some(sasl @ Sasl { oauth: Some(oauth), .. }) = &cluster.sasl else { return Ok(None) };
        let unusable =
            |cause: String| LogError::new(format!("cannot use the token endpoint: {cause}"));
        let url = Url::parse(&oauth.token_url).map_err(|error| unusable(error.to_string()))?;
        let mut http = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .timeout(REQUEST_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if proxy::for_url(&url).map_err(|error| unusable(error.to_string()))?.is_none() {
            http = http.no_proxy();
        }
        if let Some(pem) = cluster.tls.as_ref().and_then(|tls| tls.authority.as_ref()) {
            let authorities = reqwest::Certificate::from_pem_bundle(pem.as_bytes());
            http = http.tls_certs_merge(authorities.map_err(|error| unusable(error.to_string()))?);
        }
        let http = http.build().map_err(|error| unusable(error_chain(&error)))?;
        let state =
            State { token: None, clients: Vec::new(), refresh_due: Instant::now(), error: None };
        let (sasl, oauth) = (sasl.clone(), oauth.clone());
        Ok(Some(Arc::new(Self { sasl, oauth, url, http, state: Mutex::new(state) })))
    }

    /// Gives the client the current token, and every later one.
    pub fn supply(&self, client: Arc<dyn Native>) -> Result<(), LogError> {
        let mut state = self.state.lock();
        state.clients.retain(|client| client.strong_count() > 0);
        state.clients.push(Arc::downgrade(&client));
        // An expired token is refused, which the next refresh reports.
        let valid = state.token.as_ref().filter(|(_, expiry)| *expiry > Timestamp::now());
        valid.map_or(Ok(()), |token| self.set_token(&*client, token))
    }

    pub fn has_token(&self) -> bool {
        self.state.lock().token.is_some()
    }

    /// Fetches a new token once half of the last one's life is over. Returns why the last try
    /// failed, if it did.
    pub async fn refresh(self: &Arc<Self>) -> Result<(), LogError> {
        if self.state.lock().refresh_due <= Instant::now() {
            let refreshed = async {
                let (token, lifetime) = self.fetch().await.map_err(|cause| {
                    let origin = self.url.origin().ascii_serialization();
                    LogError::new(format!("cannot get a token from {origin}: {cause}"))
                })?;
                // A client may be destroyed here, which blocks.
                let tokens = self.clone();
                unblock(move || tokens.distribute((token, Timestamp::now() + lifetime))).await??;
                Ok(lifetime / 2)
            };
            let refreshed: Result<_, LogError> = refreshed.await;
            let mut state = self.state.lock();
            state.refresh_due = Instant::now() + refreshed.clone().unwrap_or(RETRY_DELAY);
            state.error = refreshed.err();
        }
        self.state.lock().error.clone().map_or(Ok(()), Err)
    }

    async fn fetch(&self) -> Result<(String, Duration), String> {
        let form = oauth::request_form(&[("scope", self.oauth.scope.as_deref())]);
        let request = (self.http.post(self.url.clone()))
            .basic_auth(&self.sasl.user, Some(&self.sasl.password.0))
            .header("content-type", "application/x-www-form-urlencoded")
            .header("accept", "application/json");
        let failed = |error: reqwest::Error| error_chain(&error.without_url());
        let (mut response, mut body) =
            (request.body(form).send().await.map_err(failed)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend(chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                return Err(format!("its answer passes the limit of {MAX_RESPONSE_BYTES} bytes"));
            }
        }
        oauth::read_answer(response.status(), &body)
    }

    fn distribute(&self, token: (String, Timestamp)) -> Result<(), LogError> {
        let clients = {
            let mut state = self.state.lock();
            state.token = Some(token.clone());
            state.clients.clone()
        };
        clients
            .iter()
            .filter_map(Weak::upgrade)
            .try_for_each(|client| self.set_token(&*client, &token))
    }

    #[expect(unsafe_code)]
    fn set_token(
        &self,
        client: &dyn Native,
        (token, expiry): &(String, Timestamp),
    ) -> Result<(), LogError> {
        let refused = || {
            LogError::new(
                "the Kafka client refuses the token or a SASL extension; check the Secret",
            )
        };
        let text = |text: &String| CString::new(text.as_str()).map_err(|_| refused());
        let (token, principal) = (text(token)?, text(&self.sasl.user)?);
        let extensions = self.oauth.extensions.iter().flat_map(|(name, value)| [name, value]);
        let extensions: Vec<_> = extensions.map(text).collect::<Result<_, _>>()?;
        let (mut pointers, mut message): (Vec<_>, _) =
            (extensions.iter().map(|text| text.as_ptr()).collect(), [0; 256]);
        // SAFETY: The client and all the strings outlive the call, and librdkafka copies the strings.
        // The lengths are those of their buffers.
        let code = unsafe {
            rd_kafka_oauthbearer_set_token(
                client.native(),
                token.as_ptr(),
                expiry.as_millisecond(),
                principal.as_ptr(),
                pointers.as_mut_ptr(),
                pointers.len(),
                message.as_mut_ptr(),
                message.len(),
            )
        };
        if code == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR { Ok(()) } else { Err(refused()) }
    }
}
