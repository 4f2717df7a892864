//! Which Revisions a Route leads to.

use jiff::Timestamp;
use leat_resources::kinds::CONFIGURATION;
use leat_resources::kinds::serving::{REJECTED_REVISIONS, RouteSpec, TrafficTarget, labels};
use leat_resources::{Admitted, ConditionState, Key, Lookup, Truth};

use super::rollout::{Following, following_of};
use super::route_planner::{Planner, RequestCounts};
use super::targets::{followed_by, share_of};

const REVISION_MISSING: &str = "RevisionMissing";
/// The most rejected Revisions that a Route remembers. The oldest are forgotten first.
const MAX_REJECTED: usize = 100;

#[derive(Debug)]
pub struct RoutePlan {
    /// Whether the traffic could be assigned. If not, `targets` and `following` are what the Route
    /// had before.
    pub assigned: ConditionState,
    pub targets: Vec<TrafficTarget>,
    pub following: Vec<Following>,
    pub is_rolling_out: bool,
    /// The Revisions among the targets that have failed, each with the reason.
    pub failed: Vec<(String, String)>,
    pub rejected: Vec<String>,
}

impl RoutePlan {
    pub fn of(
        route: &Admitted,
        lookup: &dyn Lookup,
        request_counts: RequestCounts<'_>,
        now: Timestamp,
    ) -> Self {
        let field = if route.status.fields.contains_key("assignedTraffic") {
            "assignedTraffic"
        } else {
            "traffic"
        };
        let planner =
            Planner { route, lookup, request_counts, now, earlier: route.status.field(field) };
        let mut plan = planner.plan().unwrap_or_else(|assigned| Self {
            assigned,
            targets: planner.earlier.clone(),
            following: following_of(route),
            is_rolling_out: false,
            failed: Vec::new(),
            rejected: Vec::new(),
        });
        plan.rejected = planner.rejected(&plan);
        let failure = |target: &TrafficTarget| {
            Some((target.revision_name.clone(), planner.failure(&target.revision_name)?))
        };
        plan.failed = plan.targets.iter().filter_map(failure).collect();
        plan
    }

    /// Returns the split that traffic really follows, in which the shares of failed Revisions go to
    /// the others.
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
    fn plan(&self) -> Result<RoutePlan, ConditionState> {
        let (mut targets, mut following, mut is_rolling_out) = (Vec::new(), Vec::new(), false);
        let all = self.route.spec::<RouteSpec>().traffic;
        for asked in all.iter().cloned() {
            let Some(configuration) = followed_by(&asked, self.route) else {
                let rollout = self.watch_named(&asked.revision_name, &all);
                match rollout.as_ref().filter(|rollout| !rollout.rolled_back.is_empty()) {
                    // The Revision that was rolled back keeps its tag, so that it can be
                    // investigated.
                    Some(rollout) => {
                        targets.push(TrafficTarget {
                            revision_name: rollout.previous_revision_name.clone(),
                            percent: asked.percent,
                            ..TrafficTarget::default()
                        });
                        targets.push(TrafficTarget { percent: 0, ..asked });
                    }
                    None => targets.push(asked),
                }
                following.extend(rollout.filter(|rollout| !following.contains(rollout)));
                continue;
            };
            let alike =
                all.iter().filter(|target| followed_by(target, self.route) == Some(configuration));
            let rollout = self.follow(configuration, alike.map(|target| target.percent).sum())?;
            let target = |name: &str, percent: u32, tag: &str| TrafficTarget {
                revision_name: name.to_owned(),
                latest_revision: true,
                percent,
                tag: tag.to_owned(),
                ..TrafficTarget::default()
            };
            // The first step is one percent.
            let moved = (f64::from(asked.percent) * self.progress(&rollout)).max(1.0) as u32;
            if !rollout.rolled_back.is_empty() {
                targets.push(target(&rollout.previous_revision_name, asked.percent, &asked.tag));
            } else if moved < asked.percent {
                is_rolling_out = true;
                targets.push(target(&rollout.previous_revision_name, asked.percent - moved, ""));
                targets.push(target(&rollout.revision_name, moved, &asked.tag));
            } else {
                targets.push(target(&rollout.revision_name, asked.percent, &asked.tag));
            }
            following.extend((!following.contains(&rollout)).then_some(rollout));
        }
        targets.iter().try_for_each(|target| self.check(target))?;
        let mut failures = targets
            .iter()
            .filter(|target| target.percent > 0)
            .map(|target| self.failure(&target.revision_name));
        if failures.clone().all(|failure| failure.is_some()) {
            return Err(ConditionState::failed(
                REVISION_MISSING,
                failures.next().flatten().unwrap_or_default(),
            ));
        }
        Ok(RoutePlan {
            assigned: ConditionState::TRUE,
            targets,
            following,
            is_rolling_out,
            failed: Vec::new(),
            rejected: Vec::new(),
        })
    }

    /// Checks that a target's Revision can take traffic. A Revision that is already in use may be
    /// in any state, since its share can move to the others.
    fn check(&self, target: &TrafficTarget) -> Result<(), ConditionState> {
        let key = self.revision(&target.revision_name);
        let Some(revision) = self.lookup.get(&key) else {
            let configuration = self.lookup.get(&Key::new(
                &CONFIGURATION,
                &key.namespace,
                &self.route.metadata.name,
            ));
            let may_come = configuration.is_some_and(|configuration| {
                configuration.status.observed_generation != configuration.metadata.generation
            });
            let truth = if may_come { Truth::Unknown } else { Truth::False };
            return Err(ConditionState::new(
                truth,
                REVISION_MISSING,
                format!("{key} does not exist"),
            ));
        };
        let service = self.route.label(labels::SERVICE);
        if !service.is_empty() && revision.label(labels::SERVICE) != service {
            return Err(ConditionState::failed(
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
                Some(why) => ConditionState::failed(REVISION_MISSING, why),
                None => {
                    ConditionState::unknown(REVISION_MISSING, format!("{key} is not ready yet"))
                }
            }),
        }
    }

    /// `share` is the total percentage of the targets that follow this Configuration.
    fn follow(&self, name: &str, share: u32) -> Result<Following, ConditionState> {
        let key = Key::new(&CONFIGURATION, &self.route.metadata.namespace, name);
        let missing =
            || ConditionState::failed("ConfigurationMissing", format!("{key} does not exist"));
        let configuration = self.lookup.get(&key).ok_or_else(missing)?;
        let latest = configuration.status.text("latestReadyRevisionName");
        if latest.is_empty() {
            return Err(
                match configuration.status.ready().filter(|ready| ready.status == Truth::False) {
                    Some(ready) => ConditionState::failed(
                        REVISION_MISSING,
                        format!("{key} has no ready Revision: {}", ready.message),
                    ),
                    None => ConditionState::unknown(
                        REVISION_MISSING,
                        format!("{key} is waiting for its first Revision"),
                    ),
                },
            );
        }
        let rollout = self.follow_latest(name, latest, share);
        // After the template is corrected, traffic must not go to the rejected Revision while the
        // new one starts.
        let is_current =
            configuration.status.observed_generation == configuration.metadata.generation;
        let is_newest =
            is_current && configuration.status.text("latestCreatedRevisionName") == latest;
        let rejected: Vec<String> = self.route.status.field(REJECTED_REVISIONS);
        if share > 0
            && !is_newest
            && rollout.rolled_back.is_empty()
            && rejected.contains(&rollout.revision_name)
        {
            let has_failed =
                configuration.status.ready().is_some_and(|ready| ready.status == Truth::False);
            let truth = if is_current && has_failed { Truth::False } else { Truth::Unknown };
            let why =
                format!("{latest} was rolled back, and {key} has no newer Revision that is ready");
            return Err(ConditionState::new(truth, REVISION_MISSING, why));
        }
        Ok(rollout)
    }

    /// Returns the Revisions that lost all their traffic to older ones, or were replaced while they
    /// had too many errors. A Revision leaves the list when it gets traffic again.
    fn rejected(&self, plan: &RoutePlan) -> Vec<String> {
        let serving = || plan.targets.iter().filter(|target| target.percent > 0);
        let mut rejected: Vec<String> = self.route.status.field(REJECTED_REVISIONS);
        let left = self.earlier.iter().filter(|target| target.percent > 0);
        let left = left.map(|target| &target.revision_name).filter(|name| {
            self.too_many_errors(name).is_some()
                || serving().all(|target| self.is_older(&target.revision_name, name))
        });
        let rolled_back = plan.following.iter().filter(|rollout| !rollout.rolled_back.is_empty());
        for name in left.chain(rolled_back.map(|rollout| &rollout.revision_name)) {
            if !rejected.contains(name) {
                rejected.push(name.clone());
            }
        }
        rejected.retain(|name| {
            share_of(&plan.targets, name) == 0 && self.lookup.get(&self.revision(name)).is_some()
        });
        rejected.split_off(rejected.len().saturating_sub(MAX_REJECTED))
    }
}
