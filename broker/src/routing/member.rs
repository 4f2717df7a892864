//! A subscriber's seats, which follow the partitions that the log gives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use leat_channel::{Enrolment, LogError, Ownership};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use tokio::sync::Mutex;

use super::Feeds;
use super::rules::Choice;
use crate::SubscribeError;

#[derive(Debug)]
pub(crate) struct Member {
    pub subscriber: Arc<Subscriber>,
    feeds: Arc<Feeds>,
    /// `None` once it has left. Held while seats change, so that none misses a new filter.
    choice: Mutex<Option<Choice>>,
    /// The choice's, for those who must not wait.
    filter: parking_lot::Mutex<Arc<Filter>>,
    has_its_share: AtomicBool,
}

impl Member {
    /// Takes the seats that are on offer at once; others follow as the log hands them over.
    pub async fn join(
        feeds: Arc<Feeds>,
        who: &Enrolment,
        subscriber: Arc<Subscriber>,
        earlier: Filter,
        filter: Filter,
    ) -> Result<Arc<Self>, LogError> {
        let mut changes = feeds.log.subscribe(who).await?;
        let since = feeds.log.ends().await?;
        let choice = Choice { earlier: earlier.into(), current: filter.into(), since };
        let member = Arc::new(Self {
            subscriber,
            feeds,
            filter: choice.current.clone().into(),
            choice: Mutex::new(Some(choice)),
            has_its_share: false.into(),
        });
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

    /// While it has not, it may yet be given a backlog.
    pub fn has_its_share(&self) -> bool {
        self.has_its_share.load(Ordering::SeqCst)
    }

    pub fn filter(&self) -> Arc<Filter> {
        self.filter.lock().clone()
    }

    pub async fn set_filter(&self, filter: Filter) -> Result<(), SubscribeError> {
        let mut choice = self.choice.lock().await;
        let Some(choice) = &mut *choice else { return Ok(()) };
        if *choice.current != filter {
            choice.since = self.feeds.log.ends().await?;
            let earlier = std::mem::replace(&mut choice.current, filter.into());
            *self.filter.lock() = choice.current.clone();
            if *earlier != Filter::NOTHING {
                choice.earlier = earlier;
            }
        }
        for feed in self.feeds.all() {
            feed.apply_choice(self.subscriber.id(), choice).await?;
        }
        Ok(())
    }

    pub async fn leave(&self) {
        let mut choice = self.choice.lock().await;
        *choice = None;
        let (feeds, id) = (self.feeds.all(), self.subscriber.id());
        join_all(feeds.iter().map(async |feed| {
            // A log that others share keeps the subscriber's place for them.
            if let Some(last) = self.feeds.unseat(feed.partition, id).await {
                let _ = self.feeds.log.checkpoint(feed.partition, vec![last]).await;
            }
        }))
        .await;
    }

    async fn apply(&self, change: Ownership) {
        let (choice, id) = (self.choice.lock().await, self.subscriber.id());
        let Some(choice) = &*choice else { return };
        match change {
            Ownership::Gained(partition, resume) => {
                if let Some(feed) =
                    self.feeds.seat(partition, &self.subscriber, resume, choice).await
                    && let Err(error) = feed.apply_choice(id, choice).await
                {
                    feed.report("store a filter", &error);
                }
            }
            Ownership::Lost(partition, last) => {
                if let Some(checkpoint) = self.feeds.unseat(partition, id).await {
                    let _ = last.send(checkpoint);
                }
            }
            Ownership::Complete => self.has_its_share.store(true, Ordering::SeqCst),
            Ownership::Incomplete => self.has_its_share.store(false, Ordering::SeqCst),
        }
    }
}
