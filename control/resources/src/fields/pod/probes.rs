//! A container's probes and hooks.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::{FieldPath, Report};

/// One of httpGet, tcpSocket, grpc and exec.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Probe {
    #[serde(flatten)]
    pub action: Action,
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

/// One of these.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Action {
    pub http_get: Option<HttpGet>,
    pub tcp_socket: Option<TcpSocket>,
    pub grpc: Option<Grpc>,
    pub exec: Option<Exec>,
    pub sleep: Option<Sleep>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Grpc {
    /// The port that takes requests unless given.
    pub port: Value,
    pub service: String,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Sleep {
    pub seconds: u32,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    /// The instance is restarted if this fails.
    pub post_start: Option<Action>,
    /// This runs after the requests have finished, and before SIGTERM.
    pub pre_stop: Option<Action>,
}

impl Action {
    pub fn port(&self) -> &Value {
        let ports = [
            self.http_get.as_ref().map(|get| &get.port),
            self.tcp_socket.as_ref().map(|tcp| &tcp.port),
            self.grpc.as_ref().map(|grpc| &grpc.port),
        ];
        ports.into_iter().flatten().next().unwrap_or(&Value::Null)
    }

    pub(super) fn check(&self, path: &FieldPath, report: &mut Report) {
        let given = [
            self.http_get.is_some(),
            self.tcp_socket.is_some(),
            self.grpc.is_some(),
            self.exec.is_some(),
            self.sleep.is_some(),
        ];
        if given.into_iter().filter(|is_given| *is_given).count() != 1 {
            report
                .incomplete(path.clone(), "needs one of httpGet, tcpSocket, grpc, exec and sleep");
        }
        if let Some(get) = &self.http_get {
            if !matches!(get.scheme.as_str(), "" | "HTTP") {
                report.error(path.field("httpGet").field("scheme"), "must be HTTP");
            }
            if get.path.contains(|c: char| !c.is_ascii_graphic()) {
                report.error(path.field("httpGet").field("path"), "must be percent-encoded");
            }
        }
        if self.exec.as_ref().is_some_and(|exec| exec.command.is_empty()) {
            report.incomplete(path.field("exec"), "needs a command");
        }
    }
}
