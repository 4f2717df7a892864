use leat_platform::metrics::{Counter, Histogram};

/// What a subscriber has done in this process.
#[derive(Debug, Default)]
pub struct SubscriberMetrics {
    /// Counts the events that a dispatcher has accepted for delivery.
    pub matched: Counter,
    pub delivered: Counter,
    pub failed: Counter,
    /// Counts the events that the subscriber has chosen to drop.
    pub dropped: Counter,
    /// Counts the events that were parked because they were not due, except while deliveries failed.
    pub delayed: Counter,
    /// Counts the attempts in `delivered` and `failed` that were not an event's first.
    pub retries: Counter,
    pub sent_to_dead_letter_sink: Counter,
    pub dead_lettered: Counter,
    pub attempt_time: Histogram,
    /// The time from an event's being stored until its delivery.
    pub latency: Histogram,
}

impl SubscriberMetrics {
    /// How many events were delivered, dropped or given up.
    pub fn settled(&self) -> u64 {
        self.delivered.get()
            + self.dropped.get()
            + self.sent_to_dead_letter_sink.get()
            + self.dead_lettered.get()
    }

    /// A count that grows for as long as the subscriber gets on with its backlog.
    pub fn progress(&self) -> u64 {
        self.settled() + self.delayed.get()
    }
}
