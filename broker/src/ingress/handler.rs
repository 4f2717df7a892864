//! Answers a request: finds its endpoint, checks its token, reads its events and stores them.

use std::time::Instant;

use axum::extract::Request;
use axum::http::header::{ALLOW, LOCATION, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_channel::AppendError;
use leat_dispatcher::{in_span, span_for};
use leat_event::Event;
use leat_platform::telemetry::{self, Span, SpanKind};

use super::jobs::status_path;
use super::reader::LARGE_BYTES;
use super::{Content, Ingress, Problem};
use crate::Arrival;
use crate::channel::IngressPolicy;
use crate::endpoint::Endpoint;

/// This header of an answer says how many of the events a dedup window has dropped.
pub const REPEATS: &str = "leat-repeats";
const ALLOWED: HeaderValue = HeaderValue::from_static("POST, OPTIONS");

impl Ingress {
    pub async fn handle(&self, request: Request) -> Response {
        let started = Instant::now();
        let response = self.accept(request).await.unwrap_or_else(Problem::into_response);
        self.plane.answers.note(response.status(), started.elapsed());
        response
    }

    async fn accept(&self, request: Request) -> Result<Response, Problem> {
        let path = request.uri().path();
        let trimmed = path.strip_suffix('/').unwrap_or(path);
        let Some(endpoint) = self.plane.endpoint(trimmed) else {
            return Box::pin(self.serve_consumer(request)).await;
        };
        let traced = telemetry::is_on().then(|| path.to_owned());
        match *request.method() {
            Method::POST => {}
            Method::OPTIONS => {
                let webhook = [("webhook-allowed-origin", "*"), ("webhook-allowed-rate", "*")];
                return Ok(([(ALLOW, ALLOWED)], webhook).into_response());
            }
            _ => {
                let problem = Problem::new(StatusCode::METHOD_NOT_ALLOWED, "send events with POST");
                return Ok(([(ALLOW, ALLOWED)], problem).into_response());
            }
        }
        let channel = match endpoint {
            Endpoint::Channel(channel) => channel,
            Endpoint::Processor(processor) => {
                return Box::pin(self.process(&processor, request)).await;
            }
            // This comes before the body is parsed, since a webhook's body is not a CloudEvent.
            Endpoint::Broken(why) => return Err(Problem::not_stored("the channel", &why.into())),
        };
        let IngressPolicy { guard, wrapper, jobs } = channel.ingress_policy.lock().clone();
        let pass =
            self.admit(guard.as_deref(), request.headers(), request.extensions().get()).await?;
        let is_wrapped = wrapper.is_some();
        let success = wrapper.as_ref().map_or(StatusCode::ACCEPTED, |wrapper| wrapper.success());
        let (mut events, memory) = match self.reader.read(request, wrapper).await? {
            (Content::Events(events), memory) => (events, memory),
            (Content::Challenge(text), _) => {
                return Ok(([(X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response());
            }
        };
        pass.map_or(Ok(()), |pass| pass.check(&events))?;
        if !is_wrapped && !channel.admits_producers() {
            let detail =
                format!("{} is being removed, or takes no events from outside", channel.label());
            return Err(Problem::new(StatusCode::NOT_FOUND, detail));
        }
        let mut spans = traced.map(|path| begin_spans(&mut events, &path)).unwrap_or_default();
        let location =
            jobs.filter(|_| events.len() == 1).map(|jobs| status_path(&*jobs, &events[0]));
        let stored = match memory.bytes() {
            // For small bodies, the length of the channel's queue is bound enough.
            ..=LARGE_BYTES => channel.append_new(events, Arrival::Posted).await,
            // The channel's queue keeps the events if the producer disconnects, so a task holds
            // their memory reservation until they are stored.
            _ => {
                let channel = channel.clone();
                let store =
                    async move { (channel.append_new(events, Arrival::Posted).await, memory).0 };
                tokio::spawn(store).await.unwrap_or(Err(AppendError::Closed))
            }
        };
        let repeats = stored.map_err(|error| {
            spans.iter_mut().for_each(|span| span.fail(&error.to_string()));
            Problem::not_stored(channel.label(), &error)
        })?;
        let mut response = match location {
            None => success.into_response(),
            Some(path) => (success, [(LOCATION, path)]).into_response(),
        };
        if repeats > 0 {
            response.headers_mut().insert(REPEATS, repeats.into());
        }
        Ok(response)
    }
}

/// Starts a span for each event and writes it into the event's `traceparent`, so that the spans of
/// its deliveries become children of it.
fn begin_spans(events: &mut [Event], path: &str) -> Vec<Span> {
    let begin = |event: &mut Event| {
        let span = span_for(
            event,
            format!("receive {path}"),
            SpanKind::Server,
            ("url.path", path.to_owned()),
        )?;
        *event = in_span(event, &span);
        Some(span)
    };
    events.iter_mut().filter_map(begin).collect()
}
