//! What deciding a Route's traffic and its rollouts needs to know.

use jiff::Timestamp;
use leat_resources::kinds::REVISION;
use leat_resources::kinds::serving::TrafficTarget;
use leat_resources::{Admitted, Key, Lookup, Truth};

use super::targets::generation_of;

/// Returns how many requests a Revision has had, and how many of those failed.
pub type RequestCounts<'a> = &'a dyn Fn(&Key) -> (u64, u64);

pub(super) struct Planner<'a> {
    pub route: &'a Admitted,
    pub lookup: &'a dyn Lookup,
    pub request_counts: RequestCounts<'a>,
    pub now: Timestamp,
    /// The targets that the Route has had until now.
    pub earlier: Vec<TrafficTarget>,
}

impl Planner<'_> {
    pub fn is_older(&self, one: &str, other: &str) -> bool {
        let creation_order = |name: &str| {
            let revision = self.lookup.get(&self.revision(name))?;
            Some((revision.metadata.creation_timestamp, generation_of(&revision)))
        };
        creation_order(one).zip(creation_order(other)).is_some_and(|(one, other)| one < other)
    }

    pub fn failure(&self, revision: &str) -> Option<String> {
        let key = self.revision(revision);
        let Some(revision) = self.lookup.get(&key) else {
            return Some(format!("{key} does not exist"));
        };
        let failed = revision
            .status
            .ready()
            .filter(|ready| ready.status == Truth::False && !revision.is_draining());
        failed.map(|ready| format!("{key} has failed with {}: {}", ready.reason, ready.message))
    }

    pub fn revision(&self, name: &str) -> Key {
        Key::new(&REVISION, &self.route.metadata.namespace, name)
    }
}
