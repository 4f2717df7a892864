//! What differs between the backends when they are planned. This is the only file of the control
//! plane that lists them.

mod backend_plan;
mod kafka;
mod local;
pub(crate) mod nats;
pub(crate) mod rabbitmq;
mod secrets;
mod streams;

use leat_resources::kinds::SECRET;
use leat_resources::{Backend, Key, knative_config};

pub use self::backend_plan::BackendPlan;

pub(crate) static ALL: &[&dyn BackendPlan] =
    &[&local::Memory, &local::Sled, &kafka::Kafka, &nats::Nats, &rabbitmq::Rabbitmq];

/// # Panics
/// If the backend is not listed above, which a test rules out.
pub fn plan_for(backend: &Backend) -> &'static dyn BackendPlan {
    *ALL.iter().find(|plan| plan.backend() == backend).expect("each backend should have a plan")
}

/// Returns what to put before a path on one of Knative's shared ingress hosts, to get the path of
/// the same resource in Leat.
pub(crate) fn ingress_prefix(host: &str) -> Option<&'static str> {
    let hosts = ALL.iter().flat_map(|plan| plan.ingress_hosts());
    let mut hosts = hosts.chain(&[("broker-ingress", ""), ("job-sink", "/jobsinks")]);
    hosts.find(|(name, _)| *name == host).map(|(_, prefix)| *prefix)
}

/// Returns the ConfigMaps and Secrets whose absence means a default, so that they must be read before any plan.
pub fn default_keys() -> impl Iterator<Item = Key> {
    let namespace = knative_config::key("").namespace;
    let secrets = ALL.iter().flat_map(|plan| plan.default_secrets());
    knative_config::all().chain(secrets.map(move |name| Key::new(&SECRET, &namespace, name)))
}
