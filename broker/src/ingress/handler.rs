//! Answers a request: finds its endpoint, checks its token, reads its events and stores them.

use std::time::Instant;

use axum::extract::Request;
use axum::http::header::{ALLOW, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_channel::AppendError;
use leat_dispatcher::{in_span, span_for};
use leat_event::Event;
use leat_platform::telemetry::{self, Span, SpanKind};

use super::reader::LARGE_BYTES;
use super::{Content, EventReader, Problem};
use crate::channel::IngressPolicy;
use crate::endpoint::Endpoint;
use crate::{Arrival, DataPlane};

const ALLOWED: HeaderValue = HeaderValue::from_static("POST, OPTIONS");

#[derive(Debug)]
pub struct Ingress {
    plane: DataPlane,
    reader: EventReader,
}

impl Ingress {
    pub fn new(plane: DataPlane, max_body_bytes: usize) -> Self {
        Self { plane, reader: EventReader::new(max_body_bytes) }
    }

    pub async fn handle(&self, request: Request) -> Response {
        let started = Instant::now();
        let response = self.accept(request).await.unwrap_or_else(Problem::into_response);
        self.plane.answers.note(response.status(), started.elapsed());
        response
    }

    async fn accept(&self, request: Request) -> Result<Response, Problem> {
        let path = request.uri().path();
        let endpoint = self.plane.endpoint(path.strip_suffix('/').unwrap_or(path));
        let endpoint = endpoint.ok_or_else(|| Problem::unknown_address(path))?;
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
        // This check comes before the body is parsed, since a webhook's body is not a CloudEvent.
        if let Endpoint::Broken(why) = &endpoint {
            return Err(Problem::not_stored("the channel", &why.clone().into()));
        }
        let IngressPolicy { guard, wrapper } = endpoint.ingress_policy();
        guard.map_or(Ok(()), |guard| guard.check(Some(request.headers())))?;
        let is_wrapped = wrapper.is_some();
        let success = wrapper.as_ref().map_or(StatusCode::ACCEPTED, |wrapper| wrapper.success());
        let (mut events, memory) = match self.reader.read(request, wrapper).await? {
            (Content::Events(events), memory) => (events, memory),
            (Content::Challenge(text), _) => {
                return Ok(([(X_CONTENT_TYPE_OPTIONS, "nosniff")], text).into_response());
            }
        };
        let label = match &endpoint {
            Endpoint::Channel(channel) if !is_wrapped && !channel.admits_producers() => {
                let detail = format!(
                    "{} is being removed, or takes no events from outside",
                    channel.label()
                );
                return Err(Problem::new(StatusCode::NOT_FOUND, detail));
            }
            Endpoint::Channel(channel) => channel.label(),
            Endpoint::Printer(_) => "the LogSink",
            Endpoint::Broken(_) => "the channel",
        };
        let mut spans = traced.map(|path| begin_spans(&mut events, &path)).unwrap_or_default();
        let stored = match memory.bytes() {
            // For small bodies, the length of the channel's queue is bound enough.
            ..=LARGE_BYTES => endpoint.accept(events, Arrival::Posted).await,
            // The channel's queue keeps the events if the producer disconnects, so a task holds
            // their memory reservation until they are stored.
            _ => {
                let endpoint = endpoint.clone();
                let store =
                    async move { (endpoint.accept(events, Arrival::Posted).await, memory).0 };
                tokio::spawn(store).await.unwrap_or(Err(AppendError::Closed))
            }
        };
        if let Err(error) = stored {
            spans.iter_mut().for_each(|span| span.fail(&error.to_string()));
            return Err(Problem::not_stored(label, &error));
        }
        Ok(success.into_response())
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
