//! The defaults for fields that a resource leaves out.

use serde_json::{Value, json};

pub(crate) const CHANNEL_BASED_CLASS: &str = "MTChannelBasedBroker";

/// What the server's flags and Knative's ConfigMaps say.
#[derive(Debug, Clone, Default)]
pub struct Defaults {
    /// The template of the server's default channel.
    pub(crate) server_channel: Option<Value>,
    pub(crate) brokers: Value,
    pub(crate) channels: Value,
    /// Whether the resources are those of a Kubernetes cluster.
    pub is_in_cluster: bool,
}

impl Defaults {
    /// Knative's installer makes the in-memory channel the cluster's default. Nobody has chosen that, and it would
    /// lose events, so the server's own default applies instead.
    pub fn adapt_to_cluster(&mut self) {
        self.is_in_cluster = true;
        if let Some(scopes) = self.channels.as_object_mut()
            && scopes
                .get("clusterDefault")
                .is_some_and(|template| template["kind"] == "InMemoryChannel")
        {
            scopes.remove("clusterDefault");
        }
    }

    pub(crate) fn broker_class(&self, namespace: &str) -> &str {
        let mut classes =
            scopes(&self.brokers, namespace).filter_map(|scope| scope["brokerClass"].as_str());
        classes.next().unwrap_or(CHANNEL_BASED_CLASS)
    }

    /// The `spec.config` and `spec.delivery` of a Broker that has none.
    pub(crate) fn broker_spec(&self, namespace: &str, class: &str) -> (Option<Value>, Value) {
        let inherited = self.broker_class(namespace);
        let for_class = scopes(&self.brokers, namespace).filter_map(|scope| {
            let is_default_class = scope["brokerClass"].as_str().unwrap_or(inherited) == class;
            scope["brokerClasses"].get(class).or(is_default_class.then_some(scope))
        });
        let config =
            for_class.clone().filter_map(Value::as_object).find(|found| found.contains_key("name"));
        let config = config.map(|found| {
            let names = ["apiVersion", "kind", "name", "namespace"];
            found.clone().into_iter().filter(|(field, _)| names.contains(&field.as_str())).collect()
        });
        let shipped =
            || json!({"retry": 10, "backoffPolicy": "exponential", "backoffDelay": "PT0.2S"});
        let delivery = for_class.filter_map(|found| found.get("delivery")).next();
        (config.map(Value::Object), delivery.cloned().unwrap_or_else(shipped))
    }

    pub(crate) fn channel_template(&self, namespace: &str) -> Option<&Value> {
        scopes(&self.channels, namespace).next().or(self.server_channel.as_ref())
    }
}

/// Returns the namespace's defaults, then the cluster's.
fn scopes<'a>(
    config: &'a Value,
    namespace: &str,
) -> impl Iterator<Item = &'a Value> + Clone + use<'a> {
    [config["namespaceDefaults"].get(namespace), config.get("clusterDefault")].into_iter().flatten()
}
