//! Reads the targets of a Route, and the Revisions that they name.

use leat_resources::Object;
use leat_resources::kinds::serving::{TrafficTarget, labels};

/// The Configuration whose latest Revision a target wants.
pub(super) fn followed_by<'a>(target: &'a TrafficTarget, route: &'a Object) -> Option<&'a str> {
    let name = if target.configuration_name.is_empty() {
        &route.metadata.name
    } else {
        &target.configuration_name
    };
    target.latest_revision.then_some(name)
}

pub(super) fn share_of(targets: &[TrafficTarget], revision: &str) -> u32 {
    targets
        .iter()
        .filter(|target| target.revision_name == revision)
        .map(|target| target.percent)
        .sum()
}

pub(super) fn generation_of(revision: &Object) -> u64 {
    revision.label(labels::GENERATION).parse().unwrap_or(0)
}
