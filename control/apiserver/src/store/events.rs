//! Kubernetes Events: short notes on what happened to a resource.

use std::hash::{DefaultHasher, Hash, Hasher};

use leat_resources::kinds::EVENT;
use leat_resources::kinds::core::Event;
use leat_resources::{Key, Object};
use serde_json::{Value, json};

use super::Transaction;

const MAX_EVENTS: usize = 1000;

impl Transaction<'_> {
    /// Records an Event, or raises its count if the same one exists.
    pub fn record(&mut self, about: &Object, is_warning: bool, reason: &str, message: &str) {
        let metadata = &about.metadata;
        let mut hasher = DefaultHasher::new();
        (&metadata.uid, reason, message).hash(&mut hasher);
        let name = format!("{:.200}.{:016x}", metadata.name, hasher.finish());
        let key = Key::new(&EVENT, &metadata.namespace, &name);
        let (earlier, now) = (self.get(&key), self.now().to_string());
        let involved = [
            ("apiVersion", about.kind.api_version()),
            ("kind", about.kind.name.to_owned()),
            ("namespace", metadata.namespace.clone()),
            ("name", metadata.name.clone()),
            ("uid", metadata.uid.clone()),
        ];
        let count = earlier.as_ref().and_then(|event| event.get("count")?.as_u64()).unwrap_or(0);
        let event = Event {
            involved_object: involved.map(|(field, value)| (field.to_owned(), value)).into(),
            kind: if is_warning { "Warning" } else { "Normal" }.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            count: u32::try_from(count + 1).unwrap_or(u32::MAX),
            first_timestamp: earlier
                .as_ref()
                .map_or(&*now, |event| event.text("firstTimestamp"))
                .to_owned(),
            last_timestamp: now,
            source: [("component".to_owned(), format!("{}-controller", about.kind.singular()))]
                .into(),
        };
        if let Value::Object(content) = json!(event) {
            let mut object = Object { content: content.into(), ..Object::new(&key) };
            self.stamp(&mut object, earlier.as_deref());
            self.store(object);
        }
    }

    /// Drops the Events that were written longest ago, once there are too many.
    pub(super) fn expire_events(&mut self) {
        if self.list(&EVENT).nth(MAX_EVENTS).is_none() {
            return;
        }
        let age =
            |event: &Object| event.metadata.resource_version.parse::<u64>().unwrap_or_default();
        let mut events: Vec<_> = self.list(&EVENT).map(|event| (age(event), event.key())).collect();
        events.sort_unstable();
        for (_, key) in &events[..events.len() - MAX_EVENTS * 9 / 10] {
            self.replace(key, None);
        }
    }
}
