//! Reads a channel's history.

use jiff::Timestamp;
use leat_channel::{LogError, Record};
use leat_dispatcher::Attempt;

use super::Scan;
use crate::{Channel, History};

const STRETCH: u64 = 1024;

/// Goes through the recorded attempts, newest first.
#[derive(Debug)]
pub struct AttemptScan {
    history: History,
    scan: Scan,
}

impl AttemptScan {
    /// Returns `None` if the channel has no history. The times are those at which the attempts ended.
    pub async fn new(
        channel: &Channel,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<Option<Self>, LogError> {
        let Some(history) = channel.history().cloned() else { return Ok(None) };
        let Some(log) = history.log().await? else { return Ok(None) };
        Ok(Some(Self { history, scan: Scan::new(log, since, until).await? }))
    }

    /// How many entries are still to be read.
    pub fn left(&self) -> u64 {
        self.scan.left()
    }

    /// Returns the next page, which may be empty. Each attempt comes with its entry, which has the event's attributes.
    /// Only the entries that are `wanted` are decoded.
    pub async fn next(
        &mut self,
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Option<Vec<(Attempt, Record)>>, LogError> {
        let Some((_, mut stretch)) = self.scan.split_newest(STRETCH) else { return Ok(None) };
        let mut page = Vec::new();
        while let Some((_, records)) = stretch.next().await? {
            let decode = |record: Record| {
                Some((
                    self.history.attempt_in(&record)?,
                    Record { event: record.event.clone().without_data(), ..record },
                ))
            };
            page.extend(records.into_iter().filter(&wanted).filter_map(decode));
        }
        page.reverse();
        Ok(Some(page))
    }
}
