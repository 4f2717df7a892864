use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// Timers are coarse, so a turn that is late by up to this much does not delay the following ones.
const SLACK: Duration = Duration::from_millis(10);

/// Spaces turns evenly, in the order in which they are asked for. Idle time earns no burst.
#[derive(Debug, Default)]
pub struct Pacer {
    last: Mutex<Option<Instant>>,
}

impl Pacer {
    /// Waits for the next turn. A wait that is cancelled does not use up a turn.
    pub async fn wait(&self, interval: Duration) {
        if interval.is_zero() {
            return;
        }
        let mut last = self.last.lock().await;
        let due = last.map_or_else(Instant::now, |last| last + interval);
        if due > Instant::now() {
            sleep_until(due).await;
        }
        *last = Some(if due.elapsed() > SLACK { Instant::now() } else { due });
    }
}
