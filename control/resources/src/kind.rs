use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use crate::schema::{Content, schema_of};
use crate::{Column, Key, Kind, Metadata, Role, Status, kinds};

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
        template: None,
        roles: &[],
        backend: None,
        content: Content { schema: || json!({}), parse: |_| Ok(()) },
        admit: |_, _, _| {},
    };

    /// Finds a kind by `apiVersion`, of which only the group counts, and name.
    pub fn find(api_version: &str, name: &str) -> Option<&'static Self> {
        let group = split_api_version(api_version).0;
        kinds::ALL.iter().copied().find(|kind| kind.group == group && kind.name == name)
    }

    /// Returns the kinds that have this role, in the order of [`kinds::ALL`].
    pub fn with(role: Role) -> impl Iterator<Item = &'static Self> + Clone {
        kinds::ALL.iter().copied().filter(move |kind| kind.has(role))
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    /// Whether resources of this kind have a reconciler, which every kind outside the core group
    /// does if it has a status.
    pub fn is_reconciled(&self) -> bool {
        !self.group.is_empty() && !self.has(Role::Inert) && !self.has(Role::Configuration)
    }

    /// Returns the values of this kind's keys, in one namespace or in all.
    pub fn range<'a, T>(
        &'static self,
        map: &'a BTreeMap<Key, T>,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = &'a T> {
        let from = map.range(Key::new(self, namespace.unwrap_or_default(), "")..);
        let is_wanted = move |key: &Key| {
            key.kind == self && namespace.is_none_or(|wanted| key.namespace == wanted)
        };
        from.take_while(move |(key, _)| is_wanted(key)).map(|(_, value)| value)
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
            _ if self.has(Role::Inert) => Vec::new(),
            None | Some("") => Vec::new(),
            Some("apps" | "batch") => vec!["all"],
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
            let mut schema = (self.content.schema)();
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
