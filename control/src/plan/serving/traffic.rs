//! Which Revisions a Route leads to, and how a rollout moves among them.

use std::time::Duration;

use jiff::Timestamp;
use leat_resources::kinds::serving::{RouteSpec, TrafficTarget, marks};
use leat_resources::kinds::{CONFIGURATION, REVISION};
use leat_resources::{Key, Object, Truth, Verdict};
use serde::{Deserialize, Serialize};

use crate::plan::Lookup;

const REVISION_MISSING: &str = "RevisionMissing";
/// A new Revision's errors are watched for this long after it has all its traffic, and at least until
/// it has had this many requests.
const PROBATION: (Duration, u64) = (Duration::from_secs(60), 100);
/// Fewer requests, and fewer errors, say too little.
const EVIDENCE: (u64, u64) = (10, 3);

/// Where a Route stands with one Configuration. It is kept in `status.following`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Following {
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

pub(crate) fn following_of(route: &Object) -> Vec<Following> {
    route.status.field("following")
}

/// The Configuration whose latest Revision a target wants.
pub(super) fn followed_by<'a>(target: &'a TrafficTarget, route: &'a Object) -> Option<&'a str> {
    let name = if target.configuration_name.is_empty() {
        &route.metadata.name
    } else {
        &target.configuration_name
    };
    target.latest_revision.then_some(name)
}

#[derive(Debug)]
pub(crate) struct RoutePlan {
    /// Unless it is true, the rest is what the Route had before.
    pub assigned: Verdict,
    pub targets: Vec<TrafficTarget>,
    pub following: Vec<Following>,
    pub is_rolling_out: bool,
    /// The Revisions among the targets that have failed, each with why.
    pub failed: Vec<(String, String)>,
}

/// How many requests a Revision has answered, and how many of those badly.
pub(crate) type Tally<'a> = &'a dyn Fn(&Key) -> (u64, u64);

struct Planner<'a> {
    route: &'a Object,
    lookup: &'a dyn Lookup,
    tally: Tally<'a>,
    now: Timestamp,
    earlier: Vec<TrafficTarget>,
}

impl RoutePlan {
    pub fn of(route: &Object, lookup: &dyn Lookup, tally: Tally<'_>, now: Timestamp) -> Self {
        let field = if route.status.fields.contains_key("assignedTraffic") {
            "assignedTraffic"
        } else {
            "traffic"
        };
        let planner = Planner { route, lookup, tally, now, earlier: route.status.field(field) };
        let mut plan = planner.plan().unwrap_or_else(|assigned| Self {
            assigned,
            targets: planner.earlier.clone(),
            following: following_of(route),
            is_rolling_out: false,
            failed: Vec::new(),
        });
        let failure = |target: &TrafficTarget| {
            Some((target.revision_name.clone(), planner.failure(&target.revision_name)?))
        };
        plan.failed = plan.targets.iter().filter_map(failure).collect();
        plan
    }

    /// As traffic really goes: the shares of those that have failed are with the others.
    pub fn effective(&self) -> Vec<TrafficTarget> {
        let is_sound = |target: &TrafficTarget| {
            self.failed.iter().all(|(name, _)| *name != target.revision_name)
        };
        let mut targets = self.targets.clone();
        let total: u32 =
            targets.iter().filter(|target| is_sound(target)).map(|target| target.percent).sum();
        let (mut so_far, mut given) = (0, 0);
        for target in targets.iter_mut().filter(|_| total > 0) {
            so_far += if is_sound(target) { target.percent } else { 0 };
            target.percent = (so_far * 100).div_ceil(total) - given;
            given += target.percent;
        }
        targets
    }
}

impl Planner<'_> {
    fn plan(&self) -> Result<RoutePlan, Verdict> {
        let (mut targets, mut following, mut is_rolling_out) = (Vec::new(), Vec::new(), false);
        for asked in self.route.spec::<RouteSpec>().traffic {
            let Some(configuration) = followed_by(&asked, self.route) else {
                targets.push(asked);
                continue;
            };
            let own = self.follow(configuration)?;
            let target = |name: &str, percent: u32, tag: &str| TrafficTarget {
                revision_name: name.to_owned(),
                latest_revision: true,
                percent,
                tag: tag.to_owned(),
                ..TrafficTarget::default()
            };
            // The first step is one percent.
            let moved = (f64::from(asked.percent) * self.progress(&own)).max(1.0) as u32;
            if !own.rolled_back.is_empty() {
                targets.push(target(&own.previous_revision_name, asked.percent, &asked.tag));
            } else if moved < asked.percent {
                is_rolling_out = true;
                targets.push(target(&own.previous_revision_name, asked.percent - moved, ""));
                targets.push(target(&own.revision_name, moved, &asked.tag));
            } else {
                targets.push(target(&own.revision_name, asked.percent, &asked.tag));
            }
            following.extend((!following.contains(&own)).then_some(own));
        }
        targets.iter().try_for_each(|target| self.check(target))?;
        let mut failures = targets
            .iter()
            .filter(|target| target.percent > 0)
            .map(|target| self.failure(&target.revision_name));
        if failures.clone().all(|failure| failure.is_some()) {
            return Err(Verdict::failed(
                REVISION_MISSING,
                failures.next().flatten().unwrap_or_default(),
            ));
        }
        Ok(RoutePlan {
            assigned: Verdict::TRUE,
            targets,
            following,
            is_rolling_out,
            failed: Vec::new(),
        })
    }

    /// One that is in use already may be in any state, since its share can move.
    fn check(&self, target: &TrafficTarget) -> Result<(), Verdict> {
        let key = self.revision(&target.revision_name);
        let Some(revision) = self.lookup.get(&key) else {
            let own = self.lookup.get(&Key::new(
                &CONFIGURATION,
                &key.namespace,
                &self.route.metadata.name,
            ));
            let may_come =
                own.is_some_and(|own| own.status.observed_generation != own.metadata.generation);
            let truth = if may_come { Truth::Unknown } else { Truth::False };
            return Err(Verdict::new(truth, REVISION_MISSING, format!("{key} does not exist")));
        };
        let service = self.route.label(marks::SERVICE);
        if !service.is_empty() && revision.label(marks::SERVICE) != service {
            return Err(Verdict::failed(
                "RevisionNotOwned",
                format!("{key} is not this Service's own"),
            ));
        }
        let is_in_use = |earlier: &TrafficTarget| {
            earlier.revision_name == key.name && (earlier.percent > 0 || target.percent == 0)
        };
        match revision.status.ready() {
            Some(ready) if ready.is_true() => Ok(()),
            _ if self.earlier.iter().any(is_in_use) => Ok(()),
            _ => Err(match self.failure(&key.name) {
                Some(why) => Verdict::failed(REVISION_MISSING, why),
                None => Verdict::unknown(REVISION_MISSING, format!("{key} is not ready yet")),
            }),
        }
    }

    fn follow(&self, name: &str) -> Result<Following, Verdict> {
        let key = Key::new(&CONFIGURATION, &self.route.metadata.namespace, name);
        let missing = || Verdict::failed("ConfigurationMissing", format!("{key} does not exist"));
        let configuration = self.lookup.get(&key).ok_or_else(missing)?;
        let latest = configuration.status.text("latestReadyRevisionName");
        if latest.is_empty() {
            return Err(
                match configuration.status.ready().filter(|ready| ready.status == Truth::False) {
                    Some(ready) => Verdict::failed(
                        REVISION_MISSING,
                        format!("{key} has no ready Revision: {}", ready.message),
                    ),
                    None => Verdict::unknown(
                        REVISION_MISSING,
                        format!("{key} is waiting for its first Revision"),
                    ),
                },
            );
        }
        let settled = Following {
            configuration_name: name.to_owned(),
            revision_name: latest.to_owned(),
            ..Following::default()
        };
        let earlier =
            following_of(self.route).into_iter().find(|own| own.configuration_name == name);
        let mut own = match earlier {
            None => self.leaving_pinned(&settled),
            Some(earlier) if earlier.revision_name == latest => earlier,
            Some(earlier) => {
                let has_taken_over = earlier.rolled_back.is_empty()
                    && self.progress(&earlier) >= 1.0
                    && !self.is_untried(&earlier);
                let previous = if has_taken_over {
                    earlier.revision_name
                } else {
                    earlier.previous_revision_name
                };
                Following {
                    previous_revision_name: previous,
                    since: Some(self.now),
                    ..settled.clone()
                }
            }
        };
        let previous = &own.previous_revision_name;
        if previous.is_empty() || previous == latest || self.failure(previous).is_some() {
            return Ok(settled);
        }
        let Some(bound) = self.route.rollback_error_rate() else {
            own.rolled_back.clear();
            return Ok(if self.progress(&own) < 1.0 { own } else { settled });
        };
        let (requests, errors) = (self.tally)(&self.revision(latest));
        let is_too_high = requests >= EVIDENCE.0
            && errors >= EVIDENCE.1
            && errors as f64 > bound * requests as f64;
        let rate = || {
            format!(
                "{latest} failed {errors} of {requests} requests, which is more than {}%",
                (bound * 1e4).round() / 100.0
            )
        };
        if own.rolled_back.is_empty()
            && let Some(why) = self.failure(latest).or(is_too_high.then(rate))
        {
            own.rolled_back =
                format!("{why}; its traffic is back on {previous} until the template changes");
        }
        let is_proven = self.elapsed(&own)
            >= self.route.rollout_duration().unwrap_or_default() + PROBATION.0
            && requests >= PROBATION.1;
        Ok(if is_proven && own.rolled_back.is_empty() { settled } else { own })
    }

    /// When traffic first follows the latest Revision, the way back is to the one that had most.
    fn leaving_pinned(&self, settled: &Following) -> Following {
        let most = self.earlier.iter().max_by_key(|target| target.percent);
        Following {
            previous_revision_name: most.map(|own| own.revision_name.clone()).unwrap_or_default(),
            // The change was asked for as it is, so there are no steps to take.
            since: self.now.checked_sub(self.route.rollout_duration().unwrap_or_default()).ok(),
            ..settled.clone()
        }
    }

    /// Whether it is being watched, and has yet to answer a request well.
    fn is_untried(&self, own: &Following) -> bool {
        let (requests, errors) = (self.tally)(&self.revision(&own.revision_name));
        self.route.rollback_error_rate().is_some()
            && !own.previous_revision_name.is_empty()
            && requests == errors
    }

    /// From 0 to 1.
    fn progress(&self, following: &Following) -> f64 {
        let duration = self
            .route
            .rollout_duration()
            .filter(|duration| !duration.is_zero() && following.since.is_some());
        duration.map_or(1.0, |duration| self.elapsed(following).div_duration_f64(duration).min(1.0))
    }

    fn elapsed(&self, following: &Following) -> Duration {
        following
            .since
            .and_then(|since| self.now.duration_since(since).try_into().ok())
            .unwrap_or_default()
    }

    fn failure(&self, revision: &str) -> Option<String> {
        let key = self.revision(revision);
        let Some(revision) = self.lookup.get(&key) else {
            return Some(format!("{key} does not exist"));
        };
        let failed = revision
            .status
            .ready()
            .filter(|ready| ready.status == Truth::False && !revision.is_retiring());
        failed.map(|ready| format!("{key} has failed with {}: {}", ready.reason, ready.message))
    }

    fn revision(&self, name: &str) -> Key {
        Key::new(&REVISION, &self.route.metadata.namespace, name)
    }
}
