//! Takes CloudEvents over HTTP. A 202 means that they are stored.

mod problem;
mod reader;

use axum::extract::Request;
use axum::http::header::ALLOW;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_channel::Origin;

pub use self::problem::Problem;
pub use self::reader::EventReader;
use crate::DataPlane;
use crate::endpoint::Endpoint;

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
        self.accept(request).await.unwrap_or_else(Problem::into_response)
    }

    async fn accept(&self, request: Request) -> Result<Response, Problem> {
        let path = request.uri().path();
        let endpoint = self.plane.endpoint(path.strip_suffix('/').unwrap_or(path));
        let endpoint = endpoint.ok_or_else(|| Problem::unknown_address(path))?;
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
        let (events, _memory) = self.reader.read(request).await?;
        let label = match &endpoint {
            Endpoint::Channel(channel) if !channel.admits_producers() => {
                let detail =
                    format!("{} is being removed, and takes no new events", channel.label());
                return Err(Problem::new(StatusCode::NOT_FOUND, detail));
            }
            Endpoint::Channel(channel) => channel.label(),
            Endpoint::Printer(_) => "the LogSink",
            Endpoint::Broken(_) => "the channel",
        };
        endpoint
            .accept(events, Origin::Producer)
            .await
            .map_err(|e| Problem::not_stored(label, &e))?;
        Ok(StatusCode::ACCEPTED.into_response())
    }
}
