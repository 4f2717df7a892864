//! Where an edit takes effect in a partition that another replica has served meanwhile.
//!
//! In a rollout, a replica with the old manifests judges events beyond the position at which this
//! one made the edit. Its subscribers have come differently far. If each changed its filter where
//! it stands, an event could fall between two of them, so all change beyond the furthest.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use leat_channel::{LogError, Offset, Partition, Resume};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{Feeds, Member, Rules};

/// A partition moves in all of a channel's groups within about this long.
const HANDOVER: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub(super) struct Takeovers {
    /// For each partition, the offset that was last settled on, and when.
    floors: Mutex<HashMap<Partition, (Instant, Offset)>>,
}

impl Takeovers {
    /// The offset below which the member's stored filters stay in force.
    pub async fn floor(
        &self,
        feeds: &Feeds,
        member: &Member,
        partition: Partition,
        resume: &Resume,
    ) -> Result<Offset, LogError> {
        let wanted = member.filter();
        if !feeds.log.is_shared() || *Rules::read(resume, &wanted).current() == wanted {
            return Ok(0);
        }
        let mut floors = self.floors.lock().await;
        if let Some((at, floor)) = floors.get(&partition)
            && at.elapsed() < HANDOVER
            && *floor >= resume.progress.next
        {
            return Ok(*floor);
        }
        let floor = survey(feeds, member, partition).await?;
        floors.insert(partition, (Instant::now(), floor));
        Ok(floor)
    }
}

/// Looks at how far the subscribers of the same edit have come.
async fn survey(feeds: &Feeds, member: &Member, partition: Partition) -> Result<Offset, LogError> {
    let edit = member.choice.lock().latest.clone();
    let mut peers: Vec<_> = feeds.members.lock().values().cloned().collect();
    peers.retain(|peer| peer.choice.lock().latest.at == edit.at);
    let accounts = join_all(peers.iter().map(|peer| feeds.log.accounts(peer.subscriber.id())));
    let (mut floor, mut is_overrun) = (edit.offset_in(partition), false);
    for (peer, accounts) in peers.iter().zip(accounts.await) {
        let (wanted, accounts) = (peer.filter(), accounts.unwrap_or_default());
        let Some((_, resume)) = accounts.iter().find(|(own, _)| *own == partition) else {
            continue;
        };
        let stored = Rules::read(resume, &wanted);
        if *stored.current() == wanted {
            floor = floor.max(stored.changed_at());
        } else {
            is_overrun |= resume.progress.next > edit.offset_in(partition);
        }
    }
    // The other replica may have judged more than it has committed, but nothing beyond the end.
    if is_overrun && floor == edit.offset_in(partition) {
        floor = feeds.log.end(partition).await?;
    }
    Ok(floor)
}
