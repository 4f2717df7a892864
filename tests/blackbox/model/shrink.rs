//! Cuts a failing script down to the steps that its fault needs.

use std::time::{Duration, Instant};

use super::oracle::Fault;
use super::runner::{Backend, play};
use super::script::Step;

/// How often each candidate is played, since a fault that needs a race does not show every time.
const TRIES: usize = 2;
/// A run with real servers can take minutes, and the failure is not reported until the shrinking ends.
const TIME_LIMIT: Duration = Duration::from_secs(300);

struct Shrinker<'a> {
    backend: &'a Backend,
    fault: Fault,
    runs_left: u64,
    began: Instant,
}

/// Drops ever shorter stretches of steps, and then single changes, for as long as the fault stays.
pub async fn shrink(
    mut script: Vec<Step>,
    fault: Fault,
    backend: &Backend,
    runs: u64,
) -> Vec<Step> {
    let mut shrinker = Shrinker { backend, fault, runs_left: runs, began: Instant::now() };
    let mut length = script.len().div_ceil(2);
    while length > 0 {
        // Steps are dropped from the end first, since those after the fault are the least likely to
        // matter.
        let mut end = script.len();
        while end > 0 {
            let start = end.saturating_sub(length);
            let shorter = [&script[..start], &script[end..]].concat();
            shrinker.try_out(&mut script, shorter).await;
            end = start;
        }
        length /= 2;
    }
    for step in (0..script.len()).rev() {
        for change in (0..script[step].changes_mut().map_or(0, |all| all.len())).rev() {
            let mut simpler = script.clone();
            simpler[step].changes_mut().unwrap().remove(change);
            shrinker.try_out(&mut script, simpler).await;
        }
    }
    script
}

impl Shrinker<'_> {
    async fn try_out(&mut self, script: &mut Vec<Step>, candidate: Vec<Step>) {
        for _ in 0..TRIES {
            let has_time = self.began.elapsed() < TIME_LIMIT;
            let Some(fewer) = self.runs_left.checked_sub(1).filter(|_| has_time) else { return };
            self.runs_left = fewer;
            let violations = play(&candidate, self.backend).await.err().unwrap_or_default();
            if violations.iter().any(|(fault, _)| *fault == self.fault) {
                return *script = candidate;
            }
        }
    }
}
