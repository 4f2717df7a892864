//! What the log needs of a server.

use std::fmt::Debug;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderMap;
use jiff::Timestamp;

use crate::{LogError, Offset, Partition};

/// What a stream holds for its channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The number is that of the generation. It stays zero on a server that can drop the start of a stream.
    Events(Partition, u64),
    State,
    /// Each time that the queue is emptied, a stream with the next number replaces the last.
    DeadLetters(u64),
}

impl Purpose {
    /// The end of the stream's name. This is a stored format.
    pub fn suffix(self) -> String {
        match self {
            Self::Events(partition, 0) => partition.to_string(),
            Self::Events(partition, generation) => format!("{partition}-{generation}"),
            Self::State => "state".into(),
            Self::DeadLetters(generation) => format!("letters{generation}"),
        }
    }
}

/// The streams of one channel.
pub trait Streams: Debug + Send + Sync {
    /// The server's name in messages, such as "NATS".
    fn server(&self) -> &'static str;

    /// Whether [`Stream::drop_below`] does anything.
    fn can_drop(&self) -> bool;

    /// Returns a handle, and makes no request.
    fn stream(&self, purpose: Purpose) -> Arc<dyn Stream>;
}

/// One stream. Its offsets start at zero, and have gaps only where messages were deleted. Every call
/// gives up by itself if the server does not answer.
#[async_trait]
pub trait Stream: Debug + Send + Sync {
    fn name(&self) -> &str;

    /// Asks the stream's leader. Returns `None` if the stream does not exist.
    async fn inspect(&self) -> Result<Option<Info>, LogError>;

    /// Creates the stream. It is no error if another replica has just done so.
    async fn create(&self) -> Result<(), LogError>;

    /// Checks that an existing stream suits Leat, and brings its settings up to date.
    async fn adopt(&self) -> Result<(), LogError> {
        Ok(())
    }

    async fn delete(&self) -> Result<(), LogError>;

    /// Appends in order, and returns once the server has acknowledged all. The result is the number
    /// of messages that it dropped as duplicates.
    async fn append(&self, messages: Vec<Outgoing>) -> Result<usize, Refusal>;

    /// Starts to read at `from`, or at the first message after it that the server still has.
    async fn open(&self, from: Offset) -> Result<Box<dyn Cursor>, LogError>;

    async fn drop_below(&self, _offset: Offset) -> Result<(), LogError> {
        Ok(())
    }
}

#[async_trait]
pub trait Cursor: Send + Sync {
    /// Returns the next messages in order, or none after a few seconds. After an error, or if the
    /// call is cancelled, the cursor must not be used again.
    async fn next(&mut self) -> Result<Vec<Message>, LogError>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Info {
    /// From the first message that the server keeps to just beyond the last that it has acknowledged.
    pub offsets: Range<Offset>,
    /// How many servers have a copy.
    pub replicas: usize,
    /// Whether the stream ends with the servers' processes.
    pub is_volatile: bool,
}

#[derive(Debug, Clone)]
pub struct Message {
    pub offset: Offset,
    /// When the server stored it.
    pub time: Timestamp,
    /// Only a message that another program wrote has headers.
    pub headers: Option<Box<HeaderMap>>,
    pub payload: Bytes,
}

#[derive(Debug, Clone)]
pub struct Outgoing {
    pub payload: Bytes,
    /// A server that keeps a dedup window drops a message whose id it has seen.
    pub id: Option<String>,
}

impl From<Vec<u8>> for Outgoing {
    fn from(payload: Vec<u8>) -> Self {
        Self { payload: payload.into(), id: None }
    }
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Refusal {
    #[error("the server takes no message of {size} bytes, since its limit is {limit}")]
    TooLarge { size: u64, limit: u64 },
    /// The stream or the server has no room.
    #[error(transparent)]
    Full(LogError),
    #[error(transparent)]
    Failed(#[from] LogError),
}

impl From<Refusal> for LogError {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.to_string())
    }
}

impl dyn Stream {
    pub(super) async fn offsets(&self) -> Result<Range<Offset>, LogError> {
        let missing = || LogError::new(format!("the stream {} has been deleted", self.name()));
        Ok(self.inspect().await?.ok_or_else(missing)?.offsets)
    }

    /// Creates the stream unless it exists, and returns whether it had to.
    pub(super) async fn ensure(&self) -> Result<bool, LogError> {
        match self.inspect().await? {
            Some(_) => self.adopt().await.map(|()| false),
            None => self.create().await.map(|()| true),
        }
    }

    /// The error for a cursor that gets nothing although the stream holds more.
    pub(super) fn withholding(&self) -> LogError {
        LogError::new(format!("the stream {} withholds its messages", self.name()))
    }

    /// Returns the next messages of a cursor that has yet to reach `end`. There are none only if the
    /// server has deleted all below `end`.
    pub(super) async fn next_below(
        &self,
        cursor: &mut dyn Cursor,
        end: Offset,
    ) -> Result<Vec<Message>, LogError> {
        let messages = cursor.next().await?;
        if messages.is_empty() && self.offsets().await?.start < end {
            return Err(self.withholding());
        }
        Ok(messages)
    }

    /// Hands the messages at those offsets to `take`, until it breaks off.
    pub(super) async fn scan(
        &self,
        offsets: Range<Offset>,
        mut take: impl FnMut(Message) -> ControlFlow<()> + Send,
    ) -> Result<(), LogError> {
        if offsets.is_empty() {
            return Ok(());
        }
        let mut cursor = self.open(offsets.start).await?;
        loop {
            let messages = self.next_below(&mut *cursor, offsets.end).await?;
            let is_last = messages.last().is_none_or(|last| last.offset + 1 >= offsets.end);
            let mut wanted = messages.into_iter().filter(|message| message.offset < offsets.end);
            if wanted.try_for_each(&mut take).is_break() || is_last {
                return Ok(());
            }
        }
    }
}
