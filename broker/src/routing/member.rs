//! A subscriber's seats, which follow the partitions that the log gives it.

use std::sync::Arc;

use futures_util::future::join_all;
use leat_channel::{LogError, Ownership};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use tokio::sync::Mutex;

use super::Feeds;
use crate::SubscribeError;

#[derive(Debug)]
pub(crate) struct Member {
    pub subscriber: Arc<Subscriber>,
    feeds: Arc<Feeds>,
    /// `None` once it has left. Held while seats change, so that none misses a new filter.
    filter: Mutex<Option<Arc<Filter>>>,
}

impl Member {
    /// Takes the seats that are on offer at once; others follow as the log hands them over.
    pub async fn join(
        feeds: Arc<Feeds>,
        subscriber: Arc<Subscriber>,
        filter: Filter,
    ) -> Result<Arc<Self>, LogError> {
        let mut changes = feeds.log.subscribe(subscriber.id()).await?;
        let member = Arc::new(Self { subscriber, feeds, filter: Mutex::new(Some(filter.into())) });
        while let Ok(change) = changes.try_recv() {
            member.apply(change).await;
        }
        let weak = Arc::downgrade(&member);
        tokio::spawn(async move {
            while let Some(change) = changes.recv().await
                && let Some(member) = weak.upgrade()
            {
                member.apply(change).await;
            }
        });
        Ok(member)
    }

    pub async fn set_filter(&self, filter: Filter) -> Result<(), SubscribeError> {
        let mut held = self.filter.lock().await;
        let filter = held.insert(filter.into());
        for feed in self.feeds.all() {
            feed.set_filter(self.subscriber.id(), filter).await?;
        }
        Ok(())
    }

    pub async fn leave(&self) {
        let mut filter = self.filter.lock().await;
        *filter = None;
        join_all(self.feeds.all().iter().map(|feed| feed.unseat(self.subscriber.id()))).await;
    }

    async fn apply(&self, change: Ownership) {
        let filter = self.filter.lock().await;
        let Some(filter) = &*filter else { return };
        match change {
            Ownership::Gained(partition, resume) => {
                let feed = self.feeds.get_or_start(partition, resume.progress.next).await;
                feed.seat(&self.subscriber, resume, filter.clone());
            }
            Ownership::Lost(partition, last) => {
                if let Some(feed) = self.feeds.get(partition)
                    && let Some(checkpoint) = feed.unseat(self.subscriber.id()).await
                {
                    let _ = last.send(checkpoint);
                }
            }
        }
    }
}
