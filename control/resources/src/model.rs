//! A resource, and the declarations of its kind and its backend. These types refer to each other,
//! so they are defined together. Their methods are in the files of their names.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::schema::Content;
use crate::{AnySetting, CopyOnWrite, Defaults, Metadata, Report, Role, Status};

/// A resource of any kind. Its serialised form is the Kubernetes one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    #[serde(flatten)]
    pub kind: &'static Kind,
    pub metadata: Metadata,
    /// `spec`, or whatever else the kind has at the top, such as `data`. A change of the status does
    /// not copy it.
    #[serde(flatten)]
    pub content: CopyOnWrite<Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Status::is_empty")]
    pub status: Status,
}

/// Identifies a resource. Keys sort by kind, then namespace, then name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: &'static Kind,
    /// The namespace is empty for a cluster-scoped kind, which only Namespace is.
    pub namespace: String,
    pub name: String,
}

/// All that the generic code needs to know about one kind.
pub struct Kind {
    /// The API group. It is empty for Kubernetes' core group.
    pub group: &'static str,
    /// The API versions, with the preferred one first. They all share one schema.
    pub versions: &'static [&'static str],
    pub name: &'static str,
    pub plural: &'static str,
    pub short_names: &'static [&'static str],
    pub namespaced: bool,
    /// Whether only the server creates resources of this kind, and they are lost when it stops.
    pub is_transient: bool,
    pub roles: &'static [Role],
    /// The backend on which every resource of this kind keeps or finds its events.
    pub backend: Option<&'static Backend>,
    /// The columns that follow the name in a listing.
    pub columns: &'static [Column],
    /// Fields that cannot change once the resource exists.
    pub immutable: &'static [&'static str],
    /// The field of the spec that says what to run. In a cluster that is for Kubernetes to judge.
    pub template: Option<&'static str>,
    pub(crate) content: Content,
    /// Fills in defaults, and reports what the schema cannot see.
    pub(crate) admit: fn(&mut Object, &Context<'_>, &mut Report),
}

#[derive(Debug, Clone, Copy)]
pub struct Column {
    pub name: &'static str,
    /// Whether the column is shown only with `-o wide`.
    pub wide: bool,
    pub cell: fn(&Object) -> String,
    /// The JSONPath of the cell, for a CustomResourceDefinition. It is empty if there is none.
    pub path: &'static str,
}

/// A place where channels keep their events. Leat knows of a backend through its kind of channel.
pub struct Backend {
    /// The name in `leat.dev/channel` and `--default-channel`.
    pub name: &'static str,
    /// Whether the events lie on a server that other replicas can use too.
    pub is_shared: bool,
    /// Whether the events are lost when Leat stops.
    pub is_volatile: bool,
    /// The Broker classes that choose this backend.
    pub broker_classes: &'static [&'static str],
    /// The ConfigMaps of Knative's installer that a Broker may name although they do not exist.
    pub(crate) config_maps: &'static [&'static str],
    /// Checks a key of a ConfigMap in Knative's namespace, and returns whether the backend reads it.
    pub(crate) check_config_key: fn(&Object, &str, &mut Report) -> bool,
    pub(crate) settings: &'static [&'static dyn AnySetting],
    /// Checks a resource of any kind. The second argument is its previous version.
    pub(crate) check: fn(&Object, Option<&Object>, &mut Report),
    /// See [`adopt_export`](crate::adopt_export).
    pub(crate) adopt_export: fn(&Kind, &mut Value),
}

/// What admission may know beside the document.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub defaults: &'a Defaults,
    /// Finds another resource.
    pub find: &'a dyn Fn(&Key) -> Option<&'a Object>,
    /// The resource as it is now, if this is an update.
    pub previous: Option<&'a Object>,
    /// Whether an unknown field is an error, or is dropped with a warning.
    pub strict: bool,
}
