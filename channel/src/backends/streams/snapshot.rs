//! Reads the state from its stream. Now and then a replica writes the whole state there, as JSON in
//! [parts](super::parts), so that the server may drop what came before. This is a stored format.

use std::ops::{ControlFlow, Range};

use leat_platform::unblock;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::operation::{Batch, Member, VERSION};
use super::parts::{self, Assembler, Part};
use super::state::State;
use super::{Message, Stream};
use crate::{LogError, Offset};

/// A snapshot is due after this many bytes of operations, or half its own size if that is more.
const FEWEST_BYTES_BETWEEN: u64 = 256 * 1024;
/// The search for the last snapshot reads this many messages first, and then eight times as many.
const FIRST_SEARCH: u64 = 512;

#[derive(Serialize, Deserialize)]
struct Snapshot {
    version: u32,
    /// The state is the result of the messages below this offset.
    next: Offset,
    state: State,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// The state as far as this process has read it.
#[derive(Debug, Default)]
pub(super) struct View {
    pub state: State,
    pub next: Offset,
    /// The size of the last snapshot.
    pub snapshot_bytes: u64,
    /// The bytes of operations since then.
    bytes_since: u64,
    /// The number of this member's last batch, and which of its operations have counted.
    pub own: (u64, Option<Vec<bool>>),
}

impl View {
    /// Reads the last snapshot, and all that follows it.
    pub async fn load(stream: &(dyn Stream + 'static), member: &Member) -> Result<Self, LogError> {
        let offsets = stream.offsets().await?;
        let (mut view, mut result) = (Self::last_snapshot(stream, offsets.clone()).await?, Ok(()));
        let unread = view.next..offsets.end;
        let apply = |message| {
            result = view.apply(&message, member);
            if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        stream.scan(unread, apply).await?;
        result.map(|()| view)
    }

    async fn last_snapshot(
        stream: &(dyn Stream + 'static),
        offsets: Range<Offset>,
    ) -> Result<Self, LogError> {
        let mut span = FIRST_SEARCH;
        loop {
            let from = offsets.end.checked_sub(span).unwrap_or_default().max(offsets.start);
            let (mut assembler, mut last) = (Assembler::default(), None);
            let collect = |message| {
                last = assembler.add(&message).or(last.take());
                ControlFlow::Continue(())
            };
            stream.scan(from..offsets.end, collect).await?;
            if let Some((first, json)) = last {
                let snapshot_bytes = json.len() as u64;
                let Snapshot { next, state, .. } = unblock(move || parse(&json)).await??;
                // A replica that was frozen may have written a snapshot that is too old to go on from.
                if next >= offsets.start {
                    return Ok(Self { state, next, snapshot_bytes, ..Self::default() });
                }
                return Box::pin(Self::last_snapshot(stream, offsets.start..first)).await;
            }
            match from {
                Offset::ZERO => return Ok(Self::default()),
                _ if from > offsets.start => span *= 8,
                _ => {
                    return Err(LogError::new(format!(
                        "the start of the stream {} was deleted, by a purge or a policy; delete the \
                         whole stream, and Leat sends the retained events again",
                        stream.name()
                    )));
                }
            }
        }
    }

    /// Fails if the message is not the next one, or if a newer Leat wrote it.
    pub fn apply(&mut self, message: &Message, member: &Member) -> Result<(), LogError> {
        if message.offset != self.next {
            return Err(LogError::new("the server has dropped state that was not read yet"));
        }
        if let Some(Part { index, count, bytes, .. }) = Part::of(message) {
            if count.checked_sub(1) == Some(index) {
                self.bytes_since = 0;
                self.snapshot_bytes = parts::whole_len(count, bytes.len());
            }
        } else if let Ok(Versioned { version }) = serde_json::from_slice(&message.payload) {
            check(version)?;
            self.bytes_since += message.payload.len() as u64;
            if let Ok(batch) = serde_json::from_slice::<Batch>(&message.payload) {
                let own = (batch.member == *member && batch.sequence > self.own.0)
                    .then_some(batch.sequence);
                let counted = self.state.apply(batch);
                if let Some(sequence) = own {
                    self.own = (sequence, counted);
                }
            }
        }
        self.next += 1;
        Ok(())
    }

    /// The first member writes the snapshots, and the others only if it fails to.
    pub fn is_snapshot_due(&self, member: &Member) -> bool {
        let patience = if self.state.members.keys().next() == Some(member) { 1 } else { 2 };
        self.bytes_since > patience * FEWEST_BYTES_BETWEEN.max(self.snapshot_bytes / 2)
    }

    /// Whether the state has changed since the last snapshot, other than by a few heartbeats.
    pub fn has_changed(&self) -> bool {
        self.bytes_since > FEWEST_BYTES_BETWEEN / 16
    }
}

/// Writes `state`, which is the result of the messages below `next`.
pub(super) async fn write(stream: &dyn Stream, state: State, next: Offset) -> Result<(), LogError> {
    let encode = move || {
        let json = serde_json::to_vec(&Snapshot { version: VERSION, next, state });
        json.map(|json| parts::split(Uuid::new_v4(), &json))
    };
    let parts = unblock(encode).await?.map_err(|error| LogError::new(error.to_string()))?;
    Ok(stream.append(parts).await.map(drop)?)
}

fn parse(json: &[u8]) -> Result<Snapshot, LogError> {
    let damaged = |error| LogError::new(format!("the snapshot of its state is damaged: {error}"));
    check(serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version)?;
    serde_json::from_slice(json).map_err(damaged)
}

fn check(version: u32) -> Result<(), LogError> {
    if version > VERSION {
        return Err(LogError::new("a newer Leat has written its state; run that one"));
    }
    Ok(())
}
