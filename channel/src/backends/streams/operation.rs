//! What a replica appends to the state stream, as JSON. This is a stored format.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::rotation::{Rotation, Step};
use crate::{FailedDelivery, Fate, Offset, Parked, Partition, Position, Progress, SubscriberId};

pub(super) const VERSION: u32 = 1;
/// A dead letter's number has its stream's generation above this many bits, and its offset in them.
pub(super) const GENERATION_SHIFT: u32 = 40;

/// One opening of a channel by one replica: the replica's id, a slash, and a random part.
pub(super) type Member = String;

/// One message of the state stream. One without operations is a heartbeat.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Batch<Op = Operation> {
    pub version: u32,
    /// The batch counts only for the state that has this id.
    pub state: Uuid,
    pub member: Member,
    /// A member's batches are numbered, so that one which timed out and arrives late is ignored.
    pub sequence: u64,
    pub time: Timestamp,
    pub operations: Vec<Op>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Operation {
    /// Gives a new state the batch's id. The first one counts.
    Begin {
        partitions: u32,
        /// Where the events were under an earlier state, which was lost.
        #[serde(default)]
        rotations: BTreeMap<Partition, Rotation>,
    },
    /// Removes the members that are earlier runs of the same replica.
    Join,
    Leave,
    /// Removes a member, unless it has written since that batch.
    Expire {
        member: Member,
        sequence: u64,
    },
    /// Offers to deliver for a subscriber. A new one is refused without a start in each partition.
    Serve {
        id: SubscriberId,
        starts: Vec<Offset>,
        filter_history: Option<String>,
    },
    /// With `deletes`, the subscriber is forgotten unless another member serves it.
    Withdraw {
        id: SubscriberId,
        deletes: bool,
    },
    /// Forgets a subscriber that no member has served since that time.
    Forget {
        id: SubscriberId,
        unserved_since: Timestamp,
    },
    /// It counts only while the grant with that epoch lasts.
    AsOwner {
        id: SubscriberId,
        partition: Partition,
        epoch: u64,
        change: Change,
    },
    Metadata {
        key: String,
        text: Option<String>,
    },
    /// Lists a letter that is in its stream. It is refused if that part of the stream was given up.
    AddLetter {
        number: u64,
        key: LetterKey,
    },
    /// Records a fate, and removes the letter of that number.
    Fate {
        number: Option<u64>,
        fate: Box<Fate>,
    },
    /// Gives up the numbers below this one. It is refused if a letter has one.
    DropLetters {
        below: u64,
    },
    /// Removes the letters that their stream no longer has.
    LoseLetters {
        numbers: Range<u64>,
    },
    /// Takes every subscriber back to where these partitions now end, or to the beginning of a stream that
    /// was replaced. The state gets a new id, so that every replica opens the channel again.
    Reset {
        partitions: Vec<(Partition, Offset)>,
        id: Uuid,
    },
    /// It counts only while that generation is the partition's current one.
    Rotate {
        partition: Partition,
        generation: u64,
        step: Step,
    },
    /// Reports that a replica knew the channel with another state.
    NoteReplacement,
    AcknowledgeLosses,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Change {
    Progress {
        progress: Progress,
        released: Vec<Offset>,
    },
    Park {
        offset: Offset,
        parked: Parked,
    },
    FilterHistory(String),
    /// The server no longer has the events at these offsets.
    Trimmed(Range<Offset>),
    /// Hands the partition on.
    Release,
}

/// Identifies a dead letter by its subscriber, its position, and its event's time in microseconds.
/// The time tells apart the events that had one position in two streams of the same name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct LetterKey(pub SubscriberId, pub Partition, pub Offset, pub i64);

impl From<&FailedDelivery> for LetterKey {
    fn from(delivery: &FailedDelivery) -> Self {
        let Position { partition, offset } = delivery.position;
        Self(delivery.subscriber.clone(), partition, offset, delivery.stored_at.as_microsecond())
    }
}
