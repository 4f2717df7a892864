//! Posts an event to a URL, and turns the response into an outcome.

use std::sync::atomic::Ordering;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use http_body_util::Full;
use leat_channel::Failure;
use leat_platform::http_client;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::{Position, Url};
use uuid::Uuid;

use super::{SendError, Transport, response};
use crate::{Outcome, Request, Retryability};

const MAX_REDIRECTS: usize = 5;
const PREFER: HeaderName = HeaderName::from_static("prefer");
const NAMESPACE: HeaderName = HeaderName::from_static("kn-namespace");
const REPLAY: HeaderName = HeaderName::from_static("leat-replay");
/// The `url` crate leaves these characters in a path or query, and the `http` crate may refuse
/// them.
const UNSAFE_IN_PATH: &AsciiSet = &CONTROLS.add(b'`').add(b'^').add(b'\\');

#[derive(Debug)]
pub struct Exchange {
    /// The URL, without its user name and password.
    url: Url,
    path: Uri,
    host: Option<HeaderValue>,
    authorization: Option<HeaderValue>,
    max_reply_bytes: usize,
}

impl Exchange {
    pub fn new(url: &Url, max_reply_bytes: usize) -> Self {
        let authorization = (!url.username().is_empty() || url.password().is_some()).then(|| {
            let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            format!(
                "Basic {}",
                BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>())
            )
        });
        let mut authorization = authorization.and_then(|value| HeaderValue::try_from(value).ok());
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        let mut url = url.clone();
        let _ = (url.set_password(None), url.set_username(""));
        let host = url[Position::BeforeHost..Position::AfterPort].parse().ok();
        Self { path: path_of(&url), url, host, authorization, max_reply_bytes }
    }

    fn encode(&self, path: &Uri, request: Request<'_>) -> http::Request<Full<Bytes>> {
        let mut headers = HeaderMap::with_capacity(12);
        headers.extend(self.host.clone().map(|host| (HOST, host)));
        headers.insert(USER_AGENT, const { HeaderValue::from_static(http_client::USER_AGENT) });
        headers.extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let body = match request.batch {
            Some(batch) => {
                headers.insert(CONTENT_TYPE, HeaderValue::from_static(leat_event::http::BATCH));
                batch.clone()
            }
            None if request.is_external => leat_event::http::encode(
                &request.event.clone().without_internals(),
                request.format,
                &mut headers,
            ),
            None => leat_event::http::encode(request.event, request.format, &mut headers),
        };
        if body.is_empty() {
            // hyper would leave this header out, and some servers insist on it for a POST.
            headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
        }
        if request.wants_reply {
            headers.insert(PREFER, HeaderValue::from_static("reply"));
        }
        if !request.is_external {
            headers.insert(NAMESPACE, request.namespace.clone());
        }
        if request.is_for_subscriber && request.sender.is_some_and(|sender| sender.is_replay) {
            headers.insert(REPLAY, HeaderValue::from_static("true"));
        }
        let only = request.batch.is_none().then_some(request.event);
        request.credentials.inspect(|credentials| credentials.apply(only, &body, &mut headers));
        let mut message = http::Request::new(Full::new(body));
        *message.method_mut() = Method::POST;
        *message.uri_mut() = path.clone();
        *message.headers_mut() = headers;
        message
    }

    /// Returns the path to follow a redirect to. Only 307 and 308 are followed, since they keep the
    /// request's body, and only within the origin that was meant to get the event.
    fn redirect(&self, from: &Uri, head: &Parts) -> Option<Uri> {
        if !matches!(head.status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
            return None;
        }
        let location = head.headers.get(LOCATION)?.to_str().ok()?;
        let to = self.url.join(&from.to_string()).ok()?.join(location).ok()?;
        (to.origin() == self.url.origin()).then(|| path_of(&to))
    }

    fn refusal(&self, head: &Parts, excerpt: &[u8]) -> Outcome {
        let mut message = format!("answered {}", head.status);
        if head.status.is_redirection() {
            let location = head.headers.get(LOCATION).and_then(|value| value.to_str().ok());
            // The query and any password are left out, since they may hold a secret.
            if let Some(to) = location.and_then(|location| self.url.join(location).ok()) {
                let shown = &to[Position::BeforeHost..Position::AfterPath];
                message += &format!(" to {}://{shown:.200}", to.scheme());
            }
            message += "; only a few 307 or 308 redirects within one origin are followed";
        }
        let failure = Failure {
            destination: self.address().to_owned(),
            status: Some(head.status.as_u16()),
            message,
            response: BASE64_STANDARD.encode(excerpt),
        };
        Outcome::Failed(failure, response::retryability(head))
    }

    /// Makes one attempt, with no timeout of its own.
    pub async fn run(&self, request: Request<'_>, transport: &impl Transport) -> Outcome {
        let (mut redirected, mut redirects) = (None, 0);
        loop {
            let path = redirected.as_ref().unwrap_or(&self.path);
            let (answer, connection) = match transport.send(|| self.encode(path, request)).await {
                Ok(sent) => sent,
                Err(SendError::Unavailable(why)) => return Outcome::Unavailable(why),
                Err(SendError::Failed(why)) => {
                    return Outcome::failed(self.address(), why, Retryability::Unreachable);
                }
            };
            let (mut head, body) = answer.into_parts();
            if request.takes_bare_reply {
                leat_event::http::mark_bare(&mut head.headers, &Uuid::new_v4().to_string());
            }
            request.status.inspect(|status| status.store(head.status.as_u16(), Ordering::Relaxed));
            let accepted = head.status.is_success();
            if accepted && request.wants_reply && leat_event::http::claims_event(&head.headers) {
                let replies = Box::pin(response::replies(
                    &head.headers,
                    body,
                    self.max_reply_bytes,
                    request.reply_memory,
                ));
                let mut replies = replies.await.inspect(|_| transport.keep(connection));
                if let (Ok(replies), StatusCode::ACCEPTED) = (&mut replies, head.status) {
                    replies.retain(|reply| !response::is_echo(reply, &request));
                }
                let failed = |failure| {
                    let destination = self.address().to_owned();
                    Outcome::Failed(Failure { destination, ..failure }, Retryability::Retry(None))
                };
                return replies.map_or_else(failed, Outcome::Accepted);
            }
            let (mut excerpt, complete) = response::skim(body).await;
            if complete {
                transport.keep(connection);
            }
            if accepted {
                return Outcome::Accepted(Vec::new());
            }
            request.credentials.inspect(|credentials| credentials.mask(&mut excerpt));
            match self.redirect(path, &head).filter(|_| redirects < MAX_REDIRECTS) {
                Some(to) => (redirected, redirects) = (Some(to), redirects + 1),
                None => return self.refusal(&head, &excerpt),
            }
        }
    }

    pub fn address(&self) -> &str {
        self.url.as_str()
    }
}

pub(super) fn path_of(url: &Url) -> Uri {
    let path =
        utf8_percent_encode(&url[Position::BeforePath..Position::AfterQuery], UNSAFE_IN_PATH);
    path.to_string().parse().unwrap_or_default()
}
