//! `sources.knative.dev`: the kinds that produce events.

use std::collections::BTreeMap;

use leat_event::Draft;
use leat_filter::Filter;
use schemars::JsonSchema;
use serde::Deserialize;

use super::core::decode_base64;
use super::{DEPLOYMENT, KNATIVE_SERVICE};
use crate::admission::structure::MEANS_NOTHING;
use crate::fields::pod::{Contract, PodTemplate};
use crate::fields::{Destination, FilterSpec, Schedule, Selector, compile_filters};
use crate::schema::Content;
use crate::{Column, Context, FieldPath, Kind, Object, Report, Role};

const GROUP: &str = "sources.knative.dev";
/// The condition that a PingSource has when one replica fires it on behalf of all.
pub const SHARED: &str = "Shared";

/// What every source has.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SourceSpec {
    pub sink: Destination,
    pub ce_overrides: Overrides,
}

/// Changes to every event that the source sends.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Overrides {
    /// Extension attributes to add or replace.
    pub extensions: BTreeMap<String, String>,
}

impl SourceSpec {
    pub(crate) fn check(&self, report: &mut Report) {
        self.sink.check("spec.sink".into(), report);
        let mut trial = Draft::default();
        for (name, value) in &self.ce_overrides.extensions {
            let lowercase = name.to_ascii_lowercase();
            let added = leat_event::check_extension_name(&lowercase)
                .and_then(|()| trial.text(&lowercase, value));
            if let Err(error) = added {
                report
                    .error(FieldPath::from("spec.ceOverrides.extensions").field(name), error.cause);
            }
        }
    }
}

pub static PING_SOURCE: Kind = Kind {
    group: GROUP,
    versions: &["v1", "v1beta2"],
    name: "PingSource",
    plural: "pingsources",
    roles: &[Role::HoldsEvents, Role::Source],
    columns: &[
        Column::SINK,
        Column::new("Schedule", |o| o.text("spec.schedule").into()).at(".spec.schedule"),
        Column::AGE,
        Column::READY,
        Column::REASON,
    ],
    content: Content::spec::<PingSpec>(),
    admit: admit_ping,
    ..Kind::USUAL
};

/// Sends an event on a schedule.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PingSpec {
    /// Five cron fields, six with seconds first, or a name such as @hourly; each minute unless given.
    pub schedule: String,
    /// An IANA time zone; UTC unless given.
    pub timezone: String,
    /// The media type of the data.
    pub content_type: String,
    /// The data, as text.
    data: String,
    /// The data, in base64.
    data_base64: String,
    #[serde(flatten)]
    pub source: SourceSpec,
}

impl PingSpec {
    pub fn data(&self) -> Vec<u8> {
        let decoded = decode_base64(&self.data_base64).filter(|bytes| !bytes.is_empty());
        decoded.unwrap_or_else(|| self.data.clone().into_bytes())
    }
}

fn admit_ping(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    object.default_spec("schedule", "* * * * *");
    let (spec, path): (PingSpec, _) = (object.spec_if_valid(), FieldPath::spec());
    spec.source.check(report);
    match Schedule::parse(&spec.schedule, &spec.timezone) {
        Ok(schedule) if schedule.after(jiff::Timestamp::now()).is_none() => {
            report.warn(path.field("schedule"), "names no date that exists, so it never fires");
        }
        Ok(Schedule { extension: Some(field), .. }) => {
            let message = format!("has {field:?}, which works here and which Knative refuses");
            report.warn(path.field("schedule"), message);
        }
        Ok(_) => {}
        // A stored schedule may name a time zone that has since left the machine's database. The
        // source must still deliver its backlog, so its status reports that.
        Err(_) if context.previous.is_some_and(|previous| previous.content == object.content) => {}
        Err((field, message)) => report.error(path.field(field), message),
    }
    if let Err(error) = Draft::default().text("datacontenttype", &spec.content_type) {
        report.error(path.field("contentType"), error.cause);
    }
    let data = spec.data();
    let path = path.field(if spec.data_base64.is_empty() { "data" } else { "dataBase64" });
    if !spec.data.is_empty() && !spec.data_base64.is_empty() {
        report.error(path, "cannot stand beside spec.data; remove one");
    } else if decode_base64(&spec.data_base64).is_none() {
        report.error(path, "expected base64; plain text goes in spec.data");
    } else if spec.content_type == "application/json"
        && !data.is_empty()
        && let Err(error) = serde_json::from_slice::<serde_json::Value>(&data)
    {
        report.error(path, format!("is not the JSON that contentType promises: {error}"));
    }
}

pub static API_SERVER_SOURCE: Kind = Kind {
    group: GROUP,
    name: "ApiServerSource",
    plural: "apiserversources",
    // A change must not overtake an earlier one that is being retried.
    roles: &[Role::HoldsEvents, Role::Source, Role::OrderedByDefault],
    columns: &[Column::SINK, Column::AGE, Column::READY, Column::REASON],
    content: Content::spec::<ApiServerSpec>(),
    admit: admit_api_server,
    ..Kind::USUAL
};

/// Sends an event whenever a resource is added, updated or deleted.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiServerSpec {
    /// What to watch.
    pub resources: Vec<Watched>,
    /// Reference (the default) sends the resource's name; Resource sends all but a Secret's data.
    pub mode: Mode,
    /// Only resources whose controller is of this kind.
    pub owner: Option<TypeName>,
    /// The namespaces to watch; the source's own unless given.
    pub namespace_selector: Option<Selector>,
    /// Filters on the events, as in a Trigger.
    filters: Vec<FilterSpec>,
    /// In a cluster, the account whose rights it watches with; default unless given.
    pub service_account_name: String,
    #[serde(flatten)]
    pub source: SourceSpec,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Mode {
    #[default]
    Reference,
    Resource,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TypeName {
    pub api_version: String,
    pub kind: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Watched {
    #[serde(flatten)]
    pub name: TypeName,
    pub selector: Selector,
}

impl TypeName {
    pub fn find(&self) -> Option<&'static Kind> {
        Kind::find(&self.api_version, &self.kind)
    }

    fn check(&self, path: &FieldPath, report: &mut Report) {
        report.require(path.field("apiVersion"), &self.api_version);
        report.require(path.field("kind"), &self.kind);
    }
}

impl ApiServerSpec {
    /// Whether `source`, whose spec this is, watches that namespace.
    pub fn covers(&self, source: &Object, namespace: &Object) -> bool {
        let (source, namespace) = (&source.metadata, &namespace.metadata);
        let selector = self.namespace_selector.as_ref();
        selector.map_or(namespace.name == source.namespace, |selector| {
            selector.matches(&namespace.labels)
        })
    }

    pub fn filter(&self) -> Filter {
        compile_filters(&self.filters, &FieldPath::default(), &mut Report::default())
    }
}

fn admit_api_server(object: &mut Object, _: &Context<'_>, report: &mut Report) {
    object.default_spec("mode", "Reference");
    let (spec, path): (ApiServerSpec, _) = (object.spec_if_valid(), FieldPath::spec());
    spec.source.check(report);
    if spec.resources.is_empty() {
        report.error(path.field("resources"), "needs at least one kind to watch");
    }
    for (index, watched) in spec.resources.iter().enumerate() {
        let path = path.field("resources").index(index);
        watched.name.check(&path, report);
        watched.selector.check(&path.field("selector"), report);
        if watched.name.find().is_none() && !watched.name.kind.is_empty() {
            report.warn(path.field("kind"), "is no kind of Leat's, so it never sends an event");
        }
    }
    spec.owner.iter().for_each(|owner| owner.check(&path.field("owner"), report));
    spec.namespace_selector.iter().for_each(|s| s.check(&path.field("namespaceSelector"), report));
    compile_filters(&spec.filters, &path.field("filters"), report);
    if !spec.service_account_name.is_empty() {
        report.warn(path.field("serviceAccountName"), MEANS_NOTHING);
    }
}

pub static CONTAINER_SOURCE: Kind = Kind {
    group: GROUP,
    name: "ContainerSource",
    plural: "containersources",
    roles: &[Role::Source, Role::RunsPrograms],
    columns: &[Column::SINK, Column::AGE, Column::READY, Column::REASON],
    content: Content::spec::<ContainerSourceSpec>(),
    template: Some("template"),
    admit: |object, context, report| {
        let (spec, path): (ContainerSourceSpec, _) =
            (object.spec_if_valid(), FieldPath::from("spec.template"));
        spec.source.check(report);
        if !context.defaults.is_in_cluster {
            spec.template.metadata.check(&path.field("metadata"), report);
            spec.template.spec.check(Contract::Plain, &path.field("spec"), report);
        }
        if object.metadata.name.len() > 63 {
            report.error("metadata.name".into(), "may have 63 characters at most");
        }
    },
    ..Kind::USUAL
};

/// Runs a program that sends events to the address in K_SINK. It makes a Deployment and a SinkBinding.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ContainerSourceSpec {
    pub template: PodTemplate,
    #[serde(flatten)]
    pub source: SourceSpec,
}

pub static SINK_BINDING: Kind = Kind {
    group: GROUP,
    name: "SinkBinding",
    plural: "sinkbindings",
    roles: &[Role::Source],
    columns: &[Column::SINK, Column::AGE, Column::READY, Column::REASON],
    content: Content::spec::<SinkBindingSpec>(),
    admit: admit_sink_binding,
    ..Kind::USUAL
};

/// Gives K_SINK and K_CE_OVERRIDES to the programs of a Deployment or a Knative Service.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SinkBindingSpec {
    pub subject: Subject,
    #[serde(flatten)]
    pub source: SourceSpec,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Subject {
    #[serde(flatten)]
    pub type_name: TypeName,
    /// Either this or selector.
    pub name: String,
    pub selector: Option<Selector>,
    /// Only the SinkBinding's own.
    namespace: String,
}

impl Subject {
    /// Whether the subject selects `object`, which must be in the SinkBinding's namespace.
    pub fn selects(&self, object: &Object) -> bool {
        let by_labels = |selector: &Selector| selector.matches(&object.metadata.labels);
        self.type_name.find() == Some(object.kind)
            && self.selector.as_ref().map_or(self.name == object.metadata.name, by_labels)
    }
}

fn admit_sink_binding(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    let (SinkBindingSpec { subject, source }, path) =
        (object.spec_if_valid(), FieldPath::from("spec.subject"));
    source.check(report);
    if context.defaults.is_in_cluster {
        subject.type_name.check(&path, report);
        let TypeName { api_version, kind } = &subject.type_name;
        let is_job = api_version.starts_with("batch/") && kind == "Job";
        if is_job || !api_version.contains('/') {
            let why = format!(
                "Kubernetes does not let a {kind}'s pods be changed; bind what makes it, such as a Deployment or a CronJob"
            );
            report.error(path.field("kind"), why);
        }
        // The earlier subjects would keep their variables.
        if context.previous.is_some_and(|previous| previous.text("spec.subject.kind") != kind) {
            report.immutable(path.field("kind"));
        }
    } else if !subject
        .type_name
        .find()
        .is_some_and(|kind| [&DEPLOYMENT, &KNATIVE_SERVICE].contains(&kind))
    {
        report.incomplete(
            path.clone(),
            "expected a Deployment of apps/v1 or a Service of serving.knative.dev/v1",
        );
    }
    match &subject.selector {
        Some(selector) if subject.name.is_empty() => {
            selector.check(&path.field("selector"), report)
        }
        None if !subject.name.is_empty() => {}
        _ => report.incomplete(path.clone(), "needs either a name or a selector"),
    }
    if !subject.namespace.is_empty() && subject.namespace != object.metadata.namespace {
        report.error(path.field("namespace"), "must be the SinkBinding's own");
    }
}
