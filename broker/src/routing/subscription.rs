//! A subscriber's seats, which follow the partitions that the log gives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use leat_channel::{LogError, Ownership, SubscriberSpec};
use leat_dispatcher::Subscriber;
use leat_filter::Filter;
use parking_lot::Mutex;

use super::Router;
use super::filter_history::{FilterChange, MAX_EARLIER, WantedFilters};
use crate::SubscribeError;

#[derive(Debug)]
pub(crate) struct Subscription {
    pub who: SubscriberSpec,
    pub subscriber: Arc<Subscriber>,
    /// Of the subscription that was last applied in full.
    pub version: Mutex<Option<u64>>,
    feeds: Arc<Router>,
    /// Held while a seat is made or changed, so that no seat misses a new filter.
    pub(super) choice: Mutex<WantedFilters>,
    /// Whether it is still subscribed. Held while seats are given, taken or saved.
    is_present: tokio::sync::Mutex<bool>,
    has_its_share: AtomicBool,
}

impl Subscription {
    /// Takes the seats that are on offer at once; others follow as the log hands them over.
    pub(super) async fn join(
        feeds: Arc<Router>,
        who: &SubscriberSpec,
        subscriber: Arc<Subscriber>,
        choice: WantedFilters,
    ) -> Result<Arc<Self>, LogError> {
        let mut changes = feeds.log.subscribe(who).await?;
        let member = Arc::new(Self {
            who: SubscriberSpec::in_group(&who.id, who.group.clone()),
            subscriber,
            version: Mutex::default(),
            feeds,
            choice: Mutex::new(choice),
            is_present: true.into(),
            has_its_share: false.into(),
        });
        member.feeds.successions.note(&member);
        member.feeds.members.lock().insert(who.id.clone(), member.clone());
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
        self.choice.lock().latest.filter.clone()
    }

    /// Whether the log has its latest filter, in every partition that is this process's to serve.
    pub(super) fn is_saved(&self) -> bool {
        let (id, filter) = (self.subscriber.id(), self.filter());
        self.has_its_share() && self.feeds.all().iter().all(|feed| feed.has_saved(id, &filter))
    }

    /// Changes the filter in memory. [`save`](Self::save) reports a partition that refuses it.
    pub(super) fn change_filter(self: &Arc<Self>, change: FilterChange) {
        let is_saved = self.is_saved();
        let mut choice = self.choice.lock();
        let replaced = std::mem::replace(&mut choice.latest, change);
        if *replaced.filter != Filter::NOTHING && is_saved {
            choice.first = replaced.filter;
            choice.earlier.clear();
        } else {
            let surplus = choice.earlier.len().saturating_sub(MAX_EARLIER);
            choice.earlier.drain(..surplus);
            choice.earlier.push(replaced);
        }
        for feed in self.feeds.all() {
            let _ = feed.change_filter(self.subscriber.id(), &choice.latest);
        }
        drop(choice);
        self.feeds.successions.note(self);
    }

    /// Makes its filters durable.
    pub(super) async fn save(&self) -> Result<(), SubscribeError> {
        let (_seats_stay, id) = (self.is_present.lock().await, self.subscriber.id());
        let feeds = self.feeds.all();
        let saved = join_all(feeds.iter().map(async |feed| {
            feed.change_filter(id, &self.choice.lock().latest)?;
            Ok(feed.save_filter_history(id).await?)
        }));
        saved.await.into_iter().collect()
    }

    pub async fn leave(&self) {
        let mut is_present = self.is_present.lock().await;
        *is_present = false;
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
        let (is_present, id) = (self.is_present.lock().await, self.subscriber.id());
        if !*is_present {
            return;
        }
        match change {
            Ownership::Gained(partition, resume) => {
                if let Some(feed) = self.feeds.seat(partition, self, resume).await
                    && let Err(error) = feed.save_filter_history(id).await
                {
                    feed.report("store a filter", &error);
                    // Its subscription is then applied again, and the caller hears why that fails.
                    *self.version.lock() = None;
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
