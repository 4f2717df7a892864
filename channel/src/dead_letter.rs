use std::sync::Arc;

use jiff::Timestamp;
use leat_event::Event;
use serde::{Deserialize, Serialize};

use crate::{Failure, Position, SubscriberId};

/// A full copy of an event that could not be delivered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeadLetter {
    pub event: Event,
    pub failed_delivery: FailedDelivery,
}

/// Says which subscriber's delivery of which record was given up, and why.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedDelivery {
    pub subscriber: SubscriberId,
    pub position: Position,
    pub stored_at: Timestamp,
    #[serde(rename = "buriedAt")]
    pub dead_lettered_at: Timestamp,
    pub attempts: u32,
    pub failure: Arc<Failure>,
    /// The event's data did not fit in the dead letter, and remains only in the log at `position`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_data: bool,
}

/// What became of a failed delivery that went to a dead-letter sink or has left the dead-letter
/// queue. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fate {
    #[serde(rename = "fate")]
    pub kind: FateKind,
    #[serde(rename = "closedAt")]
    pub recorded_at: Timestamp,
    #[serde(rename = "burial")]
    pub failed_delivery: FailedDelivery,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FateKind {
    SentToSink,
    Redriven,
    Purged,
    /// The subscriber has chosen to pass nothing on, as a transform does with an undefined result.
    Dropped,
}

/// What a log remembers of a delivery that is settled and not in the queue.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FateLookup {
    /// The delivery was never given up.
    NeverFailed,
    Found(Fate),
    /// The log does not keep every fate from that far back, so it cannot tell.
    Forgotten,
}

impl Fate {
    pub fn new(kind: FateKind, delivery: FailedDelivery) -> Self {
        Self { kind, recorded_at: Timestamp::now(), failed_delivery: delivery }
    }
}

impl DeadLetter {
    /// The stored form: the [`FailedDelivery`] as one line of JSON, then the stored event.
    pub(crate) fn to_stored(&self) -> Vec<u8> {
        let mut stored = serde_json::json!(self.failed_delivery).to_string().into_bytes();
        stored.push(b'\n');
        self.event.write_stored(&mut stored);
        stored
    }

    pub(crate) fn from_stored(stored: &[u8]) -> Option<Self> {
        let mut parts = stored.splitn(2, |&byte| byte == b'\n');
        let delivery = serde_json::from_slice(parts.next()?).ok()?;
        Some(Self { event: Event::from_stored(parts.next()?)?, failed_delivery: delivery })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_names_of_a_fate_stay_as_they_are() {
        let stored = serde_json::json!({
            "fate": "sentToSink",
            "closedAt": "2030-01-31T12:00:02Z",
            "burial": {
                "subscriber": "trigger/t",
                "position": {"partition": 0, "offset": 7},
                "storedAt": "2030-01-31T12:00:00Z",
                "buriedAt": "2030-01-31T12:00:01Z",
                "attempts": 4,
                "failure": crate::tests::parked(0).failure,
            },
        });
        assert_eq!(serde_json::json!(Fate::deserialize(&stored).unwrap()), stored);
    }
}
