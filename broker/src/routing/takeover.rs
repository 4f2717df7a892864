//! Where an edit takes effect in a partition that another replica has served meanwhile.
//!
//! In a rollout, a replica with the old manifests filters events beyond the position at which this
//! replica made the edit, and its subscribers reach different offsets. If each changed its filter
//! at its own offset, an event could be missed by all of them, so they all change at one offset
//! beyond the furthest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{Log, LogError, Offset, Partition, Position, ResumeState};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::filter_history::{FilterChange, WantedFilters};
use super::subscription::Subscriptions;
use super::{FilterHistory, Subscription};

/// A partition is reassigned in all of a channel's consumer groups within about this long.
const HANDOVER: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub(super) struct Takeovers {
    /// For each partition, this holds the last edit whose offset was decided, so that the edit's
    /// other subscribers get the same offset.
    moves: Mutex<HashMap<Partition, Moved>>,
}

#[derive(Debug)]
struct Moved {
    from: Arc<[Position]>,
    to: Offset,
    decided: Instant,
}

impl Takeovers {
    /// Returns the offset below which the subscription's stored filters stay in force.
    pub async fn floor(
        &self,
        log: &dyn Log,
        subscriptions: &Subscriptions,
        subscription: &Subscription,
        partition: Partition,
        resume: &ResumeState,
    ) -> Result<Offset, LogError> {
        let wanted_filters = subscription.wanted_filters.lock().clone();
        let missing = first_missing(&wanted_filters, partition, resume).filter(|_| log.is_shared());
        let Some(edit) = missing else { return Ok(Offset::ZERO) };
        let mut moves = self.moves.lock().await;
        if let Some(moved) = moves.get(&partition)
            && moved.from == edit.at
            && moved.decided.elapsed() < HANDOVER
            && moved.to >= resume.progress.next
        {
            return Ok(moved.to);
        }
        let to = choose_floor(log, subscriptions, &edit, partition).await?;
        moves.insert(partition, Moved { from: edit.at, to, decided: Instant::now() });
        Ok(to)
    }
}

fn first_missing(
    wanted_filters: &WantedFilters,
    partition: Partition,
    resume: &ResumeState,
) -> Option<FilterChange> {
    let stored = FilterHistory::read(resume, &wanted_filters.first);
    wanted_filters
        .unseen_by(&stored, partition)
        .find(|change| change.filter != *stored.current())
        .cloned()
}

/// Chooses the offset at which an edit takes effect, from the stored progress of all the
/// subscribers that it changes.
async fn choose_floor(
    log: &dyn Log,
    subscriptions: &Subscriptions,
    edit: &FilterChange,
    partition: Partition,
) -> Result<Offset, LogError> {
    let subscriptions: Vec<_> = subscriptions.lock().values().cloned().collect();
    let peers = subscriptions.iter().filter_map(|peer| {
        let wanted_filters = peer.wanted_filters.lock().clone();
        let peer_edit = wanted_filters
            .earlier
            .iter()
            .chain([&wanted_filters.latest])
            .find(|change| change.at == edit.at)?
            .clone();
        Some(async move {
            (wanted_filters, peer_edit, log.subscriber_states(peer.subscriber.id()).await)
        })
    });
    let (intended, mut settled, mut is_overrun) = (edit.offset_in(partition), None, false);
    for (wanted_filters, peer_edit, states) in join_all(peers).await {
        let states = states?;
        let Some((_, resume)) = states.iter().find(|state| state.0 == partition) else { continue };
        let stored = FilterHistory::read(resume, &wanted_filters.first);
        if first_missing(&wanted_filters, partition, resume).is_some() {
            is_overrun |= resume.progress.next > intended && stored.changed_at() <= intended;
        } else if peer_edit.filter == wanted_filters.latest.filter
            && stored.changed_at() >= intended.max(Offset::new(1))
        {
            settled = settled.max(Some(stored.changed_at()));
        }
    }
    match settled {
        Some(offset) => Ok(offset),
        // The other replica may have filtered more records than it has committed, but none beyond
        // the end of the log.
        None if is_overrun => log.end(partition).await,
        None => Ok(intended),
    }
}
