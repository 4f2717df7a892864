use serde::Deserialize;

use crate::fields::Reference;
use crate::kinds::{BROKER, TRIGGER};
use crate::{Key, Object, Role};

/// The Broker of a Trigger or the channel of a Subscription; `None` for any other kind.
pub fn parent_of(object: &Object) -> Option<Key> {
    let namespace = &object.metadata.namespace;
    if object.kind == &TRIGGER {
        return Some(Key::new(&BROKER, namespace, object.text("spec.broker")));
    }
    let channel = object.get("spec.channel").filter(|_| object.kind.has(Role::Subscriber))?;
    Reference::deserialize(channel).ok()?.key(namespace)
}
