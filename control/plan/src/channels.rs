//! Finds the channel that holds a resource's events.

use leat_channel::ChannelName;
use leat_resources::fields::Reference;
use leat_resources::kinds::eventing::{BrokerSpec, backend_by_class};
use leat_resources::kinds::eventing::{CLASS, LEAT_CLASS};
use leat_resources::kinds::messaging::ChannelTemplate;
use leat_resources::kinds::rabbitmq::RABBITMQ;
use leat_resources::kinds::{CHANNEL, CONFIG_MAP, PARALLEL, RABBITMQ_BROKER_CONFIG, SEQUENCE};
use leat_resources::{Admitted, Backend, Key, Lookup, Object, Role, knative_config, settings};
use serde::Deserialize;

use crate::Resolver;
use crate::backends::rabbitmq::CLUSTER_KIND;
use crate::{PlanError, flows};

/// The name under which a backend stores a resource's events.
pub fn channel_name(Key { kind, namespace, name }: &Key) -> ChannelName {
    ChannelName { plural: kind.plural.into(), namespace: namespace.clone(), name: name.clone() }
}

/// The endpoint at which events enter an addressable resource; `None` if it has no address.
pub fn entry_of(object: &Object) -> Option<Key> {
    let (kind, name) = (object.kind, &object.metadata.name);
    if kind.has(Role::Endpoint) {
        Some(object.key())
    } else if kind == &CHANNEL {
        backing_channel(object, name)
    } else if kind == &SEQUENCE {
        backing_channel(object, &flows::step_name(name, 0))
    } else if kind == &PARALLEL {
        backing_channel(object, &flows::fan_out_name(name))
    } else {
        None
    }
}

/// The key of the channel called `name` that `owner` makes from its channel template.
pub(super) fn backing_channel(owner: &Object, name: &str) -> Option<Key> {
    let template = ChannelTemplate::deserialize(owner.get("spec.channelTemplate")?).ok()?;
    Some(Key::new(template.kind()?, &owner.metadata.namespace, name))
}

/// The backend that a Broker asks for; `None` leaves it to the server.
pub fn broker_backend(
    broker: &Admitted,
    Resolver { lookup, addresses }: Resolver<'_>,
) -> Result<Option<&'static Backend>, PlanError> {
    if let Some(chosen) = broker.setting(&settings::CHANNEL).or(backend_by_class(broker)) {
        return Ok(Some(chosen));
    }
    let is_rabbitmq =
        |config: &Reference| [RABBITMQ_BROKER_CONFIG.name, CLUSTER_KIND].contains(&&*config.kind);
    if broker.spec::<BrokerSpec>().config.as_ref().is_some_and(is_rabbitmq) {
        return Ok(Some(&RABBITMQ));
    }
    let Some(config_map) = broker_config(broker, lookup)? else { return Ok(None) };
    // In a cluster, this ConfigMap comes from Knative's installer, so nobody has chosen to lose events.
    let is_stock =
        addresses.cluster.is_some() && knative_config::is_default_for_brokers(&config_map.key());
    Ok(knative_config::broker_channel(&config_map)?
        .backend()
        .filter(|backend| !(is_stock && backend.is_volatile)))
}

/// The ConfigMap that a Broker's `spec.config` names. It is `None` if the Broker names none, or
/// names a missing one that Knative ships, for which Leat has defaults.
pub(super) fn broker_config(
    broker: &Admitted,
    lookup: &dyn Lookup,
) -> Result<Option<Admitted>, PlanError> {
    let Some(config) = broker.spec::<BrokerSpec>().config else { return Ok(None) };
    let key = config.key(&broker.metadata.namespace).filter(|key| key.kind == &CONFIG_MAP);
    let key =
        key.ok_or_else(|| format!("spec.config names a {:?}; name a ConfigMap", config.kind))?;
    // Knative's webhook names this one for Brokers of any class, and it asks for a channel in memory.
    if broker.annotation(CLASS) == Some(LEAT_CLASS) && knative_config::is_default_for_brokers(&key)
    {
        return Ok(None);
    }
    match lookup.get(&key) {
        None if !knative_config::is_shipped(&key) => Err(PlanError::Missing(key)),
        found => Ok(found),
    }
}
