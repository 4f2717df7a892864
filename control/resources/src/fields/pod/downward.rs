//! What a pod can be told of itself.

use schemars::JsonSchema;
use serde::Deserialize;

use super::quantity::Quantity;
use crate::{FieldPath, Report};

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldSelector {
    pub field_path: String,
    api_version: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodField<'a> {
    Name,
    Namespace,
    Uid,
    /// One label, or else all.
    Labels(Option<&'a str>),
    Annotations(Option<&'a str>),
    NodeName,
    ServiceAccountName,
    /// An address of the pod or of its host.
    Address,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceSelector {
    /// This container unless given.
    pub container_name: String,
    /// limits or requests, with .cpu or .memory.
    pub resource: String,
    /// 1 unless given.
    pub divisor: Option<Quantity>,
}

impl FieldSelector {
    pub fn field(&self) -> Option<PodField<'_>> {
        let subscript = self.field_path.strip_suffix("']").and_then(|path| path.split_once("['"));
        Some(match subscript.map_or((&*self.field_path, None), |(path, key)| (path, Some(key))) {
            ("metadata.name", None) => PodField::Name,
            ("metadata.namespace", None) => PodField::Namespace,
            ("metadata.uid", None) => PodField::Uid,
            ("metadata.labels", key) => PodField::Labels(key),
            ("metadata.annotations", key) => PodField::Annotations(key),
            ("spec.nodeName", None) => PodField::NodeName,
            ("spec.serviceAccountName", None) => PodField::ServiceAccountName,
            ("status.podIP" | "status.podIPs" | "status.hostIP" | "status.hostIPs", None) => {
                PodField::Address
            }
            _ => return None,
        })
    }

    pub(super) fn check(&self, path: &FieldPath, report: &mut Report) {
        if self.field().is_none() {
            report.error(
                path.field("fieldPath"),
                "expected a field of a pod, such as metadata.name or status.podIP",
            );
        }
    }
}

impl ResourceSelector {
    pub(super) fn check(&self, path: &FieldPath, report: &mut Report) {
        if !matches!(self.resource.split_once('.'), Some(("limits" | "requests", "cpu" | "memory")))
        {
            report
                .error(path.field("resource"), "expected limits or requests, with .cpu or .memory");
        }
    }
}
