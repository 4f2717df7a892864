use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

const QUIET_PERIOD: Duration = Duration::from_secs(10);

/// Keeps a recurring message to one log line every ten seconds.
#[derive(Default)]
pub struct LogThrottle(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    quiet_until: Option<Instant>,
    unlogged: u64,
    latest: Option<Box<dyn FnOnce(u64) + Send>>,
}

impl LogThrottle {
    /// Calls `write` with the number of occurrences that its line stands for. It is called at once
    /// if no line was written in the last ten seconds. Otherwise only the latest `write` is called,
    /// when those are over.
    pub fn log(&self, write: impl FnOnce(u64) + Send + 'static) {
        let mut state = self.0.lock();
        state.unlogged += 1;
        let is_first_held = state.latest.replace(Box::new(write)).is_none();
        match state.quiet_until.filter(|until| *until > Instant::now()) {
            None => state.flush(),
            // A thread outside the runtime cannot set a timer, so the next occurrence reports its
            // count.
            Some(until) => {
                if is_first_held && let Ok(runtime) = Handle::try_current() {
                    let state = self.0.clone();
                    runtime.spawn(async move {
                        sleep_until(until).await;
                        state.lock().flush();
                    });
                }
            }
        }
    }
}

impl State {
    fn flush(&mut self) {
        if let Some(write) = self.latest.take() {
            self.quiet_until = Some(Instant::now() + QUIET_PERIOD);
            write(std::mem::take(&mut self.unlogged));
        }
    }
}

impl fmt::Debug for LogThrottle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LogThrottle")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_gives_its_first_line_and_then_one_for_the_rest() {
        let (throttle, lines) = (LogThrottle::default(), Arc::new(Mutex::new(Vec::new())));
        for number in 0..5 {
            let lines = lines.clone();
            throttle.log(move |times| lines.lock().push((number, times)));
        }
        assert_eq!(*lines.lock(), [(0, 1)]);
        tokio::time::sleep(2 * QUIET_PERIOD).await;
        assert_eq!(*lines.lock(), [(0, 1), (4, 4)]);
    }
}
