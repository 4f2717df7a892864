//! A circuit breaker. It lets one probe at a time through to a sink that is down, and more and more
//! attempts once the sink answers.
//!
//! An event that has failed before may itself be the cause of the failure. So it is used as a probe
//! only when no first attempt waits, and its failure does not mark a sink as down that answers
//! other events.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::{Outcome, Retryability};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A sink that has answered within this time counts as up.
const RECENT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// One queue of waiting tasks for first attempts, and one for retries. Only the task at the
    /// front of each looks at the state.
    waiters: [tokio::sync::Mutex<()>; 2],
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Counts the failed probes. The outcome of an attempt that was admitted in an earlier round
    /// does not change the state.
    round: u64,
    /// How many attempts may be under way. It is `None` until the first outage.
    window: Option<usize>,
    running: usize,
    /// While the sink is down, this holds the time of the next probe and the pause before it.
    probe: Option<(Instant, Duration)>,
    last_answer: Option<Instant>,
}

/// The right to make one attempt.
pub(crate) struct Permit<'a> {
    breaker: &'a Breaker,
    round: u64,
    is_retry: bool,
}

/// Returns the pause that follows `last`. Both the breaker's probes and held events back off in
/// this way.
pub(crate) fn next_pause(last: Option<Duration>) -> Duration {
    last.map_or(FIRST_PAUSE, |last| last.saturating_mul(2).clamp(FIRST_PAUSE, LONGEST_PAUSE))
}

impl Breaker {
    pub async fn admit(&self, is_retry: bool) -> Permit<'_> {
        let _first = self.waiters[usize::from(is_retry)].lock().await;
        loop {
            let mut changed = std::pin::pin!(self.changed.notified());
            changed.as_mut().enable();
            let due = {
                let mut state = self.state.lock();
                let due = state.probe.map(|(due, _)| due).filter(|due| *due > Instant::now());
                let gives_way =
                    is_retry && state.probe.is_some() && self.waiters[0].try_lock().is_err();
                if due.is_none()
                    && !gives_way
                    && state.window.is_none_or(|window| state.running < window)
                {
                    state.running += 1;
                    return Permit { breaker: self, round: state.round, is_retry };
                }
                // The first attempt that this retry gives way to may be cancelled without a
                // notification, so the retry looks again after a while.
                due.or(gives_way.then(|| Instant::now() + RECENT))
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

    /// Forgets the sink's state, for when the subscriber gets another address.
    pub fn reset(&self) {
        let mut state = self.state.lock();
        *state = State { round: state.round + 1, ..State::default() };
        self.changed.notify_waiters();
    }
}

impl Permit<'_> {
    /// Whether the sink has been found down since this permit was given.
    pub fn is_stale(&self) -> bool {
        self.breaker.state.lock().round != self.round
    }

    /// Records the outcome in the breaker. Returns true if the event is to be held because the sink
    /// is down, in which case no attempt is counted.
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
            state.probe.is_none() && state.last_answer.is_some_and(|at| at.elapsed() < RECENT);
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
