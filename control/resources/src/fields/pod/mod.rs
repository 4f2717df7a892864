//! The part of Kubernetes' PodSpec that Leat can run.

mod check;
mod quantity;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::check::Contract;
pub use self::quantity::Quantity;
use crate::InvalidValue;
use crate::kinds::core::KeySelector;

/// The port on which a container listens unless it declares one.
pub const USUAL_PORT: u16 = 8080;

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
    /// Exactly one.
    pub containers: Vec<Container>,
    pub volumes: Vec<Volume>,
    pub security_context: Security,
    /// From being taken out of service until SIGKILL; 30, or a Revision's timeoutSeconds, unless given.
    pub termination_grace_period_seconds: Option<u32>,
    /// Only Always.
    restart_policy: String,
    /// Ignored, like the next three: there is no cluster.
    enable_service_links: bool,
    automount_service_account_token: bool,
    dns_policy: String,
    scheduler_name: String,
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
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldSelector {
    /// metadata.name or metadata.namespace.
    pub field_path: String,
    api_version: String,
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
    /// Ignored: there is no scheduler.
    requests: BTreeMap<String, Quantity>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub sub_path: String,
    pub read_only: bool,
}

/// One of secret, configMap and emptyDir.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub secret: Option<FileSource>,
    pub config_map: Option<FileSource>,
    pub empty_dir: Option<EmptyDir>,
}

/// Its files are written when an instance starts.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FileSource {
    /// Of the ConfigMap.
    pub name: String,
    pub secret_name: String,
    /// Every entry unless given.
    pub items: Vec<FileItem>,
    #[schemars(range(max = 511))]
    pub default_mode: Option<u32>,
    pub optional: bool,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FileItem {
    pub key: String,
    pub path: String,
    #[schemars(range(max = 511))]
    pub mode: Option<u32>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    /// Not supported, like the next.
    medium: String,
    size_limit: String,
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

/// One of httpGet, tcpSocket and exec.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Probe {
    pub http_get: Option<HttpGet>,
    pub tcp_socket: Option<TcpSocket>,
    pub exec: Option<Exec>,
    pub initial_delay_seconds: u32,
    /// 10 unless given. An instance that is awaited is asked far more often.
    pub period_seconds: u32,
    /// 1 unless given.
    pub timeout_seconds: u32,
    /// 1 unless given.
    pub success_threshold: u32,
    /// 3 unless given.
    pub failure_threshold: u32,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HttpGet {
    pub path: String,
    /// A number or a name; the port that takes requests unless given.
    pub port: Value,
    pub http_headers: Vec<Header>,
    /// Only HTTP.
    scheme: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Header {
    pub name: String,
    pub value: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TcpSocket {
    /// A number or a name; the port that takes requests unless given.
    pub port: Value,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Exec {
    pub command: Vec<String>,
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

impl Probe {
    pub fn port(&self) -> &Value {
        let given = self
            .http_get
            .as_ref()
            .map(|get| &get.port)
            .or(self.tcp_socket.as_ref().map(|tcp| &tcp.port));
        given.unwrap_or(&Value::Null)
    }
}

impl FileSource {
    pub fn source_name(&self) -> &str {
        if self.secret_name.is_empty() { &self.name } else { &self.secret_name }
    }
}
