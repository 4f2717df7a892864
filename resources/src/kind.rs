use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use jiff::Timestamp;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use crate::{Context, Metadata, Object, Report, Status, kinds};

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
    /// The columns that follow the name in a listing.
    pub columns: &'static [Column],
    /// Fields that cannot change once the resource exists.
    pub(crate) immutable: &'static [&'static str],
    /// The `leat.dev/` annotations that apply.
    pub settings: &'static [&'static str],
    pub(crate) content_schema: fn() -> Value,
    /// Fills in defaults, and reports what the schema cannot see.
    pub(crate) admit: fn(&mut Object, &Context<'_>, &mut Report),
}

#[derive(Debug, Clone, Copy)]
pub struct Column {
    pub name: &'static str,
    /// Whether the column is shown only with `-o wide`.
    pub wide: bool,
    pub cell: fn(&Object) -> String,
}

impl Column {
    pub(crate) const AGE: Self = Self::new("Age", |o| age(o.metadata.creation_timestamp));
    pub(crate) const URL: Self = Self::new("URL", |o| o.status.text("address.url").into());
    pub(crate) const SINK: Self = Self::new("Sink", |o| o.status.text("sinkUri").into());
    pub(crate) const READY: Self = Self::new("Ready", |o| {
        o.status.ready().map(|ready| format!("{:?}", ready.status)).unwrap_or_default()
    });
    pub(crate) const REASON: Self = Self::new("Reason", |o| {
        o.status.ready().map(|ready| ready.reason.clone()).unwrap_or_default()
    });

    pub(crate) const fn new(name: &'static str, cell: fn(&Object) -> String) -> Self {
        Self { name, wide: false, cell }
    }
}

/// Formats the time since `since` in a single unit, such as `5m` or `3d`.
pub fn age(since: Option<Timestamp>) -> String {
    let seconds = since.map_or(0, |since| Timestamp::now().duration_since(since).as_secs().max(0));
    let units = [(86_400, "d"), (3600, "h"), (60, "m")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / size)
}

impl Kind {
    /// The values that most kinds share. A kind's declaration ends with `..Kind::USUAL`.
    pub(crate) const USUAL: Self = Self {
        group: "",
        versions: &["v1"],
        name: "",
        plural: "",
        short_names: &[],
        namespaced: true,
        is_transient: false,
        columns: &[Column::URL, Column::AGE, Column::READY, Column::REASON],
        immutable: &[],
        settings: &[],
        content_schema: || json!({}),
        admit: |_, _, _| {},
    };

    /// Finds a kind by `apiVersion`, of which only the group counts, and name.
    pub fn find(api_version: &str, name: &str) -> Option<&'static Self> {
        let group = split_api_version(api_version).0;
        kinds::ALL.iter().copied().find(|kind| kind.group == group && kind.name == name)
    }

    pub fn api_version(&self) -> String {
        self.api_version_at(self.versions[0])
    }

    pub fn api_version_at(&self, version: &str) -> String {
        if self.group.is_empty() { version.to_owned() } else { format!("{}/{version}", self.group) }
    }

    pub fn singular(&self) -> String {
        self.name.to_lowercase()
    }

    /// Appends the API group to `word`, as in `triggers.eventing.knative.dev`.
    pub fn qualify(&self, word: &str) -> String {
        if self.group.is_empty() { word.to_owned() } else { format!("{word}.{}", self.group) }
    }

    /// The categories, such as `all`, under which `kubectl get` lists this kind along with others.
    pub fn categories(&self) -> Vec<&'static str> {
        match self.group.split('.').next() {
            _ if self.name == "Pod" => vec!["all"],
            None | Some("") => Vec::new(),
            Some("apps") => vec!["all"],
            Some("leat") => vec!["all", "knative"],
            Some(area) => vec!["all", "knative", area],
        }
    }

    /// The OpenAPI schema of a whole document. Recursive types are under `components.schemas`.
    pub fn schema(&'static self) -> &'static Value {
        static SCHEMAS: OnceLock<HashMap<&'static Kind, OnceLock<Value>>> = OnceLock::new();
        let schemas =
            SCHEMAS.get_or_init(|| kinds::ALL.iter().map(|k| (*k, OnceLock::new())).collect());
        schemas[self].get_or_init(|| {
            let mut schema = (self.content_schema)();
            let properties = &mut schema["properties"];
            properties["apiVersion"] = json!({"type": "string", "description": self.api_version()});
            properties["kind"] = json!({"type": "string", "description": self.name});
            properties["metadata"] = schema_of::<Metadata>();
            properties["status"] = schema_of::<Status>();
            schema
        })
    }

    fn identity(&self) -> (&'static str, &'static str) {
        (self.name, self.group)
    }
}

pub(crate) fn split_api_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    drop_null_types(&mut schema);
    schema
}

/// schemars leaves `type: [x, "null"]` in the definitions of recursive types. OpenAPI 3.0 has no
/// such form, and null means absent in any field anyway.
fn drop_null_types(schema: &mut Value) {
    if let Some(first) = schema.get("type").and_then(|types| types.get(0)).cloned() {
        schema["type"] = first;
    }
    schema
        .as_object_mut()
        .into_iter()
        .flat_map(|fields| fields.values_mut())
        .for_each(drop_null_types);
}

/// Returns the schema of a kind whose only content is a `spec`. The spec's doc comment becomes the
/// kind's description.
pub(crate) fn spec_schema<T: JsonSchema>() -> Value {
    let mut spec = schema_of::<T>();
    let components = spec.as_object_mut().and_then(|spec| spec.remove("components"));
    let mut schema =
        json!({"type": "object", "description": spec["description"], "properties": {}});
    schema["properties"]["spec"] = spec;
    if let Some(components) = components {
        schema["components"] = components;
    }
    schema
}

impl fmt::Debug for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.qualify(self.name))
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Kind {}

impl Ord for Kind {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl PartialOrd for Kind {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Kind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TypeMeta {
    api_version: String,
    kind: String,
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        TypeMeta { api_version: self.api_version(), kind: self.name.to_owned() }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for &'static Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let TypeMeta { api_version, kind } = TypeMeta::deserialize(deserializer)?;
        let unknown = || de::Error::custom(format!("this Leat has no {kind} of {api_version}"));
        Kind::find(&api_version, &kind).ok_or_else(unknown)
    }
}
