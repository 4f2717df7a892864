use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use crate::admission::structure::MEANS_NOTHING;
use crate::{FieldPath, Key, Kind, Report};

/// Where events go: a reference to something that has an address, a URI, or both.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Destination {
    #[serde(rename = "ref")]
    pub reference: Option<Reference>,
    /// Absolute by itself; beside ref, relative to that address.
    pub uri: Option<String>,
    /// Certificates in PEM to trust for HTTPS, beside the system's.
    #[serde(rename = "CACerts")]
    pub ca_certs: Option<String>,
    /// In a cluster, each delivery has a service account's token for this audience.
    pub audience: Option<String>,
}

/// Names another resource.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub api_version: String,
    /// May stand in for apiVersion.
    pub group: String,
    pub kind: String,
    pub name: String,
    /// That of the referring resource unless given.
    pub namespace: String,
    /// In a cluster, the name of one of its status.addresses.
    pub address: Option<String>,
}

impl Reference {
    pub fn api_version(&self) -> String {
        if self.api_version.is_empty() {
            format!("{}/", self.group)
        } else {
            self.api_version.clone()
        }
    }

    pub fn namespace_or<'a>(&'a self, own_namespace: &'a str) -> &'a str {
        if self.namespace.is_empty() { own_namespace } else { &self.namespace }
    }

    /// Returns the key of the referenced resource, or `None` for a kind that Leat does not have.
    pub fn key(&self, own_namespace: &str) -> Option<Key> {
        let kind = Kind::find(&self.api_version(), &self.kind)?;
        Some(Key::new(kind, self.namespace_or(own_namespace), &self.name))
    }

    pub(crate) fn check(&self, path: &FieldPath, report: &mut Report) {
        if self.group.is_empty() {
            report.require(path.field("apiVersion"), &self.api_version);
        }
        report.require(path.field("kind"), &self.kind);
        super::names::check_name(&self.name, path.field("name"), report);
        if !self.namespace.is_empty() {
            super::names::check_namespace(&self.namespace, path.field("namespace"), report);
        }
    }
}

impl Destination {
    /// Whether no field is set. Some clients write `reply: {}` to say that there is no reply
    /// destination.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it names only a host, with no slash after it.
    pub fn has_no_path(&self) -> bool {
        let uri = self.uri.as_deref().unwrap_or_default();
        uri.is_empty() || uri.split_once("://").is_some_and(|(_, rest)| !rest.contains('/'))
    }

    pub(crate) fn check_optional(destination: Option<&Self>, path: FieldPath, report: &mut Report) {
        if let Some(destination) = destination.filter(|destination| !destination.is_empty()) {
            destination.check(path, report);
        }
    }

    pub(crate) fn check(&self, path: FieldPath, report: &mut Report) {
        let uri = self.uri.as_deref().filter(|uri| !uri.is_empty());
        let is_http = |url: Url| matches!(url.scheme(), "http" | "https");
        match (&self.reference, uri) {
            (None, None) => report.incomplete(path.clone(), "needs a ref or a uri"),
            (None, Some(uri)) if !Url::parse(uri).is_ok_and(is_http) => {
                let expected = "an absolute URL that starts with http:// or https://";
                report.error(path.field("uri"), format!("expected {expected}, found {uri:?}"));
            }
            (Some(_), Some(uri)) if Url::parse(uri).is_ok() || uri.starts_with("//") => {
                report
                    .error(path.field("uri"), "must be relative beside ref; remove one of the two");
            }
            _ => {}
        }
        if let Some(reference) = &self.reference {
            reference.check(&path.field("ref"), report);
        }
        if self.ca_certs.as_ref().is_some_and(|pem| !pem.contains("-----BEGIN CERTIFICATE-----")) {
            report.error(path.field("CACerts"), "expected the text of certificates in PEM");
        }
        if self.audience.is_some() {
            report.warn(path.field("audience"), MEANS_NOTHING);
        }
    }
}
