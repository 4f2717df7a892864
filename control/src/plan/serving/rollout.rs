//! How traffic moves to a new Revision, and when it goes back.

use std::time::Duration;

use jiff::Timestamp;
use leat_resources::Object;
use leat_resources::kinds::serving::TrafficTarget;
use serde::{Deserialize, Serialize};

use super::traffic::{Planner, share_of};

/// A new Revision's errors are watched for this long after it has all its traffic, and at least until
/// it has had this many requests.
const PROBATION: (Duration, u64) = (Duration::from_secs(60), 100);
/// Fewer requests, and fewer errors, say too little.
const EVIDENCE: (u64, u64) = (10, 3);

/// Where a Route stands with a Configuration's latest Revision, or with a named one that it watches.
/// It is kept in `status.following`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Following {
    /// Empty for a Revision that a target names.
    configuration_name: String,
    pub revision_name: String,
    /// While traffic is leaving it, or may go back to it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub previous_revision_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Timestamp>,
    /// Why traffic has gone back.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rolled_back: String,
}

impl Following {
    pub fn is_of_latest(&self) -> bool {
        !self.configuration_name.is_empty()
    }
}

pub(crate) fn following_of(route: &Object) -> Vec<Following> {
    route.status.field("following")
}

impl Planner<'_> {
    pub fn follow_latest(&self, configuration: &str, latest: &str, share: u32) -> Following {
        let settled = Following {
            configuration_name: configuration.to_owned(),
            revision_name: latest.to_owned(),
            ..Following::default()
        };
        let earlier = following_of(self.route);
        let own = match earlier.into_iter().find(|own| own.configuration_name == configuration) {
            Some(earlier) if earlier.revision_name != latest => Following {
                previous_revision_name: self.way_back(&earlier.revision_name),
                since: Some(self.now),
                ..settled.clone()
            },
            Some(earlier) if !earlier.previous_revision_name.is_empty() => earlier,
            _ => Following {
                configuration_name: configuration.to_owned(),
                ..self.watch(latest, share, &self.earlier).unwrap_or_else(|| settled.clone())
            },
        };
        self.judge(own).unwrap_or(settled)
    }

    pub fn watch_named(&self, name: &str, asked: &[TrafficTarget]) -> Option<Following> {
        self.route.rollback_error_rate()?;
        let share = Some(share_of(asked, name)).filter(|share| *share > 0)?;
        let own =
            self.watch(name, share, if self.earlier.is_empty() { asked } else { &self.earlier })?;
        self.judge(Following { configuration_name: String::new(), ..own })
    }

    /// From 0 to 1.
    pub fn progress(&self, following: &Following) -> f64 {
        let duration = self.route.rollout_duration().filter(|duration| {
            !duration.is_zero() && following.since.is_some() && following.is_of_latest()
        });
        duration.map_or(1.0, |duration| self.elapsed(following).div_duration_f64(duration).min(1.0))
    }

    /// A Revision's requests and errors, if its share of errors is more than the Route allows.
    pub fn too_many_errors(&self, name: &str) -> Option<(u64, u64)> {
        let bound = self.route.rollback_error_rate()?;
        let (requests, errors) = (self.tally)(&self.revision(name));
        (errors as f64 > bound * requests as f64).then_some((requests, errors))
    }

    /// Returns `None` once there is no going back.
    fn judge(&self, mut own: Following) -> Option<Following> {
        let (name, previous) = (&own.revision_name, &own.previous_revision_name);
        let is_back = !own.rolled_back.is_empty() && self.route.rollback_error_rate().is_some();
        // A rollback outlasts a failure of the earlier Revision, for which events can wait.
        if is_back && self.lookup.get(&self.revision(previous)).is_some() {
            return Some(own);
        }
        if previous.is_empty() || previous == name || self.failure(previous).is_some() {
            return None;
        }
        let Some(bound) = self.route.rollback_error_rate() else {
            own.rolled_back.clear();
            return (self.progress(&own) < 1.0).then_some(own);
        };
        let errors = self.too_many_errors(name);
        let errors = errors.filter(|(all, bad)| *all >= EVIDENCE.0 && *bad >= EVIDENCE.1);
        let rate = errors.map(|(requests, errors)| {
            let percent = (bound * 1e4).round() / 100.0;
            format!("{name} failed {errors} of {requests} requests, which is more than {percent}%")
        });
        if let Some(why) = self.failure(name).or(rate) {
            let until =
                if own.is_of_latest() { "the template changes" } else { "its share is set to 0" };
            own.rolled_back = format!("{why}; its traffic is back on {previous} until {until}");
            return Some(own);
        }
        let is_proven = self.elapsed(&own)
            >= self.route.rollout_duration().unwrap_or_default() + PROBATION.0
            && (self.tally)(&self.revision(name)).0 >= PROBATION.1;
        (!is_proven).then_some(own)
    }

    /// A watch goes on when a target changes between a Revision's name and `@latest`.
    fn under_watch(&self, name: &str) -> Option<Following> {
        let mut all = following_of(self.route).into_iter();
        all.find(|own| own.revision_name == name && !own.previous_revision_name.is_empty())
    }

    /// A Revision is watched from when it takes traffic from older ones, and the way back is to the
    /// one that had most. So an operator's rollback, which goes the other way, is never undone.
    fn watch(&self, name: &str, share: u32, before: &[TrafficTarget]) -> Option<Following> {
        let begin = || {
            let older = before
                .iter()
                .filter(|target| target.percent > 0 && self.is_older(&target.revision_name, name));
            let most = older.max_by_key(|target| target.percent)?;
            Some(Following {
                revision_name: name.to_owned(),
                previous_revision_name: self.way_back(&most.revision_name),
                // The change was asked for as it is, so there are no steps to take.
                since: self.now.checked_sub(self.route.rollout_duration().unwrap_or_default()).ok(),
                ..Following::default()
            })
        };
        self.under_watch(name).or_else(|| (share > share_of(&self.earlier, name)).then(begin)?)
    }

    /// The Revision that is being left, or the one before it if it has not shown that it works.
    fn way_back(&self, left: &str) -> String {
        let is_doubtful = |own: &Following| {
            let is_untried = self.route.rollback_error_rate().is_some()
                && (self.tally)(&self.revision(left)).0 == 0;
            !own.rolled_back.is_empty()
                || self.progress(own) < 1.0
                || is_untried
                || self.too_many_errors(left).is_some()
        };
        let doubtful = self.under_watch(left).filter(is_doubtful);
        doubtful.map_or_else(|| left.to_owned(), |own| own.previous_revision_name)
    }

    fn elapsed(&self, following: &Following) -> Duration {
        following
            .since
            .and_then(|since| self.now.duration_since(since).try_into().ok())
            .unwrap_or_default()
    }
}
