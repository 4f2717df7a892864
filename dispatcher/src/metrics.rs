use leat_platform::metrics::{Counter, Histogram};

/// What a subscriber has done in this process.
#[derive(Debug, Default)]
pub struct SubscriberMetrics {
    /// Events that entered a lane.
    pub matched: Counter,
    pub delivered: Counter,
    pub failed: Counter,
    /// The attempts among those two that were not an event's first.
    pub retries: Counter,
    pub sent_to_dead_letter_sink: Counter,
    pub buried: Counter,
    pub attempt_time: Histogram,
    /// From being stored until being delivered.
    pub latency: Histogram,
}
