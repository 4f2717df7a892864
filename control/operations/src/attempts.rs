//! Finds the recorded attempts of some deliveries, for a trace or a list of dead letters.

use std::collections::HashMap;

use jiff::Timestamp;
use leat_broker::Channel;
use leat_broker::inspect::AttemptScan;
use leat_channel::{LogError, Position, Record, SubscriberId};
use leat_dispatcher::Attempt;

const MOST_OF_ONE_DELIVERY: usize = 100;
const MOST: usize = 20_000;

/// The attempts of each delivery, newest first.
#[derive(Debug, Default)]
pub(crate) struct Attempts(HashMap<(SubscriberId, Position, Timestamp), Vec<Attempt>>);

impl Attempts {
    /// Reads at most `most_read` of the newest entries from `since` on, and keeps those that pass both tests.
    pub async fn read(
        channel: &Channel,
        (since, most_read): (Option<Timestamp>, u64),
        is_for_event: impl Fn(&Record) -> bool,
        is_wanted: impl Fn(&Attempt) -> bool,
    ) -> Result<Self, LogError> {
        let (mut all, mut count) = (Self::default(), 0);
        let Some(mut scan) = AttemptScan::new(channel, since, None).await? else { return Ok(all) };
        let total = scan.left();
        while count < MOST
            && total - scan.left() < most_read
            && let Some(page) = scan.next(&is_for_event).await?
        {
            for (attempt, _) in page.into_iter().filter(|(attempt, _)| is_wanted(attempt)) {
                let same = all
                    .0
                    .entry((attempt.subscriber.clone(), attempt.position, attempt.stored_at))
                    .or_default();
                if same.len() < MOST_OF_ONE_DELIVERY {
                    same.push(attempt);
                    count += 1;
                }
            }
        }
        Ok(all)
    }

    pub fn of(
        &self,
        subscriber: &SubscriberId,
        position: Position,
        stored_at: Timestamp,
    ) -> &[Attempt] {
        self.0.get(&(subscriber.clone(), position, stored_at)).map_or(&[], Vec::as_slice)
    }
}
