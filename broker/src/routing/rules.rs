//! Which filter applies to which part of the log.
//!
//! An event is judged by the filter that was in force when it arrived, so changing a filter takes
//! nothing out of a backlog. A subscriber that drains is one whose last filter matches nothing.

use std::sync::Arc;

use leat_channel::{Offset, Partition, Position, Record, Resume};
use leat_filter::{Candidate, Filter};
use serde::{Deserialize, Serialize};

use crate::SubscribeError;

const MAX_EARLIER: usize = 32;

/// A subscriber's filter, and where in the log it was chosen. A partition that is gained later still
/// changes over at that point.
#[derive(Debug)]
pub(super) struct Choice {
    /// For what lies before, in a partition that has no stored rules.
    pub earlier: Arc<Filter>,
    pub current: Arc<Filter>,
    pub since: Vec<Position>,
}

impl Choice {
    pub fn boundary(&self, partition: Partition) -> Offset {
        self.since.iter().find(|end| end.partition == partition).map_or(0, |end| end.offset)
    }
}

/// The serialised form is part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// Oldest first, each with the offset at which it gave way to the next.
    earlier: Vec<(Arc<Filter>, Offset)>,
    current: Arc<Filter>,
    /// Nothing is known of what the subscriber did below this.
    #[serde(default)]
    pub began: Offset,
    /// Below this, filters applied that are no longer kept.
    #[serde(default)]
    pub forgotten: Offset,
}

impl Rules {
    pub fn new(current: Arc<Filter>, resume: &Resume) -> Self {
        let parked = resume.parked.iter().map(|(offset, _)| offset);
        let began = parked
            .chain(&resume.progress.in_flight)
            .copied()
            .fold(resume.progress.next, Offset::min);
        Self { earlier: Vec::new(), current, began, forgotten: 0 }
    }

    pub fn current(&self) -> &Arc<Filter> {
        &self.current
    }

    /// Where the current filter begins.
    pub fn since(&self) -> Offset {
        self.earlier.last().map_or(0, |(_, until)| *until)
    }

    pub fn at(&self, offset: Offset) -> &Filter {
        let earlier = self.earlier.iter().find(|(_, until)| offset < *until);
        earlier.map_or(&self.current, |(filter, _)| filter)
    }

    pub fn admit(&self, record: &Record) -> bool {
        self.admit_as(record, &Candidate::new(&record.event))
    }

    pub fn admit_as(&self, record: &Record, candidate: &Candidate<'_>) -> bool {
        let filter = self.at(record.offset);
        if record.defect.is_some() { takes_defects(filter) } else { filter.admits(candidate) }
    }

    /// Applies `filter` from `boundary` on. Nothing below `saved` will ever be judged again.
    pub fn change(
        &mut self,
        filter: Arc<Filter>,
        boundary: Offset,
        saved: Offset,
    ) -> Result<(), SubscribeError> {
        let mut over =
            self.earlier.drain(..self.earlier.partition_point(|(_, until)| *until <= saved));
        self.forgotten = over.next_back().map_or(self.forgotten, |(_, until)| until);
        drop(over);
        if boundary > self.since().max(saved) {
            if self.earlier.len() >= MAX_EARLIER && *filter != Filter::NOTHING {
                return Err(SubscribeError::TooManyFilters(self.earlier.len()));
            }
            self.earlier.push((self.current.clone(), boundary));
        } else if boundary > self.since() {
            self.forgotten = self.forgotten.max(boundary);
        }
        self.current = filter;
        Ok(())
    }
}

/// No filter can judge a record that is no event, so whoever takes anything gets it as a dead letter.
pub(super) fn takes_defects(filter: &Filter) -> bool {
    *filter != Filter::NOTHING
}
