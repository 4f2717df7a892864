//! What a request's path and query ask for.

use std::sync::Arc;

use axum::extract::Query;
use axum::http::header::ACCEPT;
use axum::http::{HeaderMap, Uri};
use leat_resources::fields::Selector;
use leat_resources::kinds::absent::ABSENT;
use leat_resources::{Key, Kind, Metadata, Object, kinds, knative_config, serving_config};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ApiError, Role};
use leat_resources::redaction::without_passwords;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Options {
    pub label_selector: String,
    field_selector: String,
    watch: String,
    pub resource_version: String,
    pub timeout_seconds: Option<u32>,
    pub send_initial_events: Option<bool>,
    pub include_object: String,
    pub dry_run: String,
    pub field_manager: String,
    pub field_validation: String,
    pub propagation_policy: String,
}

impl Options {
    pub fn of(uri: &Uri) -> Result<Self, ApiError> {
        Ok(Query::try_from_uri(uri).map_err(|error| ApiError::bad_request(error.body_text()))?.0)
    }

    pub fn is_watch(&self) -> bool {
        matches!(self.watch.as_str(), "true" | "True" | "1")
    }
}

#[derive(Debug)]
pub(super) struct ResourceRequest {
    pub kind: &'static Kind,
    /// The API version in the request's path, which the response must use too.
    pub api_version: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// The subresource in the path, such as `status` or `log`.
    pub subresource: Option<String>,
    pub wants_table: bool,
    pub options: Options,
    role: Role,
    labels: Selector,
    /// A field, the text to compare it with, and whether they must be equal.
    fields: Vec<(String, String, bool)>,
}

impl ResourceRequest {
    pub fn parse(
        segments: &[&str],
        uri: &Uri,
        headers: &HeaderMap,
        role: Role,
    ) -> Result<Self, ApiError> {
        let (group, version, rest) = match segments {
            ["api", version, rest @ ..] => ("", *version, rest),
            ["apis", group, version, rest @ ..] => (*group, *version, rest),
            _ => return Err(ApiError::no_such_path()),
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, within @ ..] if !matches!(within, [] | ["status"]) => {
                (Some(*namespace), within)
            }
            _ => (None, rest),
        };
        let ([plural]
        | [plural, _]
        | [plural, _, "status" | "log" | "scale" | "portforward" | "exec" | "attach"]) = rest
        else {
            return Err(ApiError::no_such_path());
        };
        let name = rest.get(1).copied();
        let is_requested = |kind: &&Kind| {
            let scope_fits = if kind.namespaced {
                namespace.is_some() || name.is_none()
            } else {
                namespace.is_none()
            };
            kind.group == group
                && kind.plural == *plural
                && kind.versions.contains(&version)
                && scope_fits
        };
        let kind = served_kinds().find(is_requested).ok_or_else(ApiError::no_such_path)?;
        let options = Options::of(uri)?;
        let accept =
            headers.get(ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default();
        Ok(Self {
            kind,
            api_version: kind.api_version_at(version),
            namespace: namespace.map(str::to_owned),
            name: name.map(str::to_owned),
            subresource: rest.get(2).map(|name| (*name).to_owned()),
            wants_table: accept.split(',').next().is_some_and(|first| first.contains("as=Table")),
            labels: options.label_selector.parse().map_err(ApiError::bad_request)?,
            fields: parse_fields(&options.field_selector)?,
            options,
            role,
        })
    }

    pub fn key(&self, name: &str) -> Key {
        Key::new(self.kind, self.namespace.as_deref().unwrap_or("default"), name)
    }

    /// Returns the resource as this caller may see it, if the request selects it. Passwords are
    /// masked first, because a field selector could otherwise test guesses at one.
    pub fn select(&self, object: &Arc<Object>) -> Option<Arc<Object>> {
        (object.kind == self.kind)
            .then(|| self.visible(object))
            .filter(|visible| self.selects(visible))
    }

    pub fn visible(&self, object: &Arc<Object>) -> Arc<Object> {
        if self.role == Role::Admin { object.clone() } else { Arc::new(without_passwords(object)) }
    }

    fn selects(&self, object: &Object) -> bool {
        let metadata = &object.metadata;
        let holds = |(field, wanted, equal): &(String, String, bool)| {
            let actual = match field.as_str() {
                "metadata.name" => &metadata.name,
                "metadata.namespace" => &metadata.namespace,
                "status.phase" => object.status.text("phase"),
                other => object.text(other),
            };
            (actual == wanted) == *equal
        };
        object.kind == self.kind
            && self.namespace.as_ref().is_none_or(|namespace| *namespace == metadata.namespace)
            && self.name.as_ref().is_none_or(|name| *name == metadata.name)
            && self.labels.matches(&metadata.labels)
            && self.fields.iter().all(holds)
    }

    pub fn is_for_scale(&self) -> bool {
        self.subresource.as_deref() == Some("scale")
    }

    pub fn show(&self, object: &Object) -> Value {
        if self.is_for_scale() {
            return scale_of(object);
        }
        let mut json = object.to_json();
        json["apiVersion"] = self.api_version.as_str().into();
        // Typed clients count on a status from the start.
        if matches!(object.kind.group, "apps" | "batch") && json["status"].is_null() {
            json["status"] = json!({});
        }
        json
    }
}

/// Every kind that has a path.
pub(super) fn served_kinds() -> impl Iterator<Item = &'static Kind> + Clone {
    kinds::ALL.iter().chain(ABSENT).copied()
}

pub(super) fn scale_of(deployment: &Object) -> Value {
    let Metadata { name, namespace, uid, resource_version, .. } = &deployment.metadata;
    json!({
           "apiVersion": "autoscaling/v1",
           "kind": "Scale",
           "metadata": {"name": name, "namespace": namespace, "uid": uid, "resourceVersion": resource_version},
           "spec": {"replicas": deployment.get("spec.replicas")},
           "status": {"replicas": deployment.status.number("replicas")},
    })
}

/// Returns a ConfigMap that Knative installs as it is until someone writes it. It is not stored before then, so
/// that a manifest can still create it.
pub(super) fn installed(key: &Key) -> Option<Arc<Object>> {
    (serving_config::is_installed(key) || knative_config::is_installed(key))
        .then(|| Arc::new(Object::new(key)))
}

/// Parses a field selector. It can select on the name, the namespace, the phase, and any string outside
/// `metadata` and `status`.
fn parse_fields(selector: &str) -> Result<Vec<(String, String, bool)>, ApiError> {
    let parse = |term: &str| {
        let forms = [("!=", false), ("==", true), ("=", true)];
        let parts =
            forms.into_iter().find_map(|(sign, equal)| Some((term.split_once(sign)?, equal)));
        let is_served = |field: &str| {
            matches!(field, "metadata.name" | "metadata.namespace" | "status.phase")
                || !(field.starts_with("metadata.") || field.starts_with("status."))
        };
        match parts {
            Some(((field, value), equal)) if is_served(field) => {
                Ok((field.to_owned(), value.to_owned(), equal))
            }
            _ => {
                Err(ApiError::bad_request(format!("the field selector {term:?} is not supported")))
            }
        }
    };
    selector.split(',').filter(|term| !term.is_empty()).map(parse).collect()
}
