//! How traffic moves to a new Revision, and when it goes back.

use std::time::Duration;

use jiff::Timestamp;
use leat_resources::Object;
use leat_resources::kinds::serving::TrafficTarget;
use leat_resources::settings::ROLLBACK_ERROR_RATE;
use serde::{Deserialize, Serialize};

use super::route_planner::Planner;
use super::targets::share_of;

/// A new Revision's errors are watched for this long after it gets all its traffic, and at least
/// until it has had this many requests.
const PROBATION: (Duration, u64) = (Duration::from_secs(60), 100);
/// The fewest requests, and the fewest errors, that can justify a rollback.
const EVIDENCE: (u64, u64) = (10, 3);

/// The state of a Route's rollout to a Configuration's latest Revision, or to a named Revision
/// whose errors it watches. It is stored in `status.following`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Following {
    /// This is empty for a Revision that a traffic target names directly.
    configuration_name: String,
    pub revision_name: String,
    /// This is set while traffic is leaving the previous Revision, or may go back to it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub previous_revision_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Timestamp>,
    /// The reason for the rollback, or empty if there has been none.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rolled_back: String,
}

impl Following {
    pub fn is_of_latest(&self) -> bool {
        !self.configuration_name.is_empty()
    }
}

pub fn following_of(route: &Object) -> Vec<Following> {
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
        let following = match earlier
            .into_iter()
            .find(|following| following.configuration_name == configuration)
        {
            Some(earlier) if earlier.revision_name != latest => Following {
                previous_revision_name: self.rollback_target(&earlier.revision_name),
                since: Some(self.now),
                ..settled.clone()
            },
            Some(earlier) if !earlier.previous_revision_name.is_empty() => earlier,
            _ => Following {
                configuration_name: configuration.to_owned(),
                ..self.watch(latest, share, &self.earlier).unwrap_or_else(|| settled.clone())
            },
        };
        self.evaluate(following).unwrap_or(settled)
    }

    pub fn watch_named(&self, name: &str, asked: &[TrafficTarget]) -> Option<Following> {
        self.route.setting(&ROLLBACK_ERROR_RATE)?;
        let share = Some(share_of(asked, name)).filter(|share| *share > 0)?;
        let following =
            self.watch(name, share, if self.earlier.is_empty() { asked } else { &self.earlier })?;
        self.evaluate(Following { configuration_name: String::new(), ..following })
    }

    /// Returns how far the rollout has come, from 0 to 1.
    pub fn progress(&self, following: &Following) -> f64 {
        let duration = self.route.rollout_duration().filter(|duration| {
            !duration.is_zero() && following.since.is_some() && following.is_of_latest()
        });
        duration.map_or(1.0, |duration| self.elapsed(following).div_duration_f64(duration).min(1.0))
    }

    /// A Revision's requests and errors, if its share of errors is more than the Route allows.
    pub fn too_many_errors(&self, name: &str) -> Option<(u64, u64)> {
        let bound = self.route.setting(&ROLLBACK_ERROR_RATE)?;
        let (requests, errors) = (self.request_counts)(&self.revision(name));
        (errors as f64 > bound * requests as f64).then_some((requests, errors))
    }

    /// Decides whether to roll back, and returns the updated state. Returns `None` once the rollout
    /// is over and can no longer be rolled back.
    fn evaluate(&self, mut following: Following) -> Option<Following> {
        let (name, previous) = (&following.revision_name, &following.previous_revision_name);
        let is_back =
            !following.rolled_back.is_empty() && self.route.setting(&ROLLBACK_ERROR_RATE).is_some();
        // A rollback stays in force even if the previous Revision fails, since events can wait for
        // that one.
        if is_back && self.lookup.get(&self.revision(previous)).is_some() {
            return Some(following);
        }
        if previous.is_empty() || previous == name || self.failure(previous).is_some() {
            return None;
        }
        let Some(bound) = self.route.setting(&ROLLBACK_ERROR_RATE) else {
            following.rolled_back.clear();
            return (self.progress(&following) < 1.0).then_some(following);
        };
        let errors = self.too_many_errors(name);
        let errors = errors.filter(|(all, bad)| *all >= EVIDENCE.0 && *bad >= EVIDENCE.1);
        let rate = errors.map(|(requests, errors)| {
            let percent = (bound * 1e4).round() / 100.0;
            format!("{name} failed {errors} of {requests} requests, which is more than {percent}%")
        });
        if let Some(why) = self.failure(name).or(rate) {
            let until = if following.is_of_latest() {
                "the template changes"
            } else {
                "its share is set to 0"
            };
            following.rolled_back =
                format!("{why}; its traffic is back on {previous} until {until}");
            return Some(following);
        }
        let is_proven = self.elapsed(&following)
            >= self.route.rollout_duration().unwrap_or_default() + PROBATION.0
            && (self.request_counts)(&self.revision(name)).0 >= PROBATION.1;
        (!is_proven).then_some(following)
    }

    /// Returns the rollout to this Revision that is already being watched. It is found by name, so
    /// that the watch goes on when a target changes between the Revision's name and `@latest`.
    fn under_watch(&self, name: &str) -> Option<Following> {
        let mut all = following_of(self.route).into_iter();
        all.find(|following| {
            following.revision_name == name && !following.previous_revision_name.is_empty()
        })
    }

    /// Starts or continues watching a Revision. The watch starts when it takes traffic from older
    /// Revisions, and a rollback goes to the one of those that had the most. An operator's rollback
    /// moves traffic to an older Revision, so it is never undone.
    fn watch(&self, name: &str, share: u32, before: &[TrafficTarget]) -> Option<Following> {
        let begin = || {
            let older = before
                .iter()
                .filter(|target| target.percent > 0 && self.is_older(&target.revision_name, name));
            let most = older.max_by_key(|target| target.percent)?;
            Some(Following {
                revision_name: name.to_owned(),
                previous_revision_name: self.rollback_target(&most.revision_name),
                // The user asked for exactly this split, so the gradual rollout counts as finished.
                since: self.now.checked_sub(self.route.rollout_duration().unwrap_or_default()).ok(),
                ..Following::default()
            })
        };
        self.under_watch(name).or_else(|| (share > share_of(&self.earlier, name)).then(begin)?)
    }

    /// Returns the Revision to roll back to: the one that traffic is leaving, or its predecessor if
    /// it has not shown that it works.
    fn rollback_target(&self, left: &str) -> String {
        let is_doubtful = |following: &Following| {
            let is_untried = self.route.setting(&ROLLBACK_ERROR_RATE).is_some()
                && (self.request_counts)(&self.revision(left)).0 == 0;
            !following.rolled_back.is_empty()
                || self.progress(following) < 1.0
                || is_untried
                || self.too_many_errors(left).is_some()
        };
        let doubtful = self.under_watch(left).filter(is_doubtful);
        doubtful.map_or_else(|| left.to_owned(), |following| following.previous_revision_name)
    }

    fn elapsed(&self, following: &Following) -> Duration {
        following
            .since
            .and_then(|since| self.now.duration_since(since).try_into().ok())
            .unwrap_or_default()
    }
}
