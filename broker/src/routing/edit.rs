//! Changes any number of a channel's subscribers at one position in its log.
//!
//! The readers stand still while the position is chosen, journalled and given to every subscriber.
//! So each event is judged wholly by the filters before the edit, or wholly by those after it.
//! Producers are not held up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use leat_channel::{LogError, Position, Start, SubscriberId, SubscriberSpec};
use leat_dispatcher::{Route, Subscriber};
use leat_filter::Filter;
use leat_platform::LogThrottle;
use tokio::sync::MutexGuard;

use super::filter_history::{FilterChange, WantedFilters};
use super::journal::{Entry, Journal};
use super::{FilterHistory, Router, Subscription};
use crate::SubscribeError;

/// A subscriber as it should be.
#[derive(Debug, Clone)]
pub struct SubscriptionConfig {
    pub who: SubscriberSpec,
    pub filter: Filter,
    /// It takes no new events. `filter` then picks its backlog, if the log has no record of that.
    pub is_closed: bool,
    pub route: Route,
    /// The caller's name for this state of it; see [`Channel::version`](crate::Channel::version).
    pub version: u64,
}

/// What an edit could not do. The rest of it is in force.
pub type Refusals = HashMap<SubscriberId, SubscribeError>;

/// The turn to change a channel's subscribers.
#[derive(Debug)]
pub struct Editor<'a> {
    pub(crate) feeds: &'a Arc<Router>,
    pub(crate) state: MutexGuard<'a, EditState>,
}

#[derive(Debug, Default)]
pub(crate) struct EditState {
    /// `None` until it has been read from the log.
    journal: Option<Journal>,
    /// Whether an edit has been applied since the channel started.
    has_begun: bool,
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
    pub async fn apply(&mut self, all: Vec<SubscriptionConfig>) -> Result<Refusals, LogError> {
        self.journal().await?;
        let refusals = self.change(&all, !self.state.has_begun).await?;
        self.state.has_begun = true;
        if !self.feeds.log.is_shared() {
            // The next start would take a stale entry in its stride, so a failure does no harm.
            let _ = self.update_journal(None).await;
        }
        for wanted in all.iter().filter(|wanted| !refusals.contains_key(&wanted.who.id)) {
            self.feeds
                .member(&wanted.who.id)
                .inspect(|it| *it.version.lock() = Some(wanted.version));
        }
        Ok(refusals)
    }

    /// As [`apply`](Self::apply), for a channel's only subscriber. It needs no journal, since
    /// there is no other to keep in step with.
    pub(crate) async fn apply_alone(
        &mut self,
        only: SubscriptionConfig,
    ) -> Result<(), SubscribeError> {
        self.change(&[only], false).await?.into_values().next().map_or(Ok(()), Err)
    }

    /// Removes a subscriber for good, and discards its backlog.
    pub async fn delete(&mut self, who: &SubscriberSpec) -> Result<(), LogError> {
        self.feeds.remove(&who.id).await;
        // Otherwise a new subscriber of its name would take up its edits.
        let mut journal = self.journal().await?.clone();
        journal.retain(|id| *id != who.id);
        self.save_journal(journal).await?;
        self.feeds.log.delete_subscriber(who).await
    }

    async fn journal(&mut self) -> Result<&Journal, LogError> {
        let journal = match self.state.journal.take() {
            Some(journal) => journal,
            None => Journal::load(&*self.feeds.log).await?,
        };
        Ok(self.state.journal.insert(journal))
    }

    async fn change(
        &mut self,
        all: &[SubscriptionConfig],
        is_first: bool,
    ) -> Result<Refusals, LogError> {
        let (feeds, mut newcomers, mut filters) = (self.feeds, Vec::new(), BTreeMap::new());
        for wanted in all {
            let (id, filter) = (&wanted.who.id, wanted.filter_from_now());
            let member = feeds.member(id);
            match &member {
                Some(member) => {
                    *member.version.lock() = None;
                    // The address goes first, so that no event of a new filter goes to an old one.
                    member.subscriber.set_route(wanted.route.clone());
                }
                None => newcomers.push(wanted),
            }
            if member.is_none_or(|member| *member.filter() != filter) {
                filters.insert(id.clone(), Arc::new(filter));
            }
        }
        let mut refusals = Refusals::new();
        if !filters.is_empty() {
            let added = newcomers.iter().map(|wanted| wanted.who.id.clone()).collect();
            let mut frozen = Some(feeds.judging.write().await);
            let closes = filters.values().any(|filter| **filter == Filter::NOTHING);
            let entry = Entry { at: feeds.log.ends().await?.into(), filters, added, closes };
            let choice_of = |new: &&SubscriptionConfig| {
                Some(self.choice_of(new, entry.change_of(&new.who.id)?))
            };
            let choices: Vec<_> = newcomers.iter().filter_map(choice_of).collect();
            // A newcomer's start is stored at once, and no event enters before the first edit ends.
            if entry.filters.len() > entry.added.len() || (entry.added.len() > 1 && !is_first) {
                self.update_journal(Some(entry.clone())).await?;
            }
            for id in entry.filters.keys() {
                if let Some((member, change)) = feeds.member(id).zip(entry.change_of(id)) {
                    member.change_filter(change);
                }
            }
            // A local log could trim what its readers have passed before a newcomer holds it.
            frozen.take_if(|_| feeds.log.is_shared());
            let joined = newcomers.iter().zip(choices).map(async |(new, (who, choice))| {
                let label = format!("{} of {}", who.id, feeds.channel);
                let subscriber =
                    Subscriber::new(who.id.clone(), label, feeds.log.clone(), new.route.clone());
                let joined = Subscription::join(feeds.clone(), &who, subscriber, choice).await;
                joined.err().map(|error| (who.id, error.into()))
            });
            // The others save at once, so that their progress is not stored before their filters.
            let changed = entry.filters.keys().filter_map(|id| feeds.member(id));
            let saved = join_all(changed.map(async |member| member.save().await));
            refusals.extend(tokio::join!(join_all(joined), saved).0.into_iter().flatten());
            drop(frozen);
            if is_first {
                self.journal_changes_while_stopped(entry).await?;
            }
        }
        let saved = all.iter().map(async |wanted| {
            let error = feeds.member(&wanted.who.id)?.save().await.err()?;
            Some((wanted.who.id.clone(), error))
        });
        refusals.extend(join_all(saved).await.into_iter().flatten());
        Ok(refusals)
    }

    /// How a subscriber that is not running joins: at `latest`, or where the journal added it.
    fn choice_of(
        &self,
        wanted: &SubscriptionConfig,
        latest: FilterChange,
    ) -> (SubscriberSpec, WantedFilters) {
        let (id, journal) = (&wanted.who.id, self.state.journal.as_ref());
        let (at, first): (Arc<[Position]>, _) = match journal.and_then(|it| it.addition_of(id)) {
            Some(added) if *added.filter != Filter::NOTHING => (added.at, added.filter),
            _ => (latest.at.clone(), Arc::new(wanted.filter.clone())),
        };
        let mut who = wanted.who.clone();
        who.rules = Some(FilterHistory::of_new_subscriber(first.clone()));
        // A channel's only subscriber may read topics that others write, from a start of their own.
        if who.start == Start::End && journal.is_some() {
            who.start = Start::At(at);
        }
        let earlier = journal.map(|journal| journal.changes_of(id)).unwrap_or_default();
        (who, WantedFilters { first, earlier, latest })
    }

    /// What was edited while the server was stopped shows only as a difference from the stored
    /// filters. A shared log stores the new ones when it hands out partitions, which can be late.
    async fn journal_changes_while_stopped(&mut self, mut entry: Entry) -> Result<(), LogError> {
        let (log, journal) = (&self.feeds.log, self.state.journal.as_ref());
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

    /// Drops what the subscribers have stored themselves, and adds `entry`.
    async fn update_journal(&mut self, entry: Option<Entry>) -> Result<(), LogError> {
        let Some(mut updated) = self.state.journal.clone() else { return Ok(()) };
        updated.retain(|id| self.feeds.member(id).is_some_and(|member| !member.is_saved()));
        entry.into_iter().for_each(|entry| updated.push(entry));
        self.save_journal(updated).await
    }

    async fn save_journal(&mut self, updated: Journal) -> Result<(), LogError> {
        let (feeds, state) = (self.feeds, &mut *self.state);
        let Some(journal) = state.journal.as_mut().filter(|it| **it != updated) else {
            return Ok(());
        };
        match updated.save(&*feeds.log).await {
            Ok(()) => {}
            // Leat may lack the right to create the topic for it, and must still take edits.
            Err(error) if feeds.log.is_shared() && feeds.log.health().into_result().is_ok() => {
                let channel = feeds.channel.clone();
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
