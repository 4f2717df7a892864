//! The ConfigMaps and the annotation with which Knative's NATS extension is configured.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use super::StreamSettings;
use crate::admission::structure;
use crate::kinds::addresses::split_addresses;
use crate::knative_config::{self, read};
use crate::schema::schema_of;
use crate::setting::settings;
use crate::{Admitted, FieldPath, InvalidValue, Lookup, Object, Report, Setting};

/// The ConfigMaps that say where NATS is, for Brokers and for channels, and their key.
pub const BROKER_SERVER: &str = "config-nats-broker";
pub const CHANNEL_SERVER: &str = "config-nats";
pub const SERVER_KEY: &str = "eventing-nats";
/// The ConfigMap with the Brokers' settings, and its key.
pub const BROKER_DEFAULTS: &str = "natsjetstream-broker-config";
const DEFAULTS_KEY: &str = "config";

settings! {
    /// The settings of one Broker, as JSON. This is Knative's annotation.
    BROKER_CONFIG: BrokerConfig = Setting {
        name: "natsjetstream.eventing.knative.dev/config",
        roles: &[],
        kinds: &["Broker"],
        parse: |text| serde_json::from_str(text).map_err(|error| InvalidValue(format!("expected JSON with a \"stream\": {error}"))),
    };
}

/// Of Knative's settings for a Broker, only those of the stream mean anything to Leat.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BrokerConfig {
    pub stream: StreamSettings,
    consumer: Map<String, Value>,
    ingress: Map<String, Value>,
    filter: Map<String, Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct BrokerDefaults {
    cluster_default: BrokerConfig,
    namespace_defaults: BTreeMap<String, BrokerConfig>,
}

/// Says where NATS is, and how to sign in.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerConfig {
    /// One URL, or several with commas between them; the server's NATS unless given.
    pub url: String,
    pub auth: Auth,
    pub tls: Option<Authority>,
    /// Ignored: Leat reconnects for as long as it takes.
    conn_opts: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Auth {
    /// A Secret with a credentials file, under nats.creds unless a key is given.
    pub credential_file: FromSecret,
    /// A Secret with tls.crt and tls.key, for mutual TLS.
    pub tls: FromSecret,
    /// A Secret with user and password, with token, or with nkey.
    pub secret: Option<SecretName>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FromSecret {
    pub secret: Option<SecretName>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SecretName {
    pub name: String,
    pub key: Option<String>,
}

/// The authority to trust, beside the system's.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Authority {
    /// Certificates in PEM, as base64.
    pub ca_bundle: String,
    /// A Secret with ca.crt.
    pub secret: Option<SecretName>,
}

impl ServerConfig {
    pub fn of(config_map: &Object) -> Self {
        read(config_map, SERVER_KEY, &mut Report::default()).1
    }

    pub(super) fn check(&self, path: &FieldPath, report: &mut Report) {
        if !self.url.is_empty()
            && let Err(why) = parse_urls(&self.url)
        {
            report.error(path.field("url"), why);
        }
    }
}

/// The settings of a Broker's streams: from its annotation, or else from Knative's ConfigMap.
pub fn broker_stream(broker: &Admitted, lookup: &dyn Lookup) -> StreamSettings {
    let from_defaults = || {
        let config_map = lookup.get(&knative_config::key(BROKER_DEFAULTS))?;
        let mut defaults: BrokerDefaults =
            read(&config_map, DEFAULTS_KEY, &mut Report::default()).1;
        Some(
            defaults
                .namespace_defaults
                .remove(&broker.metadata.namespace)
                .unwrap_or(defaults.cluster_default),
        )
    };
    broker.setting(&BROKER_CONFIG).or_else(from_defaults).unwrap_or_default().stream
}

pub(super) fn check_annotation(object: &Object, report: &mut Report) {
    let json =
        object.annotation(BROKER_CONFIG.name).and_then(|text| serde_json::from_str(text).ok());
    if let Some((config, mut json)) = object.setting_if_valid(&BROKER_CONFIG).zip(json) {
        let mut inner = Report::default();
        structure::check(&mut json, &schema_of::<BrokerConfig>(), false, &mut inner);
        config.stream.check(&"stream".into(), &mut inner);
        report.nest(&FieldPath::annotation(BROKER_CONFIG.name), inner);
    }
}

/// Checks a key of a ConfigMap, and returns whether it is one of the NATS extension's.
pub(super) fn check_key(config_map: &Object, key: &str, report: &mut Report) -> bool {
    match (config_map.metadata.name.as_str(), key) {
        (BROKER_SERVER | CHANNEL_SERVER, SERVER_KEY) => {
            read::<ServerConfig>(config_map, key, report).1.check(&FieldPath::default(), report);
        }
        (BROKER_DEFAULTS, DEFAULTS_KEY) => {
            let defaults: BrokerDefaults = read(config_map, key, report).1;
            defaults.cluster_default.stream.check(&"clusterDefault.stream".into(), report);
            for (namespace, config) in &defaults.namespace_defaults {
                config.stream.check(
                    &FieldPath::from("namespaceDefaults").field(namespace).field("stream"),
                    report,
                );
            }
        }
        _ => return false,
    }
    true
}

/// Reads the URLs of NATS servers. As in NATS's own clients, the scheme may be left out.
pub fn parse_urls(text: &str) -> Result<Vec<Url>, InvalidValue> {
    let items = split_addresses(text);
    let parse = |item: &str| {
        let url = if item.contains("://") {
            Url::parse(item)
        } else {
            Url::parse(&format!("nats://{item}"))
        };
        url.ok().filter(|url| {
            matches!(url.scheme(), "nats" | "tls") && url.has_host() && url.path().len() <= 1
        })
    };
    // The error does not quote the text, since it may hold a password.
    let expected = || {
        InvalidValue("expected nats://[USER:PASSWORD@]HOST[:PORT] or tls://..., or several with commas between them".into())
    };
    items.map(parse).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()).ok_or_else(expected)
}
