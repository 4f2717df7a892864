//! An EventTransform: it forwards the result to its sink, or without one replies with it.

use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::Failure;
use leat_dispatcher::{Credentials, Outcome, Request, Retryability, Target};
use leat_event::Event;
use leat_platform::memory::PARSING;
use leat_platform::unblock;
use leat_transform::{Expression, Plain};
use tokio::sync::Semaphore;

/// Parsed JSON takes up to this many times the size of its text.
const PARSED_FACTOR: usize = 24;
/// Each evaluation reserves at least this much, which also bounds the threads of all together.
const LEAST_BYTES: usize = 2 * 1024 * 1024;

#[derive(Debug)]
pub struct Transform {
    expression: Expression,
    sink: Option<TransformSink>,
    reply: ReplyRule,
    max_data_bytes: usize,
    /// This is worked out once, since asking each time would never end in a loop of transforms.
    ends_in_channel: bool,
    /// A slow expression occupies no more threads than there are cores.
    turns: Arc<Semaphore>,
}

#[derive(Debug)]
pub struct TransformSink {
    pub target: Arc<dyn Target>,
    pub credentials: Option<Arc<Credentials>>,
}

/// What becomes of the sink's reply.
#[derive(Debug, Clone)]
pub enum ReplyRule {
    PassBack,
    Discard,
    Transform(Expression),
}

impl Transform {
    pub fn new(
        expression: Expression,
        sink: Option<TransformSink>,
        reply: ReplyRule,
        max_data_bytes: usize,
    ) -> Self {
        let cores = tokio::runtime::Handle::current().metrics().num_workers();
        let ends_in_channel = sink.as_ref().is_none_or(|sink| sink.target.is_channel());
        Self {
            expression,
            sink,
            reply,
            max_data_bytes,
            ends_in_channel,
            turns: Semaphore::new(cores).into(),
        }
    }

    async fn apply(
        &self,
        expression: &Expression,
        event: &Event,
        plain: Plain,
    ) -> Result<Vec<Event>, Outcome> {
        let (turn, mut memory) = (self.turns.clone().acquire_owned().await, PARSING.take(0));
        memory.grow_to(LEAST_BYTES.max(PARSED_FACTOR * event.stored_len()), PARSING.limit()).await;
        let (expression, event) = (expression.clone(), event.clone());
        let made = unblock(move || (expression.transform(&event, plain), turn, memory).0).await;
        let refusal = |cause: String| {
            Outcome::Failed(
                Failure::quoting("cannot transform it", &cause),
                Retryability::Permanent,
            )
        };
        let made = made.map_err(|_| Outcome::withdrawn())?.map_err(refusal)?;
        let limit = self.max_data_bytes;
        match made.iter().filter_map(Event::data).any(|data| data.len() > limit) {
            true => Err(refusal(format!(
                "the result passes the limit of {limit} bytes; see --max-body-size"
            ))),
            false => Ok(made),
        }
    }

    /// Returns the replies. A failure part of the way makes the sender repeat all of it.
    async fn run(&self, request: Request<'_>) -> Result<Vec<Event>, Outcome> {
        let in_reply = if request.sender.is_none() { Plain::IsData } else { Plain::IsRefused };
        let plain = if self.sink.is_some() { Plain::IsData } else { in_reply };
        let made = self.apply(&self.expression, request.event, plain).await?;
        if made.is_empty() {
            return Err(Outcome::Dropped("the transform's result is undefined".into()));
        }
        let Some(TransformSink { target: sink, credentials }) = &self.sink else {
            let why = "the EventTransform has no sink, and this sender has nowhere to put a reply; give it a sink";
            return if request.routes_replies {
                Ok(made)
            } else {
                Err(Outcome::Unavailable(why.into()))
            };
        };
        let wants_reply = request.wants_reply && !matches!(self.reply, ReplyRule::Discard);
        let onward = Request {
            credentials: credentials.as_deref(),
            wants_reply,
            routes_replies: wants_reply && request.routes_replies,
            takes_bare_reply: matches!(self.reply, ReplyRule::Transform(_)),
            ..request
        };
        let (mut replies, mut bytes) = (Vec::new(), 0);
        for event in &made {
            let answers = match sink.deliver(Request { event, ..onward }).await {
                Outcome::Accepted(answers) => answers,
                Outcome::Dropped(_) if made.len() > 1 => continue,
                other => return Err(other),
            };
            for answer in answers.into_iter().filter(|_| wants_reply) {
                bytes += answer.stored_len();
                match &self.reply {
                    ReplyRule::Transform(_) if is_empty(&answer) => {}
                    ReplyRule::Transform(expression) => {
                        replies.extend(self.apply(expression, &answer, in_reply).await?)
                    }
                    ReplyRule::PassBack | ReplyRule::Discard => replies.push(answer),
                }
            }
            if bytes > 2 * self.max_data_bytes && made.len() > 1 {
                let message =
                    "the sink's replies to the results are too large together; set reply.discard";
                return Err(Outcome::failed("", message, Retryability::Permanent));
            }
        }
        Ok(replies)
    }
}

/// Whether the event only stands for an answer without a body.
fn is_empty(answer: &Event) -> bool {
    answer.data().is_none() && answer.text("type").as_deref() == Some(leat_event::http::BARE)
}

#[async_trait]
impl Target for Transform {
    async fn deliver(&self, request: Request<'_>) -> Outcome {
        self.run(request).await.map_or_else(|other| other, Outcome::Accepted)
    }

    async fn probe(&self) -> Result<(), String> {
        let Some(TransformSink { target: sink, .. }) = &self.sink else { return Ok(()) };
        // One of Leat's own endpoints has its own findings, and may lead back here.
        if sink.is_local() {
            Ok(())
        } else {
            let named = format!("its sink {}", sink.address());
            sink.probe().await.map_err(|why| format!("{}: {why}", named.trim_end()))
        }
    }

    fn is_channel(&self) -> bool {
        self.ends_in_channel
    }

    fn address(&self) -> &str {
        ""
    }
}
