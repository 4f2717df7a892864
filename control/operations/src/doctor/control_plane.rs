//! Checks that the resources are Ready, and that what runs is what they ask for.

use leat_resources::Lookup;
use leat_resources::kinds::serving::{CODE_CURRENT, TrafficTarget, labels};
use leat_resources::kinds::sources::SHARED;
use leat_resources::kinds::{self, CONFIGURATION, DEPLOYMENT, REVISION, ROUTE};
use leat_resources::{Admitted, Key, Kind, Object, Truth};

use super::{Finding, Operations, command, short_name};
use leat_plan::mismatches;

/// The conditions that do not count toward Ready, but still show a problem when they are false.
const WARNINGS: [&str; 6] = [
    CODE_CURRENT,
    "EventTypesComplete",
    "WithinInstanceLimit",
    "ConfigurationCurrent",
    "Progressing",
    SHARED,
];

impl Operations {
    pub(super) fn examine_resources(&self, namespace: Option<&str>) -> Vec<Finding> {
        let kinds = kinds::ALL.iter().filter(|kind| !kind.is_transient);
        let mut findings = Vec::new();
        for refusal in self.cache.refusals() {
            let key = refusal.object.key();
            if namespace.is_none_or(|wanted| wanted == key.namespace) {
                let cause = format!("it is not valid: {refusal}");
                findings.push(Finding::control(&key, "valid", cause, see("get -o yaml", &key)));
            }
        }
        for object in kinds.flat_map(|kind| self.cache.list(kind, namespace)) {
            // A Revision that nothing routes to is kept only as history, so it is not checked.
            if !object.is_draining() && object.label(labels::ROUTING_STATE) != "reserve" {
                let is_reported =
                    object.status.ready().is_some_and(|ready| ready.reason == "Invalid")
                        && self.runtime.host.is_some();
                findings.extend(self.readiness(&object).filter(|_| !is_reported));
                findings.extend(warnings(&object));
                findings.extend(shortfall(&object));
                findings.extend(mismatches(&object, &self.cache).into_iter().map(|(_, why)| {
                    let key = object.key();
                    Finding::control(&key, "settings", why, see("get -o yaml", &key))
                }));
            }
        }
        findings
    }

    fn readiness(&self, object: &Object) -> Option<Finding> {
        let (key, ready) = (object.key(), object.status.ready()?);
        let (wanted, observed) =
            (object.metadata.generation?, object.status.observed_generation.unwrap_or(0));
        if observed != wanted {
            let cause = format!(
                "it is at generation {wanted}, and its reconciler has seen only {observed}"
            );
            return Some(Finding::control(&key, "generation", cause, "see the server's log"));
        }
        let is_told_by_owner = object.metadata.owner_references.iter().any(|owner| {
            let owner = Kind::find(&owner.api_version, &owner.kind)
                .map(|kind| Key::new(kind, &key.namespace, &owner.name));
            let owner = owner.and_then(|owner| self.cache.get(&owner));
            owner.is_some_and(|owner| owner.status.ready().is_some_and(|ready| !ready.is_true()))
        });
        let cause = format!("it is not Ready ({}): {}", ready.reason, ready.message);
        (!ready.is_true() && !is_told_by_owner)
            .then(|| Finding::control(&key, "ready", cause, see("describe", &key)))
    }
}

fn warnings(object: &Object) -> impl Iterator<Item = Finding> {
    let failed = WARNINGS
        .iter()
        .filter_map(|name| object.status.condition_state(name))
        .filter(|condition| condition.status == Truth::False);
    failed.map(|condition| {
        Finding::control(
            &object.key(),
            "condition",
            &condition.message,
            see("describe", &object.key()),
        )
    })
}

fn shortfall(object: &Admitted) -> Option<Finding> {
    let (key, status) = (object.key(), &object.status);
    if object.kind == &CONFIGURATION {
        let [created, ready] = ["latestCreatedRevisionName", "latestReadyRevisionName"]
            .map(|field| status.text(field));
        let cause = format!(
            "the latest Revision is {created}, and the latest that is ready is {}",
            if ready.is_empty() { "none" } else { ready }
        );
        let next = see("logs", &Key::new(&REVISION, &key.namespace, created));
        (created != ready).then(|| Finding::control(&key, "revision", cause, next))
    } else if object.kind == &ROUTE {
        let split = |targets: Vec<TrafficTarget>| {
            let name = |target: &TrafficTarget| {
                if target.revision_name.is_empty() {
                    "@latest".to_owned()
                } else {
                    target.revision_name.clone()
                }
            };
            targets
                .iter()
                .map(|target| format!("{}={}", name(target), target.percent))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let is_stuck =
            ["AllTrafficAssigned", "TargetsHealthy", "RolloutHealthy"].iter().find_map(|name| {
                status.condition_state(name).filter(|condition| !condition.is_true())
            })?;
        let is_assigned = ["AllTrafficAssigned", "RolloutHealthy"]
            .iter()
            .all(|name| status.condition_state(name).is_none_or(|condition| condition.is_true()));
        let (wanted, actual) = (
            split(object.spec::<kinds::serving::RouteSpec>().traffic),
            split(status.field("traffic")),
        );
        let cause = if is_assigned {
            format!("traffic is [{actual}], and {}", is_stuck.message)
        } else {
            format!("traffic should be [{wanted}] and is [{actual}]: {}", is_stuck.message)
        };
        Some(Finding::control(
            &key,
            "traffic",
            cause,
            format!(
                "mend that Revision, or return to an earlier one with {}",
                command("rollback", &key.name, &key.namespace)
            ),
        ))
    } else {
        let (wanted, actual) = match object.kind {
            kind if kind == &REVISION => ("desiredReplicas", "actualReplicas"),
            kind if kind == &DEPLOYMENT => ("updatedReplicas", "readyReplicas"),
            _ => return None,
        };
        let (wanted, actual) = (status.number(wanted), status.number(actual));
        let cause = format!("it wants {wanted} instance(s), and has {actual} ready");
        (actual < wanted).then(|| Finding::control(&key, "replicas", cause, see("logs", &key)))
    }
}

fn see(words: &str, key: &Key) -> String {
    format!("see {}", command(words, &short_name(key), &key.namespace))
}
