//! Tells a log which unread events its subscribers' filters want, so that it can drop the others.

use std::collections::HashMap;

use async_trait::async_trait;
use leat_channel::{Audience, LogError, Offset, Partition, Record, SubscriberId};

use super::filter_history::FilterHistory;
use super::matching::Filters;
use super::router::Router;

struct Histories {
    /// A subscriber that is missing here may want any event.
    known: HashMap<SubscriberId, FilterHistory>,
    end: Offset,
    needs_room: bool,
}

impl Router {
    /// See [`Log::thin`](leat_channel::Log::thin).
    pub async fn thin(&self, needs_room: bool) -> Result<bool, LogError> {
        // With no edit under way, every later edit applies from this end or beyond.
        let filtering = self.filtering.read().await;
        let (end, mut known) = (self.log.end(Partition::FIRST).await?, HashMap::new());
        let subscriptions: Vec<_> = self.subscriptions.lock().values().cloned().collect();
        for reader in self.readers() {
            for subscription in &subscriptions {
                let id = subscription.subscriber.id();
                if reader.has_saved(id, &subscription.filter())
                    && let Some((_, history)) = reader.snapshot(id)
                {
                    known.insert(id.clone(), history);
                }
            }
        }
        drop(filtering);
        self.log.thin(&Histories { known, end, needs_room }).await
    }
}

#[async_trait]
impl Audience for Histories {
    fn end(&self) -> Offset {
        self.end
    }

    fn needs_room(&self) -> bool {
        self.needs_room
    }

    async fn wanted(
        &self,
        mut records: Vec<Record>,
        unread: &[(SubscriberId, Offset)],
    ) -> Vec<Offset> {
        let (mut histories, mut all_from) = (Vec::new(), Offset::MAX);
        for (id, from) in unread {
            match self.known.get(id).filter(|history| history.forgotten <= *from) {
                Some(history) => histories.push((history.clone(), *from)),
                None => all_from = all_from.min(*from),
            }
        }
        let unjudged =
            records.split_off(records.partition_point(|record| record.offset < all_from));
        let mut wanted: Vec<_> = unjudged.iter().map(|record| record.offset).collect();
        while !records.is_empty() {
            let matches = Filters::Histories(histories.clone()).apply(records).await;
            wanted.extend(matches.iter().map(|(_, record)| record.offset));
            records = matches.rest;
        }
        wanted
    }
}
