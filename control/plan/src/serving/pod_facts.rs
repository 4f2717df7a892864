//! The values that a `fieldRef` or a `resourceFieldRef` gives.

use std::collections::BTreeMap;

use leat_resources::fields::pod::{
    Container, FieldSelector, PodField, PodSpec, Quantity, ResourceSelector,
};
use leat_serving::program::Variable;

pub(super) struct PodFacts<'a> {
    pub spec: &'a PodSpec,
    pub namespace: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub annotations: &'a BTreeMap<String, String>,
}

impl PodFacts<'_> {
    pub fn field(&self, selector: &FieldSelector) -> Option<Variable> {
        let entries = |all: &BTreeMap<String, String>, key: Option<&str>| match key {
            Some(key) => all.get(key).cloned().unwrap_or_default(),
            None => Vec::from_iter(all.iter().map(|(name, value)| format!("{name}={value:?}")))
                .join("\n"),
        };
        Some(Variable::Verbatim(match selector.field()? {
            PodField::Name => return Some(Variable::InstanceName),
            PodField::Uid => return Some(Variable::InstanceUid),
            PodField::Namespace => self.namespace.to_owned(),
            PodField::Labels(key) => entries(self.labels, key),
            PodField::Annotations(key) => entries(self.annotations, key),
            PodField::NodeName => "localhost".into(),
            PodField::ServiceAccountName if self.spec.service_account_name.is_empty() => {
                "default".into()
            }
            PodField::ServiceAccountName => self.spec.service_account_name.clone(),
            // Leat reaches an instance over its loopback, and nothing reaches it otherwise.
            PodField::Address => "127.0.0.1".into(),
        }))
    }

    /// What is not set counts as zero, which runtimes take for no limit.
    pub fn resource(&self, selector: &ResourceSelector, own: &Container) -> Option<Variable> {
        let mut all = self.spec.containers.iter().chain(&self.spec.init_containers);
        let resources = &all
            .find(|container| container.name == selector.container_name)
            .unwrap_or(own)
            .resources;
        let (kind, name) = selector.resource.split_once('.')?;
        let request = resources.requests.get(name).filter(|_| kind == "requests");
        let amount = request.or(resources.limits.get(name)).and_then(Quantity::get).unwrap_or(0.0);
        let divisor =
            selector.divisor.as_ref().and_then(Quantity::get).filter(|divisor| *divisor > 0.0);
        // Quantities are exact to a thousandth, which a quotient of floats is not.
        let [amount, divisor] =
            [amount, divisor.unwrap_or(1.0)].map(|number| (number * 1000.0).round() as u128);
        Some(Variable::Verbatim(amount.div_ceil(divisor.max(1)).to_string()))
    }
}
