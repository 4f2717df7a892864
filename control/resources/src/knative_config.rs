//! The ConfigMaps with which Knative itself is configured.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::admission::structure;
use crate::fields::Delivery;
use crate::kinds::messaging::ChannelTemplate;

use crate::schema::schema_of;
use crate::{Backend, Defaults, FieldPath, InvalidValue, Key, Lookup, Object, Report};

const NAMESPACE: &str = "knative-eventing";
const BROKER_DEFAULTS: (&str, &str) = ("config-br-defaults", "default-br-config");
const CHANNEL_DEFAULTS: (&str, &str) = ("default-ch-webhook", "default-ch-config");
/// The ConfigMap that Knative's installer supplies for a Broker's `spec.config`, and the key that
/// holds the channel template in any such ConfigMap.
const BROKER_CHANNEL: (&str, &str) = ("config-br-default-channel", "channel-template-spec");

const AUTO_CREATE: (&str, &str) = ("config-features", "eventtype-auto-create");

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct Scoped<T: Default> {
    cluster_default: Option<T>,
    namespace_defaults: BTreeMap<String, T>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct BrokerDefault {
    broker_class: String,
    broker_classes: BTreeMap<String, ClassDefault>,
    #[serde(flatten)]
    class_default: ClassDefault,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct ClassDefault {
    api_version: String,
    kind: String,
    name: String,
    namespace: String,
    delivery: Option<Delivery>,
}

impl Defaults {
    /// Reads the defaults from Knative's ConfigMaps. `config_map` looks one up by its key.
    pub fn new<'a>(backend: &Backend, config_map: impl Fn(&Key) -> Option<&'a Object>) -> Self {
        let find = |name: &str| config_map(&key(name));
        let ignored = &mut Report::default();
        let brokers = find(BROKER_DEFAULTS.0)
            .map(|map| read::<Scoped<BrokerDefault>>(map, BROKER_DEFAULTS.1, ignored));
        let channels = find(CHANNEL_DEFAULTS.0)
            .map(|map| read::<Scoped<ChannelTemplate>>(map, CHANNEL_DEFAULTS.1, ignored));
        Self {
            server_channel: backend.channel_template(),
            brokers: brokers.unwrap_or_default().0,
            channels: channels.unwrap_or_default().0,
            is_in_cluster: false,
        }
    }
}

/// Returns the key of one of Knative Eventing's own ConfigMaps.
pub fn key(name: &str) -> Key {
    Key::config_map(NAMESPACE, name)
}

/// Whether an EventType is to be made for each type of event that is seen.
pub fn creates_event_types(lookup: &dyn Lookup) -> bool {
    let value = lookup.get(&key(AUTO_CREATE.0)).and_then(|features| features.entry(AUTO_CREATE.1));
    value.is_some_and(|value| value.trim().eq_ignore_ascii_case("enabled"))
}

/// Whether Leat stands in for this ConfigMap when it is absent, as Knative's installer would.
pub fn is_shipped(config_map: &Key) -> bool {
    let names = Backend::all().flat_map(|backend| backend.config_maps);
    names.chain([&BROKER_CHANNEL.0]).any(|name| key(name) == *config_map)
}

/// Returns those of Knative's ConfigMaps whose absence means a default.
pub fn all() -> impl Iterator<Item = Key> {
    let names = [BROKER_DEFAULTS.0, CHANNEL_DEFAULTS.0, BROKER_CHANNEL.0, AUTO_CREATE.0];
    names
        .into_iter()
        .chain(Backend::all().flat_map(|backend| backend.config_maps).copied())
        .map(key)
}

/// Whether it is the ConfigMap that Knative's webhook gives to a Broker that names none.
pub fn is_default_for_brokers(config_map: &Key) -> bool {
    *config_map == key(BROKER_CHANNEL.0)
}

/// Returns Knative's `default-authorization-mode`, if its `authentication-oidc` is on.
pub fn authorization_mode(lookup: &dyn Lookup) -> Option<String> {
    let features = lookup.get(&key(AUTO_CREATE.0))?;
    let flag = |name: &str| features.entry(name).map(|value| value.trim().to_ascii_lowercase());
    flag("authentication-oidc").filter(|value| value == "enabled")?;
    Some(flag("default-authorization-mode").unwrap_or("allow-same-namespace".into()))
}

/// Whether it is one of the ConfigMaps that every installation of Knative Eventing has.
pub fn is_installed(config_map: &Key) -> bool {
    all().any(|known| known == *config_map)
}

/// The channel template in a ConfigMap that a Broker's `spec.config` names.
pub fn broker_channel(config_map: &Object) -> Result<ChannelTemplate, InvalidValue> {
    let (_, template) =
        read::<ChannelTemplate>(config_map, BROKER_CHANNEL.1, &mut Report::default());
    match template.backend() {
        Some(_) => Ok(template),
        None => Err(InvalidValue(format!(
            "{} needs a {:?} that names a kind of channel",
            config_map.key(),
            BROKER_CHANNEL.1
        ))),
    }
}

/// Checks the keys that Leat reads, and warns of Knative's others.
pub(crate) fn check(config_map: &Object, report: &mut Report) {
    let Some(data) = config_map.get("data").and_then(Value::as_object) else { return };
    let (namespace, name) =
        (config_map.metadata.namespace.as_str(), config_map.metadata.name.as_str());
    let is_knative = matches!(namespace, NAMESPACE | "knative-serving")
        && (name.starts_with("config-") || name == CHANNEL_DEFAULTS.0);
    for key in data.keys().map(String::as_str) {
        let (path, mut inner) = (FieldPath::from("data").field(key), Report::default());
        let root = FieldPath::default();
        if is_knative && (name, key) == BROKER_DEFAULTS {
            for (path, scope) in
                read::<Scoped<BrokerDefault>>(config_map, key, &mut inner).1.entries()
            {
                Delivery::check(scope.class_default.delivery.as_ref(), &path, &mut inner);
                for (class, class_default) in &scope.broker_classes {
                    Delivery::check(
                        class_default.delivery.as_ref(),
                        &path.field("brokerClasses").field(class),
                        &mut inner,
                    );
                }
            }
        } else if is_knative && (name, key) == CHANNEL_DEFAULTS {
            for (path, template) in
                read::<Scoped<ChannelTemplate>>(config_map, key, &mut inner).1.entries()
            {
                template.check(&path, &mut inner);
            }
        } else if key == BROKER_CHANNEL.1 {
            read::<ChannelTemplate>(config_map, key, &mut inner).1.check(&root, &mut inner);
        } else if is_knative && (name, key) == AUTO_CREATE {
            let value = data[key].as_str().unwrap_or_default().trim().to_ascii_lowercase();
            if !matches!(&*value, "enabled" | "disabled") {
                inner.warn(root, "counts as disabled; expected enabled or disabled");
            }
        } else if !(namespace == NAMESPACE
            && Backend::all()
                .any(|backend| (backend.check_config_key)(config_map, key, &mut inner)))
            && is_knative
            && !key.starts_with('_')
        {
            inner.warn(root, "Leat ignores this key");
        }
        report.nest(&path, inner);
    }
}

impl<T: Default> Scoped<T> {
    fn entries(self) -> impl Iterator<Item = (FieldPath, T)> {
        let namespaced = self.namespace_defaults.into_iter();
        let namespaced = namespaced
            .map(|(name, scope)| (FieldPath::from("namespaceDefaults").field(&name), scope));
        self.cluster_default
            .map(|scope| ("clusterDefault".into(), scope))
            .into_iter()
            .chain(namespaced)
    }
}

/// Reads the YAML that a key holds, as checked JSON and as its type.
pub(crate) fn read<T: DeserializeOwned + JsonSchema + Default>(
    config_map: &Object,
    key: &str,
    report: &mut Report,
) -> (Value, T) {
    let yaml = config_map.get("data").and_then(|data| data[key].as_str()).unwrap_or("{}");
    let mut value = serde_saphyr::from_str(yaml).unwrap_or_else(|error: serde_saphyr::Error| {
        report
            .error(FieldPath::default(), format!("is not valid YAML: {}", error.without_snippet()));
        report.explain(FieldPath::default());
        json!({})
    });
    structure::check(&mut value, &schema_of::<T>(), false, report);
    let typed = T::deserialize(&value).unwrap_or_default();
    (value, typed)
}
