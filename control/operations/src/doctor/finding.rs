use leat_resources::Key;
use serde::Serialize;

use crate::names::short_name;

/// Something that the doctor has found to be wrong.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub plane: &'static str,
    /// The kind of problem, as a name that programs can match on.
    pub check: &'static str,
    pub namespace: String,
    pub resource: String,
    pub cause: String,
    pub next: String,
}

impl Finding {
    /// A finding about a resource that is not as the files declare it, or with `None` about the
    /// files themselves.
    pub fn files(key: Option<&Key>, cause: String, next: &str) -> Self {
        let Some(key) = key else {
            let (namespace, resource) = (String::new(), "the server's files".into());
            return Self {
                plane: "control",
                check: "files",
                namespace,
                resource,
                cause,
                next: next.into(),
            };
        };
        Self::control(key, "files", cause, next)
    }

    /// A finding about the connection to a cluster.
    pub fn cluster(cause: String) -> Self {
        let next = "events flow on the last known rules meanwhile; check the API server, and the rights of Leat's service account";
        Self { check: "cluster", resource: "the cluster".into(), ..Self::files(None, cause, next) }
    }

    pub(super) fn control(
        key: &Key,
        check: &'static str,
        cause: impl Into<String>,
        next: impl Into<String>,
    ) -> Self {
        let (namespace, resource) = (key.namespace.clone(), short_name(key));
        Self {
            plane: "control",
            check,
            namespace,
            resource,
            cause: cause.into(),
            next: next.into(),
        }
    }

    pub(super) fn data(
        key: &Key,
        check: &'static str,
        cause: impl Into<String>,
        next: impl Into<String>,
    ) -> Self {
        Self { plane: "data", ..Self::control(key, check, cause, next) }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (self.check, &self.namespace, &self.resource)
            == (other.check, &other.namespace, &other.resource)
    }
}

/// Formats a `leat` command for a resource, with `-n` if the namespace needs it.
pub(super) fn command(words: &str, name: &str, namespace: &str) -> String {
    let flag = if matches!(namespace, "default" | "") {
        String::new()
    } else {
        format!(" -n {namespace}")
    };
    format!("`leat {words} {name}{flag}`")
}
