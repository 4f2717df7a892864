//! `serving.knative.dev`: Service, Configuration, Revision and Route.

mod domain_mapping;
mod template;
mod traffic;

use schemars::JsonSchema;
use serde::Deserialize;

pub use self::domain_mapping::{DOMAIN_MAPPING, DomainMappingSpec};
pub use self::template::{PROGRESS_DEADLINE, RevisionSpec, RevisionTemplate, revision_name};
pub use self::traffic::{REJECTED_REVISIONS, ROLLOUT_DURATION, RouteSpec, TrafficTarget};
use crate::fields::names::check_host_label;
use crate::schema::Content;
use crate::serving_config::AUTOSCALING;
use crate::{Column, Context, FieldPath, Key, Kind, Object, Report, Role};

pub const GROUP: &str = "serving.knative.dev";

/// The labels and annotations that Knative gives a Revision.
pub mod labels {
    pub const SERVICE: &str = "serving.knative.dev/service";
    pub const SERVICE_UID: &str = "serving.knative.dev/serviceUID";
    pub const CONFIGURATION: &str = "serving.knative.dev/configuration";
    pub const CONFIGURATION_UID: &str = "serving.knative.dev/configurationUID";
    pub const GENERATION: &str = "serving.knative.dev/configurationGeneration";
    pub const REVISION: &str = "serving.knative.dev/revision";
    pub const ROUTING_STATE: &str = "serving.knative.dev/routingState";
    pub const ROUTING_STATE_MODIFIED: &str = "serving.knative.dev/routingStateModified";
    pub const ROUTES: &str = "serving.knative.dev/routes";
    pub const NO_GC: &str = "serving.knative.dev/no-gc";
    pub const VISIBILITY: &str = "networking.knative.dev/visibility";
}

const OLD_VISIBILITY: &str = "serving.knative.dev/visibility";
pub const CREATOR: &str = "serving.knative.dev/creator";
const LAST_MODIFIER: &str = "serving.knative.dev/lastModifier";
/// The one user who may write.
const ADMIN: &str = "admin";
/// The condition that says whether a local program's files are still as they were.
pub const CODE_CURRENT: &str = "CodeCurrent";

/// The old label counts too, since ignoring it would make a private Service public.
pub fn is_cluster_local(route: &Object) -> bool {
    [labels::VISIBILITY, OLD_VISIBILITY].iter().any(|label| !route.label(label).is_empty())
}

const URL: Column = Column::new("URL", |o| o.status.text("url").into());
const LATEST_CREATED: Column =
    Column::new("LatestCreated", |o| o.status.text("latestCreatedRevisionName").into());
const LATEST_READY: Column =
    Column::new("LatestReady", |o| o.status.text("latestReadyRevisionName").into());

pub static KNATIVE_SERVICE: Kind = Kind {
    group: GROUP,
    name: "Service",
    plural: "services",
    roles: &[Role::Addressable, Role::RunsPrograms],
    short_names: &["ksvc", "kservice"],
    columns: &[URL, LATEST_CREATED, LATEST_READY, Column::READY, Column::REASON],
    content: Content::spec::<ServiceSpec>(),
    admit: |object, context, report| {
        admit_metadata(object, report);
        template::admit(object, context, report);
        traffic::admit(object, true, report);
        check_revisions_exist(object, context, report);
    },
    ..Kind::USUAL
};

/// Runs a program on demand. It makes a Configuration and a Route of its own name.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceSpec {
    pub template: RevisionTemplate,
    /// All goes to the latest ready Revision unless given.
    pub traffic: Vec<TrafficTarget>,
}

pub static CONFIGURATION: Kind = Kind {
    group: GROUP,
    name: "Configuration",
    plural: "configurations",
    roles: &[Role::RunsPrograms],
    short_names: &["config", "cfg"],
    columns: &[LATEST_CREATED, LATEST_READY, Column::READY, Column::REASON],
    content: Content::spec::<ConfigurationSpec>(),
    admit: |object, context, report| {
        admit_metadata(object, report);
        template::admit(object, context, report);
    },
    ..Kind::USUAL
};

/// Makes a Revision for each change of its template.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ConfigurationSpec {
    pub template: RevisionTemplate,
}

pub static REVISION: Kind = Kind {
    group: GROUP,
    name: "Revision",
    plural: "revisions",
    roles: &[Role::RunsPrograms],
    short_names: &["rev"],
    columns: &[
        Column::new("Config Name", |o| o.label(labels::CONFIGURATION).into()),
        Column::new("Generation", |o| o.label(labels::GENERATION).into()),
        Column::READY,
        Column::REASON,
        Column::new("Actual Replicas", |o| o.status.number("actualReplicas").to_string()),
        Column::new("Desired Replicas", |o| o.status.number("desiredReplicas").to_string()),
    ],
    immutable: &["spec"],
    content: Content::spec::<RevisionSpec>(),
    admit: template::admit_revision,
    ..Kind::USUAL
};

pub static ROUTE: Kind = Kind {
    group: GROUP,
    name: "Route",
    plural: "routes",
    roles: &[Role::Addressable],
    short_names: &["rt"],
    columns: &[URL, Column::READY, Column::REASON],
    content: Content::spec::<RouteSpec>(),
    admit: |object, _, report| {
        admit_metadata(object, report);
        traffic::admit(object, false, report);
    },
    ..Kind::USUAL
};

fn admit_metadata(object: &mut Object, report: &mut Report) {
    for name in [CREATOR, LAST_MODIFIER] {
        object.metadata.annotations.entry(name.into()).or_insert(ADMIN.into());
    }
    check_host_label(&object.metadata.name, "metadata.name".into(), report);
    for name in object.metadata.annotations.keys().filter(|name| name.starts_with(AUTOSCALING)) {
        report
            .error(FieldPath::annotation(name), "belongs under spec.template.metadata.annotations");
    }
    if !object.label(OLD_VISIBILITY).is_empty() && object.label(labels::VISIBILITY).is_empty() {
        let message = format!(
            "has no effect on Knative, where it was renamed to {}; Leat honours it",
            labels::VISIBILITY
        );
        report.warn(FieldPath::from("metadata.labels").field(OLD_VISIBILITY), message);
    }
    if !matches!(object.label(labels::VISIBILITY), "" | "cluster-local") {
        report.error(
            FieldPath::from("metadata.labels").field(labels::VISIBILITY),
            "expected \"cluster-local\"",
        );
    }
}

/// Refuses an update that sends traffic to an unknown Revision, so that a typo is caught while it
/// is easy to fix. Names that were in the previous spec are not checked again, so that an unchanged
/// file always applies.
fn check_revisions_exist(service: &Object, context: &Context<'_>, report: &mut Report) {
    let Some(previous) = context.previous else { return };
    let find =
        |kind, name: &str| (context.find)(&Key::new(kind, &service.metadata.namespace, name));
    let configuration = find(&CONFIGURATION, &service.metadata.name);
    // The Configuration may not have caught up with the previous template yet.
    let templates =
        [configuration, Some(previous), Some(service)].map(|object| object?.get("spec.template"));
    let mut generation =
        configuration.and_then(|configuration| configuration.metadata.generation).unwrap_or(0);
    let mut coming = Vec::new();
    for (pair, owner) in templates.windows(2).zip([previous, service]) {
        generation += u64::from(pair[0] != pair[1]);
        coming.push(revision_name(owner, generation));
    }
    coming.extend(
        previous
            .spec_if_valid::<RouteSpec>()
            .traffic
            .into_iter()
            .map(|target| target.revision_name),
    );
    for (index, target) in service.spec_if_valid::<RouteSpec>().traffic.iter().enumerate() {
        let name = &target.revision_name;
        if !name.is_empty() && !coming.contains(name) && find(&REVISION, name).is_none() {
            report.error(
                FieldPath::from("spec.traffic").index(index).field("revisionName"),
                format!("there is no Revision {name:?}, and the template makes {:?}; see `leat get revisions`", coming[1]),
            );
        }
    }
}
