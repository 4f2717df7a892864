//! Changes any number of a channel's subscribers at one position in its log.
//!
//! The readers are paused while the position is chosen, journalled and given to every subscriber.
//! So each event is matched either against all the filters before the edit, or against all those
//! after it. Producers are not held up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use jiff::Timestamp;
use leat_channel::{Health, LogError, Offset, Position, Start, SubscriberId, SubscriberSpec};
use leat_dispatcher::{Route, Subscriber};
use leat_filter::Filter;
use leat_platform::LogThrottle;
use tokio::sync::MutexGuard;

use super::filter_history::{FilterChange, WantedFilters};
use super::journal::{Entry, Journal};
use super::removals::Removals;
use super::{FilterHistory, Router};
use crate::SubscribeError;

/// The desired configuration of a subscriber.
#[derive(Debug, Clone)]
pub struct SubscriptionConfig {
    pub spec: SubscriberSpec,
    pub filter: Filter,
    /// Whether the subscriber takes no new events. `filter` then selects its backlog, if the log
    /// has no filter history for it.
    pub is_closed: bool,
    /// When the subscriber was created, if it is being removed. Another replica may have finished that already.
    pub created_if_leaving: Option<Timestamp>,
    pub route: Route,
    /// The caller's version number for this configuration; see
    /// [`Channel::version`](crate::Channel::version).
    pub version: u64,
}

/// The subscribers that an edit could not change, each with the reason. The rest of the edit is in
/// force.
pub type Refusals = HashMap<SubscriberId, SubscribeError>;

/// Holds the exclusive right to change a channel's subscribers.
#[derive(Debug)]
pub struct Editor<'a> {
    pub(crate) router: &'a Arc<Router>,
    pub(crate) state: MutexGuard<'a, EditState>,
}

#[derive(Debug, Default)]
pub(crate) struct EditState {
    /// The journal is `None` until it has been read from the log.
    journal: Option<Journal>,
    /// Whether an edit has been applied since the channel started.
    has_begun: bool,
    is_journal_unsaved: bool,
    unjournalled: LogThrottle,
}

impl SubscriptionConfig {
    fn filter_from_now(&self) -> Filter {
        if self.is_closed { Filter::NOTHING } else { self.filter.clone() }
    }
}

impl Editor<'_> {
    /// Adds or updates these subscribers together, and leaves the others as they are. Every later
    /// event that matches will reach them; earlier ones keep the filters under which they arrived.
    pub async fn apply(&mut self, mut all: Vec<SubscriptionConfig>) -> Result<Refusals, LogError> {
        self.journal().await?;
        self.skip_removed(&mut all).await;
        let refusals = self.change(&all, !self.state.has_begun).await?;
        self.state.has_begun = true;
        if !self.router.log.is_shared() {
            // A stale journal entry is harmless at the next start, so a failure here is ignored.
            let _ = self.update_journal(None).await;
        }
        for wanted in all.iter().filter(|wanted| !refusals.contains_key(&wanted.spec.id)) {
            self.router
                .subscription(&wanted.spec.id)
                .inspect(|subscription| *subscription.version.lock() = Some(wanted.version));
        }
        Ok(refusals)
    }

    /// Works like [`apply`](Self::apply), for a channel's only subscriber. It needs no journal,
    /// since there is no other subscriber to keep in step with.
    pub(crate) async fn apply_alone(
        &mut self,
        only: SubscriptionConfig,
    ) -> Result<(), SubscribeError> {
        self.change(&[only], false).await?.into_values().next().map_or(Ok(()), Err)
    }

    /// Removes a subscriber for good, and discards its backlog.
    pub async fn delete(&mut self, spec: &SubscriberSpec) -> Result<(), LogError> {
        self.router.remove(&spec.id).await;
        // The journal must forget the subscriber, or a new one of the same name would inherit its
        // edits.
        let mut journal = self.journal().await?.clone();
        journal.retain(|id| *id != spec.id);
        self.save_journal(journal).await?;
        if self.others_may_differ() {
            Removals::add(&*self.router.log, &spec.id).await;
        }
        self.router.state.delete(spec).await
    }

    fn others_may_differ(&self) -> bool {
        self.router.log.is_shared() && !self.router.has_common_rules
    }

    /// Has the subscribers that another replica has removed start at the end, if the log no longer knows them.
    async fn skip_removed(&self, all: &mut [SubscriptionConfig]) {
        let is_new = |wanted: &&mut SubscriptionConfig| {
            wanted.created_if_leaving.is_some()
                && self.router.subscription(&wanted.spec.id).is_none()
        };
        let leaving = Vec::from_iter(all.iter_mut().filter(is_new));
        if leaving.is_empty() || !self.others_may_differ() {
            return;
        }
        let removals = Removals::load(&*self.router.log).await;
        for wanted in leaving {
            if wanted
                .created_if_leaving
                .is_some_and(|created| removals.include(&wanted.spec.id, created))
            {
                wanted.spec.start = Start::End;
            }
        }
    }

    async fn journal(&mut self) -> Result<&Journal, LogError> {
        let journal = match self.state.journal.take() {
            Some(journal) => journal,
            None => match Journal::load(&*self.router.log).await {
                // Only the journal is out of reach. It matters only if a crash has just split an
                // edit, and the whole channel must not wait for it.
                Err(error)
                    if self.router.log.is_shared() && self.router.log.health() == Health::Good =>
                {
                    let channel = &self.router.channel;
                    tracing::warn!(channel, %error, "cannot read the record of the last edits; they are made anew");
                    Journal::default()
                }
                loaded => loaded?,
            },
        };
        Ok(self.state.journal.insert(journal))
    }

    async fn change(
        &mut self,
        all: &[SubscriptionConfig],
        is_first: bool,
    ) -> Result<Refusals, LogError> {
        let (router, mut newcomers, mut filters) = (self.router, Vec::new(), BTreeMap::new());
        for wanted in all {
            let (id, filter) = (&wanted.spec.id, wanted.filter_from_now());
            let subscription = router.subscription(id);
            match &subscription {
                Some(subscription) => {
                    *subscription.version.lock() = None;
                    // The route changes first, so that no event that matches the new filter goes to
                    // the old address.
                    subscription.subscriber.set_route(wanted.route.clone());
                }
                None => newcomers.push(wanted),
            }
            if subscription.is_none_or(|subscription| *subscription.filter() != filter) {
                filters.insert(id.clone(), Arc::new(filter));
            }
        }
        let mut refusals = Refusals::new();
        if !filters.is_empty() {
            let added = newcomers.iter().map(|wanted| wanted.spec.id.clone()).collect();
            let mut frozen = Some(router.filtering.write().await);
            let closes = filters.values().any(|filter| **filter == Filter::NOTHING);
            let at: Arc<[Position]> = router.log.known_ends().await?.into();
            let made_at = at.iter().any(|end| end.offset == Offset::MAX).then(Timestamp::now);
            let entry = Entry { at, made_at, filters, added, closes };
            let joining_state_of = |new: &&SubscriptionConfig| {
                Some(self.joining_state_of(new, entry.change_of(&new.spec.id)?))
            };
            let joining_states: Vec<_> = newcomers.iter().filter_map(joining_state_of).collect();
            // Some edits need no journal entry: a single new subscriber's start is stored at once,
            // and no event enters the channel before the first edit ends.
            if entry.filters.len() > entry.added.len() || (entry.added.len() > 1 && !is_first) {
                self.update_journal(Some(entry.clone())).await?;
            }
            for id in entry.filters.keys() {
                if let Some((subscription, change)) =
                    router.subscription(id).zip(entry.change_of(id))
                {
                    router.change_filter(&subscription, change);
                }
            }
            // On a local log the readers stay paused, because the log could trim the records that
            // they have passed before a new subscriber holds them.
            frozen.take_if(|_| router.log.is_shared());
            let joined =
                newcomers.iter().zip(joining_states).map(async |(new, (spec, wanted_filters))| {
                    let label = format!("{} of {}", spec.id, router.channel);
                    let subscriber = Subscriber::new(
                        spec.id.clone(),
                        label,
                        router.storage(),
                        new.route.clone(),
                    );
                    let joined = router.join(&spec, subscriber, wanted_filters).await;
                    joined.err().map(|error| (spec.id, error.into()))
                });
            // The existing subscribers save at once, so that their progress is not stored before
            // their filters.
            let changed = entry.filters.keys().filter_map(|id| router.subscription(id));
            let saved =
                join_all(changed.map(async |subscription| router.save(&subscription).await));
            refusals.extend(tokio::join!(join_all(joined), saved).0.into_iter().flatten());
            drop(frozen);
            if is_first {
                self.journal_changes_while_stopped(entry).await?;
            }
        }
        let saved = all.iter().map(async |wanted| {
            let subscription = router.subscription(&wanted.spec.id)?;
            let error = match router.save(&subscription).await {
                Err(error) => error,
                Ok(())
                    if !subscription.is_assigned() && self.is_only_in_memory(&wanted.spec.id) =>
                {
                    LogError::new("it can store its new filter only once it has its partitions")
                        .into()
                }
                Ok(()) => return None,
            };
            Some((wanted.spec.id.clone(), error))
        });
        refusals.extend(join_all(saved).await.into_iter().flatten());
        Ok(refusals)
    }

    /// Whether the subscriber has a change of filter in a journal that could not be stored.
    fn is_only_in_memory(&self, id: &SubscriberId) -> bool {
        let unsaved = self.state.journal.as_ref().filter(|_| self.state.is_journal_unsaved);
        unsaved.is_some_and(|journal| {
            journal.changes_of(id).len() > usize::from(journal.addition_of(id).is_some())
        })
    }

    /// Returns the spec and the filters with which a subscriber that is not running joins. It
    /// starts where the journal says that it was added, or else at `latest`.
    fn joining_state_of(
        &self,
        wanted: &SubscriptionConfig,
        latest: FilterChange,
    ) -> (SubscriberSpec, WantedFilters) {
        let (id, journal) = (&wanted.spec.id, self.state.journal.as_ref());
        let (at, first): (Arc<[Position]>, _) =
            match journal.and_then(|journal| journal.addition_of(id)) {
                Some(added) if *added.filter != Filter::NOTHING => (added.at, added.filter),
                _ => (latest.at.clone(), Arc::new(wanted.filter.clone())),
            };
        let mut spec = wanted.spec.clone();
        spec.filter_history = Some(FilterHistory::of_new_subscriber(first.clone()));
        // A channel's only subscriber has no journal and keeps the start in its spec, since it may
        // read topics that others write.
        if spec.start == Start::End && journal.is_some() {
            spec.start = Start::At(at);
        }
        let earlier = journal.map(|journal| journal.changes_of(id)).unwrap_or_default();
        (spec, WantedFilters { first, earlier, latest })
    }

    /// Journals the filters that were edited while the server was stopped, which show only as a
    /// difference from the stored filters. A shared log stores the new filters when it assigns
    /// partitions, which can be late.
    async fn journal_changes_while_stopped(&mut self, mut entry: Entry) -> Result<(), LogError> {
        let (log, journal) = (&self.router.log, self.state.journal.as_ref());
        let changed = entry.filters.iter().map(async |(id, filter)| {
            let journalled = journal.and_then(|journal| journal.changes_of(id).pop());
            let is_changed = match journalled {
                Some(last) => last.filter != *filter,
                None => (log.subscriber_states(id).await.unwrap_or_default().iter())
                    .any(|(_, resume)| FilterHistory::read(resume, filter).current() != filter),
            };
            is_changed.then(|| id.clone())
        });
        let changed: BTreeSet<_> = join_all(changed).await.into_iter().flatten().collect();
        entry.filters.retain(|id, _| changed.contains(id));
        entry.added.clear();
        if changed.is_empty() { Ok(()) } else { self.update_journal(Some(entry)).await }
    }

    /// Drops the journalled changes that their subscribers have since stored, and adds `entry`.
    async fn update_journal(&mut self, entry: Option<Entry>) -> Result<(), LogError> {
        let Some(mut updated) = self.state.journal.clone() else { return Ok(()) };
        updated.retain(|id| {
            self.router
                .subscription(id)
                .is_some_and(|subscription| !self.router.is_saved(&subscription))
        });
        entry.into_iter().for_each(|entry| updated.push(entry));
        self.save_journal(updated).await
    }

    async fn save_journal(&mut self, updated: Journal) -> Result<(), LogError> {
        let (router, state) = (self.router, &mut *self.state);
        let Some(journal) = state.journal.as_mut().filter(|journal| **journal != updated) else {
            return Ok(());
        };
        let saved = updated.save(&*router.log).await;
        state.is_journal_unsaved = saved.is_err();
        match saved {
            Ok(()) => {}
            // Leat may lack the right to create the journal's topic, and must still accept edits.
            Err(error) if router.log.is_shared() && router.log.health().into_result().is_ok() => {
                let channel = router.channel.clone();
                state.unjournalled.log(move |times| {
                    tracing::warn!(
                        channel,
                        %error,
                        times,
                        "cannot record an edit ahead, so a crash in the next seconds could split it"
                    );
                });
            }
            Err(error) => return Err(error),
        }
        *journal = updated;
        Ok(())
    }
}
