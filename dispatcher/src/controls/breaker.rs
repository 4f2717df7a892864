//! Lets one probe at a time through to a sink that is down, then more and more.
//!
//! An event that has failed before may itself be the cause. So it probes only when no other waits, and
//! does not make a sink that answers others count as down.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::{Outcome, Retryability};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A sink that has answered this lately is up.
const LATELY: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// Of first attempts, and of retries. Only the first of each looks at the state.
    lines: [tokio::sync::Mutex<()>; 2],
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Counts the failed probes. What was let through before the latest has no say.
    round: u64,
    /// How many may be under way; `None` until the first outage.
    window: Option<usize>,
    running: usize,
    /// While it is down: when the next probe may go, and the pause before that.
    probe: Option<(Instant, Duration)>,
    last_answer: Option<Instant>,
}

/// The right to make one attempt.
pub(crate) struct Permit<'a> {
    breaker: &'a Breaker,
    round: u64,
    is_retry: bool,
}

/// Both the breaker's and a held event's.
pub(crate) fn next_pause(last: Option<Duration>) -> Duration {
    last.map_or(FIRST_PAUSE, |last| last.saturating_mul(2).clamp(FIRST_PAUSE, LONGEST_PAUSE))
}

impl Breaker {
    pub async fn admit(&self, is_retry: bool) -> Permit<'_> {
        let _first = self.lines[usize::from(is_retry)].lock().await;
        loop {
            let mut changed = std::pin::pin!(self.changed.notified());
            changed.as_mut().enable();
            let due = {
                let mut state = self.state.lock();
                let due = state.probe.map(|(due, _)| due).filter(|due| *due > Instant::now());
                let gives_way =
                    is_retry && state.probe.is_some() && self.lines[0].try_lock().is_err();
                if due.is_none()
                    && !gives_way
                    && state.window.is_none_or(|window| state.running < window)
                {
                    state.running += 1;
                    return Permit { breaker: self, round: state.round, is_retry };
                }
                // The one that it gives way to may leave without a word.
                due.or(gives_way.then(|| Instant::now() + LATELY))
            };
            tokio::select! {
                () = changed => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().probe.is_some()
    }

    /// For a sink at another address.
    pub fn reset(&self) {
        let mut state = self.state.lock();
        *state = State { round: state.round + 1, ..State::default() };
        self.changed.notify_waiters();
    }
}

impl Permit<'_> {
    /// Whether the sink has been found down since it was given.
    pub fn is_stale(&self) -> bool {
        self.breaker.state.lock().round != self.round
    }

    /// Says whether the event is held, rather than having had an attempt.
    pub fn holds(self, outcome: &Outcome, longest_wait: Duration) -> bool {
        let asked = match outcome {
            Outcome::Unavailable(_) => return false,
            Outcome::Failed(_, Retryability::Unreachable) => Some(None),
            Outcome::Failed(failure, Retryability::Retry(asked))
                if matches!(failure.status, Some(502..=504)) =>
            {
                Some(*asked)
            }
            Outcome::Accepted(_) | Outcome::Failed(..) => None,
        };
        let state = &mut *self.breaker.state.lock();
        let is_up =
            state.probe.is_none() && state.last_answer.is_some_and(|at| at.elapsed() < LATELY);
        match asked {
            _ if self.round != state.round => {}
            None => {
                state.window = state.window.map(|window| window.saturating_add(1));
                (state.probe, state.last_answer) = (None, Some(Instant::now()));
            }
            Some(None) if self.is_retry && is_up => {}
            Some(asked) => {
                let pause = next_pause(state.probe.map(|(_, last)| last));
                let due = Instant::now() + pause.max(asked.unwrap_or_default().min(longest_wait));
                (state.round, state.window, state.running, state.probe) =
                    (state.round + 1, Some(1), 0, Some((due, pause)));
            }
        }
        asked.is_some()
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut state = self.breaker.state.lock();
        state.running -= usize::from(self.round == state.round);
        self.breaker.changed.notify_waiters();
    }
}
