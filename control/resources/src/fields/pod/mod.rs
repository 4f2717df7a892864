//! The part of Kubernetes' PodSpec that Leat can run.

mod check;
mod downward;
mod probes;
mod quantity;
mod volumes;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::check::Contract;
pub use self::downward::{FieldSelector, PodField, ResourceSelector};
pub use self::probes::{Action, Lifecycle, Probe};
pub use self::quantity::Quantity;
pub use self::volumes::{Downward, FileItem, FileSource, Projection, Volume, VolumeMount};
use crate::InvalidValue;
use crate::kinds::core::KeySelector;

/// The port on which a container listens unless it declares one.
pub const USUAL_PORT: u16 = 8080;
/// The volume that holds the event of a JobSink's Job. It need not be declared.
pub const EVENT_VOLUME: &str = "jobsink-event";

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateMetadata {
    /// For a Revision: its name, which starts with its owner's and changes with the template.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Ignored.
    namespace: String,
    /// Ignored.
    creation_timestamp: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PodTemplate {
    pub metadata: TemplateMetadata,
    pub spec: PodSpec,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// Of several in a Revision, exactly one declares a port.
    pub containers: Vec<Container>,
    /// They run one after another before the others. One with restartPolicy Always goes on running.
    pub init_containers: Vec<Container>,
    pub image_pull_secrets: Vec<Whole>,
    /// For images.
    pub host_aliases: Vec<HostAlias>,
    /// It gives no token, and only a fieldRef shows it.
    pub service_account_name: String,
    pub volumes: Vec<Volume>,
    pub security_context: Security,
    /// From being taken out of service until SIGKILL; 30, or a Revision's timeoutSeconds, unless given.
    pub termination_grace_period_seconds: Option<u32>,
    /// Only Always; for a Job, Never or OnFailure, which mean the same.
    restart_policy: String,
    /// Ignored, like the next three: there is no cluster.
    enable_service_links: bool,
    automount_service_account_token: bool,
    dns_policy: String,
    scheduler_name: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostAlias {
    pub ip: String,
    pub hostnames: Vec<String>,
}

/// With an image it runs under Docker or Podman. With only a command it runs as a local process.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    /// IfNotPresent unless given, also for the tag latest.
    pub image_pull_policy: Option<PullPolicy>,
    /// $(NAME) here, in args and in env stands for a variable.
    pub command: Vec<String>,
    pub args: Vec<String>,
    /// For a local process from a manifest file: relative to that file, and its folder unless given.
    pub working_dir: String,
    pub env: Vec<Variable>,
    pub env_from: Vec<VariableSource>,
    pub ports: Vec<Port>,
    pub resources: Resources,
    pub volume_mounts: Vec<VolumeMount>,
    pub security_context: Security,
    pub startup_probe: Option<Probe>,
    pub readiness_probe: Option<Probe>,
    pub liveness_probe: Option<Probe>,
    pub lifecycle: Lifecycle,
    /// Always, for an init container that is a sidecar.
    pub restart_policy: String,
    /// Ignored, like the next: a failure quotes the last line of output.
    termination_message_path: String,
    termination_message_policy: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    pub value: String,
    pub value_from: ValueSource,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ValueSource {
    pub secret_key_ref: Option<KeySelector>,
    pub config_map_key_ref: Option<KeySelector>,
    pub field_ref: Option<FieldSelector>,
    pub resource_field_ref: Option<ResourceSelector>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VariableSource {
    pub prefix: String,
    pub secret_ref: Option<Whole>,
    pub config_map_ref: Option<Whole>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Whole {
    pub name: String,
    /// Whether it may be missing.
    pub optional: bool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    /// h2c for a program that speaks HTTP/2 without TLS, as gRPC does.
    pub name: String,
    pub container_port: u16,
    /// Only TCP.
    protocol: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// cpu and memory, for an image.
    pub limits: BTreeMap<String, Quantity>,
    /// Nothing is reserved. cpu sets an image's weight, if Leat runs as root.
    pub requests: BTreeMap<String, Quantity>,
}

/// For an image. A container's settings replace its pod's.
#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Security {
    pub run_as_user: Option<u32>,
    pub run_as_group: Option<u32>,
    pub run_as_non_root: Option<bool>,
    pub read_only_root_filesystem: bool,
    pub allow_privilege_escalation: Option<bool>,
    pub capabilities: Capabilities,
    /// Only the type RuntimeDefault.
    seccomp_profile: BTreeMap<String, String>,
}

#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Capabilities {
    pub add: Vec<String>,
    pub drop: Vec<String>,
}

impl PodSpec {
    /// The position, among `containers`, of the one that takes requests on `port`.
    pub fn serving(&self, port: Option<u16>) -> usize {
        let declares = |container: &Container| {
            container.ports.iter().any(|declared| {
                port.is_none_or(|port| {
                    port == declared.container_port || declared.container_port == 0
                })
            })
        };
        self.containers.iter().position(declares).unwrap_or(0)
    }
}

impl Container {
    /// The number of a port that is given by number or by name; `None` if it is not given.
    pub fn port_number(&self, port: &Value) -> Result<Option<u16>, InvalidValue> {
        let text = port.as_str().map_or(port.to_string(), str::to_owned);
        let named = self
            .ports
            .iter()
            .find(|declared| declared.name == text)
            .map(|declared| declared.container_port);
        match named.or(text.parse().ok()) {
            _ if port.is_null() || text.is_empty() => Ok(None),
            Some(number) => Ok(Some(number).filter(|number| *number != 0)),
            None => Err(InvalidValue(format!("the container has no port {text:?}"))),
        }
    }
}
