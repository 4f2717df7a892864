//! The Kubernetes kinds that Knative's resources lean on.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::schema::Content;
use crate::{
    Column, Context, FieldPath, Key, Kind, Object, Report, Role, age, knative_config,
    serving_config,
};

const MAX_DATA_BYTES: usize = 1024 * 1024;

const DATA_COUNT: Column = Column::new("Data", |object| {
    let count = |field| object.get(field).and_then(Value::as_object).map_or(0, Map::len);
    (count("data") + count("binaryData")).to_string()
});

pub static NAMESPACE: Kind = Kind {
    name: "Namespace",
    plural: "namespaces",
    short_names: &["ns"],
    namespaced: false,
    columns: &[Column::new("Status", |o| o.status.text("phase").into()), Column::AGE],
    content: Content::spec::<NamespaceSpec>(),
    admit: |object, _, _| {
        object.content.clear();
        object.status.set("phase", "Active");
        let name = object.metadata.name.clone();
        object.metadata.labels.insert("kubernetes.io/metadata.name".into(), name);
    },
    ..Kind::USUAL
};

/// A group of resources. It exists as soon as something is in it.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NamespaceSpec {
    /// Ignored.
    pub finalizers: Vec<String>,
}

pub static CONFIG_MAP: Kind = Kind {
    name: "ConfigMap",
    plural: "configmaps",
    short_names: &["cm"],
    columns: &[DATA_COUNT, Column::AGE],
    content: Content::fields::<ConfigMap>(),
    admit: |object, context, report| {
        check_data(object, "binaryData", context, report);
        if !serving_config::check(object, report) {
            knative_config::check(object, report);
        }
    },
    ..Kind::USUAL
};

impl Key {
    pub fn config_map(namespace: &str, name: &str) -> Self {
        Self::new(&CONFIG_MAP, namespace, name)
    }
}

/// Named pieces of configuration.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ConfigMap {
    pub data: BTreeMap<String, String>,
    /// Values in base64.
    pub binary_data: BTreeMap<String, String>,
    /// Once true, the data cannot change.
    pub immutable: bool,
}

pub static SECRET: Kind = Kind {
    name: "Secret",
    plural: "secrets",
    columns: &[Column::new("Type", |o| o.text("type").into()), DATA_COUNT, Column::AGE],
    immutable: &["type"],
    content: Content::fields::<Secret>(),
    admit: admit_secret,
    ..Kind::USUAL
};

/// Named pieces of confidential data.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Secret {
    /// Values in base64.
    pub data: BTreeMap<String, String>,
    /// Values in plain text, which are moved into data.
    pub string_data: BTreeMap<String, String>,
    /// Opaque unless given.
    #[serde(rename = "type")]
    pub kind: String,
    /// Once true, the data cannot change.
    pub immutable: bool,
}

fn admit_secret(object: &mut Object, context: &Context<'_>, report: &mut Report) {
    if let Some(Value::Object(plain)) = object.content.remove("stringData") {
        let data = object.content.entry("data").or_insert_with(|| Map::new().into());
        for (key, text) in plain {
            data[key] = BASE64_STANDARD.encode(text.as_str().unwrap_or_default()).into();
        }
    }
    if object.text("type").is_empty() {
        object.content.insert("type".into(), "Opaque".into());
    }
    check_data(object, "data", context, report);
}

/// Picks one entry of a Secret or a ConfigMap in the same namespace.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KeySelector {
    pub name: String,
    pub key: String,
    /// Whether it may be missing.
    pub optional: bool,
}

impl Object {
    /// The entries of a ConfigMap or a Secret, decoded.
    pub fn entry_bytes(&self) -> impl Iterator<Item = (&str, Vec<u8>)> {
        ["data", "binaryData"].into_iter().flat_map(move |field| {
            let is_base64 = field == "binaryData" || self.kind == &SECRET;
            let entries = self.get(field).and_then(Value::as_object).into_iter().flatten();
            entries.filter_map(move |(name, value)| {
                let text = value.as_str()?;
                Some((name.as_str(), if is_base64 { decode_base64(text)? } else { text.into() }))
            })
        })
    }

    /// The entries of a ConfigMap or a Secret, decoded as text.
    pub fn entries(&self) -> impl Iterator<Item = (&str, String)> {
        self.entry_bytes().map(|(name, bytes)| (name, String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn entry(&self, wanted: &str) -> Option<String> {
        self.entries().find(|(name, _)| *name == wanted).map(|(_, text)| text)
    }
}

/// Decodes base64. Line breaks are allowed, since the `base64` command writes them.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok()
}

fn check_data(object: &Object, base64_field: &str, context: &Context<'_>, report: &mut Report) {
    let mut size = 0;
    for field in ["data", "binaryData"] {
        for (key, value) in object.get(field).and_then(Value::as_object).into_iter().flatten() {
            let (path, text) =
                (FieldPath::from(field).field(key), value.as_str().unwrap_or_default());
            let allowed = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            if !allowed
                || key.len() > 253
                || matches!(key.as_str(), "" | ".")
                || key.starts_with("..")
            {
                report.error(
                    path.clone(),
                    "expected a key of up to 253 letters, digits, '-', '_' and '.'",
                );
            }
            let bytes = if field == base64_field {
                decode_base64(text).map(|b| b.len())
            } else {
                Some(text.len())
            };
            size += bytes.unwrap_or_else(|| {
                let plain = if field == "data" { "stringData" } else { "data" };
                report.error(path, format!("expected base64; plain text goes under {plain}"));
                0
            });
        }
    }
    if size > MAX_DATA_BYTES {
        report.error(
            "data".into(),
            format!("takes {size} bytes, past the limit of {MAX_DATA_BYTES}"),
        );
    }
    let frozen =
        context.previous.filter(|previous| previous.get("immutable") == Some(&Value::Bool(true)));
    if frozen.is_some_and(|previous| previous.content != object.content) {
        report.immutable("data".into());
    }
}

pub static SERVICE: Kind = Kind {
    name: "Service",
    plural: "services",
    roles: &[Role::Addressable],
    short_names: &["svc"],
    columns: &[
        Column::new("Type", |o| o.text("spec.type").into()),
        Column::new("External-Name", |o| o.text("spec.externalName").into()),
        Column::AGE,
    ],
    content: Content::spec::<ServiceSpec>(),
    admit: |object, _, report| {
        object.default_spec("type", "ClusterIP");
        let spec: ServiceSpec = object.spec_if_valid();
        if spec.kind == "ExternalName" && url::Host::parse(&spec.external_name).is_err() {
            let message = "expected a host name; a port goes under spec.ports";
            report.error("spec.externalName".into(), message);
        }
    },
    ..Kind::USUAL
};

/// Gives a name to a Deployment, or to a program that runs outside Leat. Fields other than these are kept and ignored.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    /// ExternalName leads to externalName; any other, to the cluster name.
    #[serde(rename = "type")]
    kind: String,
    /// The host that references to this Service lead to.
    external_name: String,
    /// The labels of the pods of a Deployment, which Leat then runs.
    selector: BTreeMap<String, String>,
    /// A destination that names no port gets 80, or else the first.
    ports: Vec<ServicePort>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct ServicePort {
    port: u16,
    /// The container's port, by number or name; the same as port unless given.
    target_port: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl ServiceSpec {
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        let is_chosen = self.selector.iter().all(|(name, value)| labels.get(name) == Some(value));
        self.kind != "ExternalName" && !self.selector.is_empty() && is_chosen
    }

    /// The Service's TCP ports, each with the number or name of its target port.
    pub fn ports(&self) -> impl Iterator<Item = (u16, String)> {
        let is_tcp = |service_port: &&ServicePort| {
            !matches!(
                service_port.others.get("protocol").and_then(Value::as_str),
                Some("UDP" | "SCTP")
            )
        };
        self.ports.iter().filter(is_tcp).map(|service_port| match &service_port.target_port {
            Value::String(name) if !name.is_empty() => (service_port.port, name.clone()),
            Value::Number(number) if number.as_u64() != Some(0) => {
                (service_port.port, number.to_string())
            }
            _ => (service_port.port, service_port.port.to_string()),
        })
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.ports().any(|(number, _)| number == port)
    }

    /// The port of a destination that names none.
    pub fn usual_port(&self) -> u16 {
        self.ports().next().filter(|_| !self.has_port(80)).map_or(80, |(first, _)| first)
    }

    /// Whether the Service has `clusterIP: None`, so that its name stands for the pods themselves.
    pub fn is_headless(&self) -> bool {
        self.others.get("clusterIP").is_some_and(|ip| ip == "None")
    }

    pub fn external_name(&self) -> Option<&str> {
        (self.kind == "ExternalName").then_some(&self.external_name)
    }
}

pub static EVENT: Kind = Kind {
    name: "Event",
    plural: "events",
    short_names: &["ev"],
    columns: &[
        Column::new("Last Seen", |o| age(o.text("lastTimestamp").parse().ok())),
        Column::new("Type", |o| o.text("type").into()),
        Column::new("Reason", |o| o.text("reason").into()),
        Column::new("Object", |o| {
            format!(
                "{}/{}",
                o.text("involvedObject.kind").to_lowercase(),
                o.text("involvedObject.name")
            )
        }),
        Column::new("Message", |o| o.text("message").into()),
    ],
    is_transient: true,
    content: Content::fields::<Event>(),
    ..Kind::USUAL
};

/// Something that happened to a resource. These are not CloudEvents.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    /// The apiVersion, kind, namespace, name and uid of the resource.
    pub involved_object: BTreeMap<String, String>,
    /// Normal or Warning.
    #[serde(rename = "type")]
    pub kind: String,
    pub reason: String,
    pub message: String,
    /// How often it has happened.
    pub count: u32,
    pub first_timestamp: String,
    pub last_timestamp: String,
    /// The component that reports it.
    pub source: BTreeMap<String, String>,
}
