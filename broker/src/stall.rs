use std::collections::HashMap;

use leat_channel::SubscriberId;

/// Why a subscriber's events stand still. The cause holds no counts or times, since it goes into a
/// condition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stall {
    pub reason: StallReason,
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StallReason {
    Paused,
    /// An earlier subscriber has to deliver its events first.
    Order,
    Storage,
    /// A destination is down, full or missing.
    Sink,
    RateLimit,
    /// Attempts are under way, and none has ended.
    NoAnswer,
    Retry,
    Memory,
    /// Events that may be due wait behind others that are not.
    Delay,
    Unknown,
}

/// The stalls of a channel, each with the subscriber's count of settled events at the time. The
/// count is `None` if only some partitions stand still.
pub(crate) type Stalls = HashMap<SubscriberId, (Option<u64>, Stall)>;

impl StallReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Paused => "Paused",
            Self::Order => "Order",
            Self::Storage => "Storage",
            Self::Sink => "Sink",
            Self::RateLimit => "RateLimit",
            Self::NoAnswer => "NoAnswer",
            Self::Retry => "Retry",
            Self::Memory => "Memory",
            Self::Delay => "Delay",
            Self::Unknown => "Unknown",
        }
    }
}
