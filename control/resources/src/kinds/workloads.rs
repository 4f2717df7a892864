//! Deployment and Pod, as far as Knative's samples and kubectl need them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::admission::structure;
use crate::fields::pod::{Contract, PodSpec, PodTemplate};
use crate::schema::{Content, schema_of};
use crate::{Column, FieldPath, InvalidValue, Kind, Object, Report, Role, Severity};

pub static DEPLOYMENT: Kind = Kind {
    group: "apps",
    name: "Deployment",
    plural: "deployments",
    roles: &[Role::RunsPrograms],
    short_names: &["deploy"],
    columns: &[
        Column::new("Ready", |o| {
            format!(
                "{}/{}",
                o.status.number("readyReplicas"),
                o.spec_if_valid::<DeploymentSpec>().replicas
            )
        }),
        Column::new("Available", |o| o.status.number("availableReplicas").to_string()),
        Column::AGE,
        Column::REASON,
    ],
    content: Content::spec::<DeploymentSpec>(),
    admit: |object, _, _| object.default_spec("replicas", 1),
    ..Kind::USUAL
};

/// Runs a fixed number of instances, if a core Service or a SinkBinding selects it. Fields other than
/// these are kept and ignored.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DeploymentSpec {
    /// 1 unless given.
    pub replicas: u32,
    /// A pod template. It is judged only if the Deployment is to run.
    template: Map<String, Value>,
    #[serde(flatten)]
    _others: Map<String, Value>,
}

impl DeploymentSpec {
    pub fn pod_labels(&self) -> BTreeMap<String, String> {
        let labels =
            self.template.get("metadata").and_then(|metadata| metadata["labels"].as_object());
        let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        labels.into_iter().flatten().map(|(name, value)| (name.clone(), text(value))).collect()
    }

    /// Returns the name and number of each container port. They can be read even from a template
    /// that cannot run.
    pub fn container_ports(&self) -> Vec<(&str, u16)> {
        let containers = self.template.get("spec").and_then(|spec| spec["containers"].as_array());
        let ports =
            containers.into_iter().flatten().filter_map(|container| container["ports"].as_array());
        let read = ports.flatten().filter_map(|port| {
            let number = u16::try_from(port["containerPort"].as_u64()?).ok()?;
            (number != 0).then(|| (port["name"].as_str().unwrap_or_default(), number))
        });
        read.collect()
    }

    /// Returns the pod's template, or every error that keeps it from running.
    pub fn pod(&self) -> Result<PodTemplate, InvalidValue> {
        let (mut template, mut report) = (Value::Object(self.template.clone()), Report::default());
        structure::check(&mut template, &schema_of::<PodTemplate>(), true, &mut report);
        let pod = PodTemplate::deserialize(template).unwrap_or_default();
        pod.spec.check(Contract::Plain, &FieldPath::spec(), &mut report);
        let errors: Vec<_> =
            report.of(Severity::Error).map(|error| format!("spec.template.{error}")).collect();
        if errors.is_empty() { Ok(pod) } else { Err(InvalidValue(errors.join("; "))) }
    }
}

pub static POD: Kind = Kind {
    name: "Pod",
    plural: "pods",
    roles: &[Role::RunsPrograms],
    short_names: &["po"],
    columns: &[
        Column::new("Ready", |o| {
            let all: Vec<Value> = o.status.field("containerStatuses");
            format!(
                "{}/{}",
                all.iter().filter(|container| container["ready"] == true).count(),
                all.len()
            )
        }),
        Column::new("Status", |o| {
            let reason = o
                .status
                .ready()
                .map(|ready| ready.reason.as_str())
                .filter(|reason| !reason.is_empty());
            reason.unwrap_or(o.status.text("phase")).into()
        }),
        Column::new("Restarts", restarts),
        Column::AGE,
    ],
    is_transient: true,
    content: Content::spec::<PodSpec>(),
    ..Kind::USUAL
};

fn restarts(pod: &Object) -> String {
    let count =
        pod.status.fields.get("containerStatuses").and_then(|all| all[0]["restartCount"].as_u64());
    count.unwrap_or(0).to_string()
}
