//! A pod's volumes.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Deserialize;

use super::downward::{FieldSelector, ResourceSelector};
use crate::fields::names::{check_name, check_namespace};
use crate::{FieldPath, Report};

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeMount {
    pub name: String,
    pub mount_path: String,
    pub sub_path: String,
    pub read_only: bool,
}

/// One of secret, configMap, downwardAPI, projected and emptyDir.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    #[serde(flatten)]
    pub files: Projection,
    pub projected: Option<Projected>,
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
    /// Ignored, like the next.
    medium: String,
    size_limit: String,
}

/// Files from several sources, in one folder.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Projected {
    pub sources: Vec<Projection>,
    #[schemars(range(max = 511))]
    pub default_mode: Option<u32>,
}

/// One of secret, configMap and downwardAPI.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Projection {
    pub secret: Option<FileSource>,
    pub config_map: Option<FileSource>,
    #[serde(rename = "downwardAPI")]
    pub downward_api: Option<Downward>,
}

/// Files that tell of the pod itself.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Downward {
    pub items: Vec<DownwardItem>,
    #[schemars(range(max = 511))]
    pub default_mode: Option<u32>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DownwardItem {
    pub path: String,
    pub field_ref: Option<FieldSelector>,
    pub resource_field_ref: Option<ResourceSelector>,
    #[schemars(range(max = 511))]
    pub mode: Option<u32>,
}

impl Volume {
    pub(super) fn check(&self, path: &FieldPath, report: &mut Report) {
        check_namespace(&self.name, path.field("name"), report);
        let others = usize::from(self.empty_dir.is_some()) + usize::from(self.projected.is_some());
        if self.files.check(path, "secretName", report) + others != 1 {
            report.incomplete(
                path.clone(),
                "needs one of secret, configMap, downwardAPI, projected and emptyDir",
            );
        }
        for (index, source) in
            self.projected.iter().flat_map(|projected| &projected.sources).enumerate()
        {
            let path = path.field("projected").field("sources").index(index);
            if source.check(&path, "name", report) != 1 {
                report.incomplete(path, "needs one of secret, configMap and downwardAPI");
            }
        }
        if self
            .empty_dir
            .as_ref()
            .is_some_and(|empty| !empty.medium.is_empty() || !empty.size_limit.is_empty())
        {
            report.warn(
                path.field("emptyDir"),
                "lies on disk, in the data folder, and its size is not limited",
            );
        }
    }
}

impl Projection {
    /// Returns how many sources it has.
    fn check(&self, path: &FieldPath, secret_name: &str, report: &mut Report) -> usize {
        self.secret
            .iter()
            .for_each(|source| source.check(&path.field("secret"), secret_name, report));
        self.config_map
            .iter()
            .for_each(|source| source.check(&path.field("configMap"), "name", report));
        for (index, item) in
            self.downward_api.iter().flat_map(|downward| &downward.items).enumerate()
        {
            let path = path.field("downwardAPI").field("items").index(index);
            report.require(path.field("path"), &item.path);
            check_inner_path(&item.path, path.field("path"), report);
            match (&item.field_ref, &item.resource_field_ref) {
                (Some(field), None) => field.check(&path.field("fieldRef"), report),
                (None, Some(resource)) => resource.check(&path.field("resourceFieldRef"), report),
                _ => report.incomplete(path, "needs either a fieldRef or a resourceFieldRef"),
            }
        }
        [self.secret.is_some(), self.config_map.is_some(), self.downward_api.is_some()]
            .into_iter()
            .map(usize::from)
            .sum()
    }
}

impl FileSource {
    pub fn source_name(&self) -> &str {
        if self.secret_name.is_empty() { &self.name } else { &self.secret_name }
    }

    fn check(&self, path: &FieldPath, name_field: &str, report: &mut Report) {
        check_name(self.source_name(), path.field(name_field), report);
        let mut seen = BTreeSet::new();
        for (index, item) in self.items.iter().enumerate() {
            let path = path.field("items").index(index);
            report.require(path.field("key"), &item.key);
            report.require(path.field("path"), &item.path);
            check_inner_path(&item.path, path.field("path"), report);
            if !seen.insert(&item.path) {
                report.error(path.field("path"), "is given twice");
            }
        }
    }
}

pub(super) fn check_inner_path(inner: &str, path: FieldPath, report: &mut Report) {
    if inner.starts_with('/') || inner.contains(':') || inner.split('/').any(|step| step == "..") {
        report.error(path, "expected a relative path with no '..' and no ':'");
    }
}
