//! A circuit breaker. It lets one probe at a time through to a sink that is down, and more and more
//! attempts once the sink answers.
//!
//! An event may itself be the cause of its failure. So a sink that has just taken other events is
//! not marked as down for it, and the failures of retries do not delay a probe with a new event.

use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::{Outcome, Retryability};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A sink counts as up if it has answered since this long before an attempt began.
const RECENT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// The queue of waiting tasks. Only the one at the front looks at the state.
    waiters: tokio::sync::Mutex<()>,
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
    /// The times are set while the sink is down.
    probe_times: Option<ProbeTimes>,
    /// The last pauses before a probe with an untried event, and before one with a retry.
    untried_pause: Option<Duration>,
    retry_pause: Option<Duration>,
    last_answer: Option<Instant>,
}

/// When the next probe may be sent, by the kind of event that it uses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ProbeTimes {
    pub untried: Instant,
    pub retry: Instant,
}

/// The right to make one attempt.
pub(crate) struct Permit<'a> {
    breaker: &'a Breaker,
    round: u64,
    is_retry: bool,
    admitted_at: Instant,
}

/// Returns the pause that follows `last`. Both the breaker's probes and held events back off in
/// this way.
pub(crate) fn next_pause(last: Option<Duration>) -> Duration {
    last.map_or(FIRST_PAUSE, |last| last.saturating_mul(2).clamp(FIRST_PAUSE, LONGEST_PAUSE))
}

impl Breaker {
    /// Waits for room among the attempts under way. While no probe is due, it fails at once with
    /// the time of the next.
    pub async fn admit(&self, is_retry: bool) -> Result<Permit<'_>, Instant> {
        let _first = self.waiters.lock().await;
        self.wait_for(|state| {
            let due =
                state.probe_times.map(|times| if is_retry { times.retry } else { times.untried });
            if let Some(due) = due.filter(|due| *due > Instant::now()) {
                return Some(Err(due));
            }
            state.window.is_none_or(|window| state.running < window).then(|| {
                state.running += 1;
                Ok(Permit {
                    breaker: self,
                    round: state.round,
                    is_retry,
                    admitted_at: Instant::now(),
                })
            })
        })
        .await
    }

    /// Returns `None` unless the sink is down.
    pub fn probe_times(&self) -> Option<ProbeTimes> {
        self.state.lock().probe_times
    }

    /// Returns once the sink is not down.
    pub async fn closed(&self) {
        self.wait_for(|state| state.probe_times.is_none().then_some(())).await;
    }

    /// Forgets the sink's state, for when the subscriber gets another address.
    pub fn reset(&self) {
        let mut state = self.state.lock();
        *state = State { round: state.round + 1, ..State::default() };
        self.changed.notify_waiters();
    }

    async fn wait_for<T>(&self, check: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if let Some(found) = check(&mut self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }
}

impl State {
    fn note_answer(&mut self) {
        self.window = self.window.map(|window| window.saturating_add(1));
        (self.probe_times, self.untried_pause, self.retry_pause) = (None, None, None);
        self.last_answer = Some(Instant::now());
    }

    /// `asked` is the wait that the sink has asked for.
    fn note_down(&mut self, is_retry: bool, asked: Duration) {
        if !is_retry {
            self.untried_pause = Some(next_pause(self.untried_pause));
        }
        self.retry_pause = Some(next_pause(self.retry_pause));
        let after = |pause: Option<Duration>| Instant::now() + pause.unwrap_or_default().max(asked);
        self.probe_times =
            Some(ProbeTimes { untried: after(self.untried_pause), retry: after(self.retry_pause) });
        (self.round, self.window, self.running) = (self.round + 1, Some(1), 0);
    }
}

impl Permit<'_> {
    /// Whether the sink has been found down since this permit was given.
    pub fn is_stale(&self) -> bool {
        self.breaker.state.lock().round != self.round
    }

    /// Records the outcome in the breaker. If the event is to be held, with no attempt counted, this
    /// returns the wait that the sink has asked for.
    pub fn holds(self, outcome: &Outcome, longest_wait: Duration) -> Option<Duration> {
        // The flag says whether the event is a likely cause.
        let failure = match outcome {
            Outcome::Unavailable(_) => return None,
            Outcome::Failed(_, Retryability::Unreachable) => Some((None, self.is_retry)),
            Outcome::Failed(failure, Retryability::Retry(asked))
                if matches!(failure.status, Some(502..=504)) =>
            {
                Some((*asked, true))
            }
            Outcome::Accepted(_) | Outcome::Dropped(_) | Outcome::Failed(..) => None,
        };
        let failure = failure
            .map(|(asked, is_cause)| (asked.unwrap_or_default().min(longest_wait), is_cause));
        let state = &mut *self.breaker.state.lock();
        let is_up = state.probe_times.is_none()
            && state.last_answer.is_some_and(|at| self.admitted_at < at + RECENT);
        match failure {
            _ if self.round != state.round => {}
            None => state.note_answer(),
            Some((_, true)) if is_up => {}
            Some((asked, _)) => state.note_down(self.is_retry, asked),
        }
        failure.map(|(asked, _)| asked)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut state = self.breaker.state.lock();
        state.running -= usize::from(self.round == state.round);
        self.breaker.changed.notify_waiters();
    }
}
