//! Finds the channel that holds a resource's events.

use std::sync::Arc;

use leat_resources::fields::Backend;
use leat_resources::kinds::eventing::{BrokerSpec, is_kafka_class};
use leat_resources::kinds::messaging::{ChannelTemplate, backend_of};
use leat_resources::kinds::{
    BROKER, CHANNEL, CONFIG_MAP, KAFKA_SINK, LOG_SINK, PARALLEL, SEQUENCE,
};
use leat_resources::{Key, Kind, Object, knative_config};
use serde::Deserialize;

use super::{Lookup, flows};

/// Whether resources of this kind take events at a path of their own.
pub(super) fn is_endpoint(kind: &Kind) -> bool {
    [&BROKER, &LOG_SINK, &KAFKA_SINK].contains(&kind) || backend_of(kind).is_some()
}

/// The endpoint at which events enter an addressable resource; `None` if it has no address.
pub(crate) fn entry_of(object: &Object) -> Option<Key> {
    let (kind, name) = (object.kind, &object.metadata.name);
    if is_endpoint(kind) {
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
pub(crate) fn broker_backend(
    broker: &Object,
    lookup: &dyn Lookup,
) -> Result<Option<Backend>, String> {
    if let Some(chosen) =
        broker.chosen_backend().or(is_kafka_class(broker).then_some(Backend::Kafka))
    {
        return Ok(Some(chosen));
    }
    let Some(config_map) = broker_config(broker, lookup)? else { return Ok(None) };
    Ok(knative_config::broker_channel(&config_map)?.backend())
}

/// The ConfigMap that a Broker's `spec.config` names. It is `None` if the Broker names none, or
/// names a missing one that Knative ships, for which Leat has defaults.
pub(super) fn broker_config(
    broker: &Object,
    lookup: &dyn Lookup,
) -> Result<Option<Arc<Object>>, String> {
    let Some(config) = broker.spec::<BrokerSpec>().config else { return Ok(None) };
    let key = config.key(&broker.metadata.namespace).filter(|key| key.kind == &CONFIG_MAP);
    let key =
        key.ok_or_else(|| format!("spec.config names a {:?}; name a ConfigMap", config.kind))?;
    match lookup.get(&key) {
        None if !knative_config::is_shipped(&key) => {
            Err(format!("{key} does not exist; create it"))
        }
        found => Ok(found),
    }
}
