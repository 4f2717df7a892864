//! Creates a Configuration's Revisions, and decides which are routed and which can be deleted.

use std::time::Duration;

use jiff::Timestamp;
use leat_resources::kinds::serving::{
    CREATOR, ConfigurationSpec, RouteSpec, TrafficTarget, labels,
};
use leat_resources::kinds::{CONFIGURATION, REVISION, ROUTE};
use leat_resources::serving_config::{self, Collection, GC};
use leat_resources::settings::{REVISION_HISTORY_LIMIT, SOURCE};
use leat_resources::{Admitted, Key, Lookup, Object, Truth};

use super::following_of;
use super::targets::{followed_by, generation_of};

#[derive(Debug, Default)]
pub struct Routing {
    /// The Routes that send traffic to the Revision or name it in their spec.
    pub routes: Vec<String>,
    /// Whether some Route will lead to the Revision once it is ready.
    pub is_pending: bool,
    /// Whether a rollout may still roll back to the Revision.
    pub is_fallback: bool,
    /// Whether the Revision is its Configuration's newest.
    pub is_latest: bool,
}

impl Routing {
    pub fn is_routed(&self) -> bool {
        !self.routes.is_empty() || self.is_pending
    }
}

pub fn routing_of(revision: &Object, lookup: &dyn Lookup) -> Routing {
    let (namespace, name) = (&revision.metadata.namespace, &revision.metadata.name);
    let configuration_name = revision.label(labels::CONFIGURATION);
    let configuration = lookup.get(&Key::new(&CONFIGURATION, namespace, configuration_name));
    let is_latest = configuration.is_some_and(|configuration| {
        configuration.status.text("latestCreatedRevisionName") == name
            || configuration.metadata.generation == Some(generation_of(revision))
    });
    let has_failed = revision.status.ready().is_some_and(|ready| ready.status == Truth::False);
    let mut routing = Routing { is_latest, ..Routing::default() };
    for route in lookup.list(&ROUTE, Some(namespace)) {
        let (asked, following) = (route.spec::<RouteSpec>().traffic, following_of(&route));
        let given: Vec<TrafficTarget> = route.status.field("traffic");
        if asked.iter().chain(&given).any(|target| target.revision_name == *name) {
            routing.routes.push(route.metadata.name.clone());
        }
        let is_rolled_back = following
            .iter()
            .any(|rollout| rollout.revision_name == *name && !rollout.rolled_back.is_empty());
        let is_followed =
            asked.iter().any(|target| followed_by(target, &route) == Some(configuration_name));
        routing.is_pending |= is_latest && is_followed && !has_failed && !is_rolled_back;
        routing.is_fallback |=
            following.iter().any(|rollout| rollout.previous_revision_name == *name);
    }
    routing
}

/// Returns the Configuration's Revisions, oldest first.
pub fn revisions_of(configuration: &Object, lookup: &dyn Lookup) -> Vec<Admitted> {
    let mut revisions = lookup.list(&REVISION, Some(&configuration.metadata.namespace));
    revisions.retain(|revision| revision.is_owned_by(configuration));
    revisions.sort_by_key(|revision| generation_of(revision));
    revisions
}

pub fn new_revision(configuration: &Admitted, name: &str) -> Object {
    let (parent, template) =
        (&configuration.metadata, configuration.spec::<ConfigurationSpec>().template);
    let mut revision = Object::new(&Key::new(&REVISION, &parent.namespace, name));
    revision
        .content
        .extend(configuration.get("spec.template.spec").map(|spec| ("spec".into(), spec.clone())));
    let metadata = &mut revision.metadata;
    metadata.owner_references.push(configuration.as_owner());
    (metadata.labels, metadata.annotations) =
        (template.metadata.labels, template.metadata.annotations);
    for name in [SOURCE.name, CREATOR] {
        metadata.annotations.extend(
            configuration.annotation(name).map(|value| (name.to_owned(), value.to_owned())),
        );
    }
    let labels = [
        (labels::SERVICE, configuration.label(labels::SERVICE)),
        (labels::SERVICE_UID, configuration.label(labels::SERVICE_UID)),
        (labels::CONFIGURATION, &parent.name),
        (labels::CONFIGURATION_UID, &parent.uid),
        (labels::GENERATION, &parent.generation.unwrap_or(1).to_string()),
        (labels::ROUTING_STATE, "pending"),
    ];
    for (name, value) in labels {
        metadata.labels.remove(name);
        metadata.labels.extend((!value.is_empty()).then(|| (name.to_owned(), value.to_owned())));
    }
    revision
}

/// Returns the Revisions in `idle` that can be deleted now, and whether more will expire later.
/// `idle` must not include the latest Revision.
pub fn collectable(
    configuration: &Admitted,
    mut idle: Vec<Admitted>,
    lookup: &dyn Lookup,
    now: Timestamp,
) -> (Vec<Admitted>, bool) {
    let policy = match configuration.setting(&REVISION_HISTORY_LIMIT) {
        Some(limit) => Collection {
            since_creation: None,
            since_last_routed: None,
            fewest: limit,
            most: Some(limit),
        },
        None => Collection::of(lookup.get(&serving_config::key(GC)).as_deref()),
    };
    if idle.len() <= policy.fewest.min(policy.most.unwrap_or(usize::MAX)) {
        return (Vec::new(), false);
    }
    idle.retain(|revision| {
        let routing = routing_of(revision, lookup);
        !routing.is_routed()
            && !routing.is_fallback
            && revision.annotation(labels::NO_GC) != Some("true")
    });
    let created = |revision: &Object| revision.metadata.creation_timestamp.unwrap_or(now);
    let unrouted = |revision: &Object| match revision.label(labels::ROUTING_STATE) {
        "reserve" => revision
            .annotation(labels::ROUTING_STATE_MODIFIED)
            .and_then(|time| time.parse().ok())
            .unwrap_or(created(revision)),
        _ => now,
    };
    idle.sort_by_key(|revision| (unrouted(revision), generation_of(revision)));
    let has_passed = |since: Timestamp, time: Option<Duration>| {
        time.is_none_or(|time| now.duration_since(since).unsigned_abs() >= time)
    };
    let ages = policy.since_creation.or(policy.since_last_routed).is_some();
    let is_stale = |revision: &Object| {
        ages && has_passed(created(revision), policy.since_creation)
            && has_passed(unrouted(revision), policy.since_last_routed)
    };
    let mut left = idle.len();
    idle.retain(|revision| {
        let goes = left > policy.most.unwrap_or(usize::MAX)
            || (left > policy.fewest && is_stale(revision));
        left -= usize::from(goes);
        goes
    });
    (idle, ages && left > policy.fewest)
}
