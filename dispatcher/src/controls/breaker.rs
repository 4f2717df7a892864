//! Lets one probe at a time through to a sink that is down, then more and more.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::{Outcome, Prospect};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// An event that finds the sink down this often, with others getting through between, is the cause.
const STRIKES: u32 = 3;

#[derive(Debug, Default)]
pub(crate) struct Breaker {
    /// Events take turns at being the probe.
    line: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Counts the outages. What was sent before the latest began has no say in it.
    outage: u64,
    /// How many may be under way; `None` until the first outage.
    window: Option<usize>,
    running: usize,
    /// While it is down: when the next probe may go, and the pause before that.
    probe: Option<(Instant, Duration)>,
    answers: u64,
}

/// The right to make one attempt.
pub(crate) struct Pass<'a> {
    breaker: &'a Breaker,
    outage: u64,
}

/// One delivery's record of finding the sink down.
#[derive(Default)]
pub(crate) struct Strikes {
    count: u32,
    answers: Option<u64>,
}

impl Breaker {
    pub async fn admit(&self) -> Pass<'_> {
        let _first = self.line.lock().await;
        loop {
            let due = {
                let mut state = self.state.lock();
                let due = state.probe.map(|(due, _)| due).filter(|due| *due > Instant::now());
                if due.is_none() && state.window.is_none_or(|window| state.running < window) {
                    state.running += 1;
                    return Pass { breaker: self, outage: state.outage };
                }
                due
            };
            tokio::select! {
                () = self.changed.notified() => {}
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
        *state = State { outage: state.outage + 1, ..State::default() };
        self.changed.notify_one();
    }
}

impl Pass<'_> {
    /// Says whether the event is held, rather than having had an attempt.
    pub fn holds(self, outcome: &Outcome, strikes: &mut Strikes, longest_wait: Duration) -> bool {
        let asked = match outcome {
            Outcome::Unavailable(_) => return false,
            Outcome::Failed(_, Prospect::Unreachable) => Some(None),
            Outcome::Failed(failure, Prospect::Retry(asked))
                if matches!(failure.status, Some(502..=504)) =>
            {
                Some(*asked)
            }
            Outcome::Accepted(_) | Outcome::Failed(..) => None,
        };
        let state = &mut *self.breaker.state.lock();
        let is_current = self.outage == state.outage;
        let Some(asked) = asked else {
            state.answers += 1;
            if is_current {
                (state.window, state.probe) =
                    (state.window.map(|window| window.saturating_add(1)), None);
            }
            return false;
        };
        strikes.count += u32::from(strikes.answers.replace(state.answers) != Some(state.answers));
        if strikes.count >= STRIKES {
            return false;
        }
        if is_current {
            let pause = state.probe.map_or(FIRST_PAUSE, |(_, last)| (last * 2).min(LONGEST_PAUSE));
            let due = Instant::now() + pause.max(asked.unwrap_or_default().min(longest_wait));
            (state.outage, state.window, state.running, state.probe) =
                (state.outage + 1, Some(1), 0, Some((due, pause)));
        }
        true
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = self.breaker.state.lock();
        state.running -= usize::from(self.outage == state.outage);
        self.breaker.changed.notify_one();
    }
}
