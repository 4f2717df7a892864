use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const QUIET_PERIOD: Duration = Duration::from_secs(10);

/// Keeps a recurring error to one log line every ten seconds.
#[derive(Debug, Default)]
pub struct Repeats(Mutex<(Option<Instant>, u64)>);

impl Repeats {
    /// Notes one occurrence. If it is time to log, returns how many the line stands for.
    pub fn note(&self) -> Option<u64> {
        let (logged_at, unlogged) = &mut *self.0.lock();
        *unlogged += 1;
        if logged_at.is_some_and(|at| at.elapsed() < QUIET_PERIOD) {
            return None;
        }
        *logged_at = Some(Instant::now());
        Some(std::mem::take(unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_next_line_counts_what_was_left_out() {
        let repeats = Repeats::default();
        assert_eq!([repeats.note(), repeats.note(), repeats.note()], [Some(1), None, None]);
        tokio::time::advance(QUIET_PERIOD).await;
        assert_eq!(repeats.note(), Some(3));
    }
}
