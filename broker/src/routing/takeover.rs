//! Where an edit takes effect in a partition that another replica has served meanwhile.
//!
//! In a rollout, a replica with the old manifests judges events beyond the position at which this
//! one made the edit. Its subscribers have come differently far. If each changed its filter where
//! it stands, an event could fall between two of them, so all change beyond the furthest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{LogError, Offset, Partition, Position, ResumeState};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::filter_history::{FilterChange, WantedFilters};
use super::{FilterHistory, Router, Subscription};

/// A partition moves in all of a channel's groups within about this long.
const HANDOVER: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub(super) struct Takeovers {
    /// For each partition, the last edit that was moved in it.
    moves: Mutex<HashMap<Partition, Moved>>,
}

#[derive(Debug)]
struct Moved {
    from: Arc<[Position]>,
    to: Offset,
    decided: Instant,
}

impl Takeovers {
    /// The offset below which the member's stored filters stay in force.
    pub async fn floor(
        &self,
        feeds: &Router,
        member: &Subscription,
        partition: Partition,
        resume: &ResumeState,
    ) -> Result<Offset, LogError> {
        let choice = member.choice.lock().clone();
        let missing = first_missing(&choice, partition, resume).filter(|_| feeds.log.is_shared());
        let Some(edit) = missing else { return Ok(0) };
        let mut moves = self.moves.lock().await;
        if let Some(moved) = moves.get(&partition)
            && moved.from == edit.at
            && moved.decided.elapsed() < HANDOVER
            && moved.to >= resume.progress.next
        {
            return Ok(moved.to);
        }
        let to = survey(feeds, &edit, partition).await?;
        moves.insert(partition, Moved { from: edit.at, to, decided: Instant::now() });
        Ok(to)
    }
}

fn first_missing(
    choice: &WantedFilters,
    partition: Partition,
    resume: &ResumeState,
) -> Option<FilterChange> {
    let stored = FilterHistory::read(resume, &choice.first);
    choice.unseen_by(&stored, partition).find(|it| it.filter != *stored.current()).cloned()
}

/// Looks at how far the subscribers of the same edit have come.
async fn survey(
    feeds: &Router,
    edit: &FilterChange,
    partition: Partition,
) -> Result<Offset, LogError> {
    let members: Vec<_> = feeds.members.lock().values().cloned().collect();
    let peers = members.iter().filter_map(|peer| {
        let choice = peer.choice.lock().clone();
        let own =
            choice.earlier.iter().chain([&choice.latest]).find(|it| it.at == edit.at)?.clone();
        Some(async move { (choice, own, feeds.log.subscriber_states(peer.subscriber.id()).await) })
    });
    let (intended, mut settled, mut is_overrun) = (edit.offset_in(partition), None, false);
    for (choice, own, accounts) in join_all(peers).await {
        let accounts = accounts?;
        let Some((_, resume)) = accounts.iter().find(|it| it.0 == partition) else { continue };
        let stored = FilterHistory::read(resume, &choice.first);
        if first_missing(&choice, partition, resume).is_some() {
            is_overrun |= resume.progress.next > intended && stored.changed_at() <= intended;
        } else if own.filter == choice.latest.filter && stored.changed_at() >= intended.max(1) {
            settled = settled.max(Some(stored.changed_at()));
        }
    }
    match settled {
        Some(offset) => Ok(offset),
        // The other replica may have judged more than it has committed, but nothing beyond the end.
        None if is_overrun => feeds.log.end(partition).await,
        None => Ok(intended),
    }
}
