use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep_until};

/// Timers are coarse, so a turn that is late by up to this much does not delay the following ones.
const SLACK: Duration = Duration::from_millis(10);

/// Spaces turns evenly, in the order in which they are asked for. Idle time earns no burst.
#[derive(Debug, Default)]
pub struct Pacer {
    last: Arc<Mutex<Option<Instant>>>,
}

/// One turn. The wait for the next counts from when this is dropped.
#[derive(Debug)]
pub struct RateTurn {
    last: OwnedMutexGuard<Option<Instant>>,
    due: Instant,
}

impl Pacer {
    /// Waits for the next turn. A wait that is cancelled does not use up a turn.
    pub async fn wait(&self, interval: Duration) {
        self.take_turn(interval).await;
    }

    /// Works like [`wait`](Self::wait), for a caller that may have to wait longer before it starts.
    pub(crate) async fn take_turn(&self, interval: Duration) -> Option<RateTurn> {
        if interval.is_zero() {
            return None;
        }
        let last = self.last.clone().lock_owned().await;
        let due = last.map_or_else(Instant::now, |last| last + interval);
        if due > Instant::now() {
            sleep_until(due).await;
        }
        Some(RateTurn { last, due })
    }
}

impl Drop for RateTurn {
    fn drop(&mut self) {
        *self.last = Some(if self.due.elapsed() > SLACK { Instant::now() } else { self.due });
    }
}
