//! Which subscriber waits for room behind which other, so that a cycle of full channels is found.

use std::collections::HashMap;
use std::time::Duration;

use leat_channel::{EventStore, SubscriberId};
use parking_lot::RwLock;
use tokio::time::Instant;

/// A delivery that waits for room asks again sooner than this.
const LIFETIME: Duration = Duration::from_secs(5);

/// A subscriber, with the address of its channel's log.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Party(usize, SubscriberId);

#[derive(Debug, Default)]
pub(crate) struct Waits(RwLock<HashMap<Party, Vec<(Party, Instant)>>>);

impl Party {
    pub fn new(log: &dyn EventStore, id: &SubscriberId) -> Self {
        Self(std::ptr::from_ref(log).addr(), id.clone())
    }
}

impl Waits {
    /// Notes that `sender` waits until `holder` has made room. Returns true if that wait would never
    /// end, because the holder waits for the sender in its turn, or is the sender.
    pub fn is_deadlock(&self, sender: Party, holder: Party) -> bool {
        let (mut all, mut found) = (self.0.write(), vec![holder.clone()]);
        all.retain(|_, holders| {
            holders.retain(|(_, noted_at)| noted_at.elapsed() < LIFETIME);
            !holders.is_empty()
        });
        let mut visited = 0;
        while let Some(party) = found.get(visited) {
            let holders = all.get(party).into_iter().flatten().map(|(holder, _)| holder);
            let new: Vec<_> = holders.filter(|holder| !found.contains(holder)).cloned().collect();
            found.extend(new);
            visited += 1;
        }
        if found.contains(&sender) {
            return true;
        }
        let holders = all.entry(sender).or_default();
        holders.retain(|(known, _)| *known != holder);
        holders.push((holder, Instant::now()));
        false
    }

    /// Forgets the waits of a subscriber whose event has found room.
    pub fn end(&self, sender: impl FnOnce() -> Party) {
        if !self.0.read().is_empty() {
            self.0.write().remove(&sender());
        }
    }
}
