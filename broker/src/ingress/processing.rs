//! Answers a caller who posts to a processor. Nothing is stored on the way, so the caller gets the
//! outcome itself.

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use leat_dispatcher::{Outcome, Retryability};
use leat_event::http::{self, Format};
use leat_event::{Event, json};
use leat_platform::tokens::bearer;
use uuid::Uuid;

use super::{Content, Ingress, Problem};
use crate::processors::{Processor, Work};

/// The replies to the events of one batch may take this much together.
const MAX_REPLY_BYTES: usize = 32 * 1024 * 1024;

impl Ingress {
    pub(super) async fn process(
        &self,
        processor: &Processor,
        mut request: Request,
    ) -> Result<Response, Problem> {
        match &processor.work {
            Work::Events(_) => {}
            Work::EventsOrJson(_) => {
                http::mark_bare(request.headers_mut(), &Uuid::new_v4().to_string())
            }
            Work::Pull(..) => {
                let detail = "a PullSink stores no events; send them to a Broker, and pull them \
                              with POST to this address and /receive";
                return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
            }
        }
        let pass = self
            .admit(processor.guard.as_deref(), request.headers(), request.extensions().get())
            .await?;
        let token = bearer(request.headers()).map(str::to_owned);
        let (Content::Events(events), _memory) = self.reader.read(request, None).await? else {
            return Ok(StatusCode::OK.into_response());
        };
        pass.map_or(Ok(()), |pass| pass.check(&events))?;
        let (mut replies, mut bytes) = (Vec::new(), 0);
        for event in &events {
            if bytes > MAX_REPLY_BYTES {
                return Err(Problem::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the replies are too large together; post a smaller batch",
                ));
            }
            let request = leat_dispatcher::Request::for_caller(event, &processor.namespace);
            let made = replies_in(
                processor
                    .process(leat_dispatcher::Request { caller_token: token.as_deref(), ..request })
                    .await,
            )?;
            bytes += made.iter().map(Event::stored_len).sum::<usize>();
            replies.extend(made);
        }
        Ok(answer(&replies))
    }
}

fn replies_in(outcome: Outcome) -> Result<Vec<Event>, Problem> {
    match outcome {
        Outcome::Accepted(replies) => Ok(replies),
        Outcome::Dropped(_) => Ok(Vec::new()),
        Outcome::Unavailable(_) => Err(Problem::not_ready()),
        Outcome::Failed(_, Retryability::Unreachable) => Err(Problem::new(
            StatusCode::BAD_GATEWAY,
            "its sink does not answer; see `leat doctor`",
        )),
        Outcome::Failed(failure, retryability) => {
            let usual = if matches!(retryability, Retryability::Retry(_)) {
                StatusCode::BAD_GATEWAY
            } else {
                StatusCode::UNPROCESSABLE_ENTITY
            };
            let status = failure
                .status
                .filter(|status| *status >= 400)
                .and_then(|status| StatusCode::from_u16(status).ok());
            let detail = match failure.decoded_response() {
                cause if failure.status.is_none() && !cause.is_empty() => {
                    format!("{}: {}", failure.message, String::from_utf8_lossy(&cause))
                }
                _ => failure.message,
            };
            Err(Problem::new(status.unwrap_or(usual), detail))
        }
    }
}

fn answer(replies: &[Event]) -> Response {
    match replies {
        [] => StatusCode::ACCEPTED.into_response(),
        [only] => {
            let mut response = Response::new(Body::empty());
            *response.body_mut() =
                http::encode(only, Format::Binary, response.headers_mut()).into();
            response
        }
        several => (
            [(CONTENT_TYPE, http::BATCH)],
            json::array_of(&Vec::from_iter(several.iter().map(json::encode))),
        )
            .into_response(),
    }
}
