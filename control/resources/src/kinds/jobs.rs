//! JobSink, and Kubernetes' Job.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::admission::structure;
use crate::fields::names::check_label_value;
use crate::fields::pod::{Contract, PodTemplate, TemplateMetadata};
use crate::schema::{Content, schema_of};
use crate::{Column, Context, FieldPath, InvalidValue, Kind, Object, Report, Role, Severity};

/// The label that tells which JobSink has made a Job.
pub const SINK_LABEL: &str = "sinks.knative.dev/name";
/// The label that tells which Job a Pod belongs to.
pub const JOB_LABEL: &str = "batch.kubernetes.io/job-name";
pub const COMPLETE: &str = "Complete";
pub const FAILED: &str = "Failed";

pub static JOB_SINK: Kind = Kind {
    group: "sinks.knative.dev",
    versions: &["v1alpha1"],
    name: "JobSink",
    plural: "jobsinks",
    roles: &[
        Role::Addressable,
        Role::Endpoint,
        Role::Ingress,
        Role::HoldsEvents,
        Role::RunsPrograms,
    ],
    content: Content::spec::<JobSinkSpec>(),
    template: Some("job"),
    admit: admit_sink,
    ..Kind::USUAL
};

/// Stores each event that it is sent, and runs a Job for it.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct JobSinkSpec {
    pub job: JobTemplate,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct JobTemplate {
    /// Ignored, like the next two.
    api_version: String,
    kind: String,
    status: Map<String, Value>,
    pub metadata: TemplateMetadata,
    pub spec: JobSpec,
}

pub static JOB: Kind = Kind {
    group: "batch",
    name: "Job",
    plural: "jobs",
    roles: &[Role::RunsPrograms],
    columns: &[
        Column::new("Status", |o| {
            let trouble = o.status.ready().filter(|ready| !ready.is_true());
            let unfinished = trouble.map_or("Running", |trouble| &trouble.reason);
            o.job_outcome()
                .map_or(unfinished, |outcome| outcome.map_or(FAILED, |()| COMPLETE))
                .into()
        }),
        Column::new("Failures", |o| o.status.number("failed").to_string()),
        Column::AGE,
    ],
    immutable: &["spec.template"],
    content: Content::spec::<AnyJobSpec>(),
    admit: admit_job,
    ..Kind::USUAL
};

/// Runs a program until it has succeeded once. Its fields, which are those of a JobSink's job, are judged
/// when it is to run.
#[derive(Deserialize, JsonSchema)]
struct AnyJobSpec {
    #[serde(flatten)]
    _fields: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct JobSpec {
    pub template: PodTemplate,
    /// How often a run that fails is repeated; 6 unless given.
    pub backoff_limit: Option<u32>,
    /// The time for all runs together.
    pub active_deadline_seconds: Option<u32>,
    /// The Job is deleted this long after it has ended.
    pub ttl_seconds_after_finished: Option<u32>,
    /// Only 1, like the next.
    #[schemars(range(min = 1, max = 1))]
    completions: Option<u32>,
    #[schemars(range(min = 1, max = 1))]
    parallelism: Option<u32>,
    /// Only NonIndexed.
    completion_mode: Option<CompletionMode>,
    /// Only false.
    suspend: bool,
    /// Ignored, like the next two.
    selector: Map<String, Value>,
    manual_selector: bool,
    pod_replacement_policy: String,
}

#[derive(Debug, Deserialize, JsonSchema)]
enum CompletionMode {
    NonIndexed,
}

impl JobTemplate {
    fn check(&self, path: &FieldPath, report: &mut Report) {
        self.metadata.check(&path.field("metadata"), report);
        self.spec.check(&path.field("spec"), report);
    }
}

impl JobSpec {
    /// Returns a Job's spec, or every error that keeps it from running.
    pub fn of(job: &Object) -> Result<Self, InvalidValue> {
        let (mut spec, mut report) =
            (job.get("spec").cloned().unwrap_or(json!({})), Report::default());
        structure::check(&mut spec, &schema_of::<Self>(), true, &mut report);
        let spec = Self::deserialize(spec).unwrap_or_default();
        spec.check(&FieldPath::default(), &mut report);
        let errors =
            Vec::from_iter(report.of(Severity::Error).map(|error| format!("spec.{error}")));
        if errors.is_empty() { Ok(spec) } else { Err(InvalidValue(errors.join("; "))) }
    }

    fn check(&self, path: &FieldPath, report: &mut Report) {
        self.template.spec.check(Contract::Job, &path.field("template").field("spec"), report);
        if self.suspend {
            report.error(path.field("suspend"), "is not supported by Leat; remove it");
        }
    }

    pub fn deadline(&self, job: &Object) -> Option<Timestamp> {
        job.metadata
            .creation_timestamp?
            .checked_add(Duration::from_secs(self.active_deadline_seconds?.into()))
            .ok()
    }

    pub fn pod_labels(&self, job: &Object) -> BTreeMap<String, String> {
        let own =
            [JOB_LABEL, "job-name"].map(|label| (label.to_owned(), job.metadata.name.clone()));
        self.template.metadata.labels.clone().into_iter().chain(own).collect()
    }
}

fn admit_sink(sink: &mut Object, context: &Context<'_>, report: &mut Report) {
    // The name is a label's value on each Job.
    check_label_value(&sink.metadata.name, "metadata.name".into(), report);
    if !context.defaults.is_in_cluster {
        sink.spec_if_valid::<JobSinkSpec>().job.check(&"spec.job".into(), report);
    }
}

fn admit_job(job: &mut Object, context: &Context<'_>, report: &mut Report) {
    let is_suspended = |job: &Object| job.get("spec.suspend") == Some(&Value::Bool(true));
    if is_suspended(job) && context.previous.is_some_and(|previous| !is_suspended(previous)) {
        report.error("spec.suspend".into(), "cannot stop a Job that has begun; delete the Job");
    }
    // kubectl finds a Job's Pods by its selector.
    job.default_spec("selector", json!({"matchLabels": {JOB_LABEL: job.metadata.name}}));
}

impl Object {
    /// How a Job has ended, if it has.
    pub fn job_outcome(&self) -> Option<Result<(), &str>> {
        let failed = self.status.condition_state(FAILED).map(|failed| Err(&*failed.message));
        failed.or(self.status.condition_state(COMPLETE).map(|_| Ok(())))
    }
}
