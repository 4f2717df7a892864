//! Which channel stands behind a resource.

use leat_resources::fields::Backend;
use leat_resources::kinds::eventing::BrokerSpec;
use leat_resources::kinds::messaging::{ChannelTemplate, backend_of};
use leat_resources::kinds::{BROKER, CHANNEL, CONFIG_MAP, LOG_SINK, PARALLEL, SEQUENCE};
use leat_resources::{Key, Object, knative_config};
use serde::Deserialize;

use super::{Lookup, flows};

/// The endpoint at which events enter an addressable resource; `None` if it has no address.
pub(crate) fn entry_of(object: &Object) -> Option<Key> {
    let (kind, name) = (object.kind, &object.metadata.name);
    if kind == &BROKER || kind == &LOG_SINK || backend_of(kind).is_some() {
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

/// The channel of that name which `owner` makes from its template.
pub(super) fn backing_channel(owner: &Object, name: &str) -> Option<Key> {
    let template = ChannelTemplate::deserialize(owner.get("spec.channelTemplate")?).ok()?;
    Some(Key::new(template.kind()?, &owner.metadata.namespace, name))
}

/// The backend that a Broker asks for; `None` leaves it to the server.
pub(crate) fn broker_backend(
    broker: &Object,
    lookup: &dyn Lookup,
) -> Result<Option<Backend>, String> {
    let (None, Some(config)) = (broker.chosen_backend(), broker.spec::<BrokerSpec>().config) else {
        return Ok(broker.chosen_backend());
    };
    let key = config.key(&broker.metadata.namespace).filter(|key| key.kind == &CONFIG_MAP);
    let key =
        key.ok_or_else(|| format!("spec.config names a {:?}; name a ConfigMap", config.kind))?;
    match lookup.get(&key) {
        Some(config_map) => Ok(knative_config::broker_channel(&config_map)?.backend()),
        None if knative_config::is_shipped(&key) => Ok(None),
        None => Err(format!("{key} does not exist; create it")),
    }
}
