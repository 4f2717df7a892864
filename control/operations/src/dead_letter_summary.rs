//! Counts dead letters by cause and by type.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use leat_channel::{DeadLetter, FailedDelivery};
use leat_resources::Key;
use serde_json::{Value, json};

use crate::names::subscriber_name;
use crate::views::{self, merged};

/// Further groups count only toward the total.
const MAX_GROUPS: usize = 500;

#[derive(Default)]
pub(crate) struct Summary {
    total: u64,
    /// A cause is a namespace, a subscriber and an HTTP status. Each has its latest failure.
    causes: BTreeMap<(String, String, u16), (u64, FailedDelivery)>,
    types: BTreeMap<String, u64>,
}

impl Summary {
    pub fn add(
        &mut self,
        channel: &Key,
        DeadLetter { event, failed_delivery: failed }: &DeadLetter,
    ) {
        self.total += 1;
        let status = failed.failure.status.unwrap_or(0);
        let cause =
            (channel.namespace.clone(), subscriber_name(channel, &failed.subscriber), status);
        let count = self.causes.get(&cause).map(|(count, _)| count + 1);
        if count.is_some() || self.causes.len() < MAX_GROUPS {
            self.causes.insert(cause, (count.unwrap_or(1), failed.clone()));
        }
        let kind = event.text("type").unwrap_or_default();
        if self.types.len() < MAX_GROUPS || self.types.contains_key(&*kind) {
            *self.types.entry(kind.into_owned()).or_default() += 1;
        }
    }

    /// The largest cause comes first.
    pub fn into_json(self) -> Value {
        let mut causes = Vec::from_iter(self.causes);
        causes.sort_by_key(|(_, (count, _))| Reverse(*count));
        let causes = causes.into_iter().map(|((namespace, subscriber, _), (count, latest))| {
            let fields = json!({"namespace": namespace, "subscriber": subscriber, "count": count});
            merged(fields, views::failed_delivery(&latest))
        });
        json!({"total": self.total, "causes": causes.collect::<Value>(), "types": self.types})
    }
}
