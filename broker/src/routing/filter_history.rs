//! Which filter applies to which part of the log.
//!
//! An event is matched against the filter that was in force when it arrived, so changing a filter
//! takes nothing out of a backlog. A draining subscriber is one whose last filter matches nothing.

use std::sync::Arc;

use jiff::Timestamp;
use leat_channel::{Offset, Partition, Position, Record, ResumeState};
use leat_filter::{Candidate, Filter, Verdict};
use serde::{Deserialize, Serialize};

use crate::SubscribeError;

pub(super) const MAX_EARLIER: usize = 256;
/// Filters that no longer apply are kept while the whole history, as a JSON string, is within this size. A
/// longer one would not fit in a commit on Kafka.
const ROOM_WITH_PAST: usize = 1024;

/// A filter, and the position from which it applies.
#[derive(Debug, Clone)]
pub(super) struct FilterChange {
    /// A partition that was out of reach has [`Offset::MAX`], until it is looked up by `made_at`.
    pub at: Arc<[Position]>,
    pub made_at: Option<Timestamp>,
    pub filter: Arc<Filter>,
    /// Whether the same edit closes some subscriber, as a rename does.
    pub replaces_another: bool,
}

impl FilterChange {
    pub fn offset_in(&self, partition: Partition) -> Offset {
        self.at.iter().find(|at| at.partition == partition).map_or(Offset::ZERO, |at| at.offset)
    }
}

/// The filters that this process wants a subscriber to have. A partition that is assigned later
/// still changes its filter at the positions recorded here.
#[derive(Debug, Clone)]
pub(super) struct WantedFilters {
    /// The filter for the records before the first change, in a partition that has no stored filter
    /// history.
    pub first: Arc<Filter>,
    /// The changes that some partition may not have stored yet, oldest first.
    pub earlier: Vec<FilterChange>,
    pub latest: FilterChange,
}

impl WantedFilters {
    /// The changes whose position in the partition is not known yet.
    pub fn unlocated(&mut self, partition: Partition) -> impl Iterator<Item = &mut FilterChange> {
        let all = self.earlier.iter_mut().chain([&mut self.latest]);
        all.filter(move |change| change.offset_in(partition) == Offset::MAX)
    }

    pub fn locate(&mut self, made_at: Timestamp, found: Position) {
        for change in
            self.unlocated(found.partition).filter(|change| change.made_at == Some(made_at))
        {
            let known = |at: &Position| if at.partition == found.partition { found } else { *at };
            change.at = change.at.iter().map(known).collect();
        }
    }

    /// Returns the changes that `history` may lack. The latest is always among them, since it
    /// overrides whatever is stored.
    pub fn unseen_by(
        &self,
        history: &FilterHistory,
        partition: Partition,
    ) -> impl Iterator<Item = &FilterChange> {
        let changed_at = history.changed_at();
        let unseen =
            self.earlier.iter().filter(move |change| change.offset_in(partition) >= changed_at);
        unseen.chain([&self.latest])
    }

    /// Returns the changes that `history` lacks, each with its offset. No offset is below `floor`.
    pub fn missing_from(
        &self,
        history: &FilterHistory,
        partition: Partition,
        floor: Offset,
    ) -> Vec<(Offset, &FilterChange)> {
        let mut missing: Vec<(Offset, &FilterChange)> = Vec::new();
        for change in self.unseen_by(history, partition) {
            let offset = change.offset_in(partition).max(floor);
            // A filter that was replaced before any event arrived applies to nothing, so it is
            // dropped.
            missing.pop_if(|(earlier, _)| *earlier >= offset);
            if *missing.last().map_or(&history.current, |(_, last)| &last.filter) != change.filter {
                missing.push((offset, change));
            }
        }
        missing
    }
}

/// A subscriber's filters in one partition, with the offsets to which each applies. The serialised
/// form is part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FilterHistory {
    /// The earlier filters, oldest first, each with the offset at which the next one replaced it.
    earlier: Vec<(Arc<Filter>, Offset)>,
    current: Arc<Filter>,
    /// Nothing is known of what the subscriber did below this offset. A new subscriber's history is
    /// written before its start is known, so this is filled in when the history is read.
    #[serde(default)]
    began: Option<Offset>,
    /// When the subscriber was created, if its history goes back that far.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    began_at: Option<Timestamp>,
    /// The filters that applied below this offset will not be applied again, and are kept only in `past`.
    #[serde(default)]
    pub forgotten: Offset,
    /// The latest of those filters, oldest first, each with its offsets. They say what became of settled events.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    past: Vec<(Arc<Filter>, Offset, Offset)>,
}

impl FilterHistory {
    /// Returns the stored form of the history that a new subscriber starts with.
    pub fn of_new_subscriber(filter: Arc<Filter>) -> String {
        Self { began_at: Some(Timestamp::now()), ..Self::of(filter) }.to_stored()
    }

    /// Returns the history that the log has stored, or else one in which `filter` applies to the
    /// whole backlog.
    pub fn read(resume: &ResumeState, filter: &Arc<Filter>) -> Self {
        let stored = resume.filter_history.as_deref().and_then(|json| {
            let unreadable = |error: &_| tracing::error!(%error, "cannot read a stored filter");
            serde_json::from_str(json).inspect_err(unreadable).ok()
        });
        let mut history = stored.unwrap_or_else(|| Self::of(filter.clone()));
        history.began.get_or_insert(resume.floor());
        history
    }

    pub fn of(current: Arc<Filter>) -> Self {
        Self {
            earlier: Vec::new(),
            current,
            began: None,
            began_at: None,
            forgotten: Offset::ZERO,
            past: Vec::new(),
        }
    }

    pub fn to_stored(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn current(&self) -> &Arc<Filter> {
        &self.current
    }

    pub fn began(&self) -> Offset {
        self.began.unwrap_or(Offset::ZERO)
    }

    /// Whether what was done at `time` with the record at `offset` was done by an earlier subscriber of the same name.
    pub fn postdate(&self, offset: Offset, time: Timestamp) -> bool {
        self.began_at.map_or(offset < self.began(), |began| time < began)
    }

    /// The offset at which the last of the kept earlier filters ends, or zero if none is kept.
    pub fn since(&self) -> Offset {
        self.earlier.last().map_or(Offset::ZERO, |(_, until)| *until)
    }

    /// The offset at which the filter last changed.
    pub fn changed_at(&self) -> Offset {
        self.since().max(self.forgotten)
    }

    pub fn at(&self, offset: Offset) -> &Filter {
        let earlier = self.earlier.iter().find(|(_, until)| offset < *until);
        earlier.map_or(&self.current, |(filter, _)| filter)
    }

    /// Returns the filter by which the record at `offset` was or will be judged, if that is still known.
    pub fn known_at(&self, offset: Offset) -> Option<&Filter> {
        if offset >= self.forgotten {
            return Some(self.at(offset));
        }
        let mut past = self.past.iter();
        past.find(|(_, from, until)| (*from..*until).contains(&offset))
            .map(|(filter, ..)| &**filter)
    }

    pub fn judge(&self, record: &Record, candidate: &Candidate<'_>) -> Verdict {
        let filter = self.at(record.offset);
        if record.defect.is_some() { takes_defects(filter).into() } else { filter.judge(candidate) }
    }

    pub fn may_be_slow(&self) -> bool {
        self.current.may_be_slow() || self.earlier.iter().any(|(filter, _)| filter.may_be_slow())
    }

    /// Drops the filters that were replaced at or below `saved`, which will never be applied to an
    /// event again.
    pub fn forget_below(&mut self, saved: Offset) {
        let over = self.earlier.partition_point(|(_, until)| *until <= saved);
        for (filter, until) in Vec::from_iter(self.earlier.drain(..over)) {
            self.retire(filter, until);
        }
        self.trim_past();
    }

    fn retire(&mut self, filter: Arc<Filter>, until: Offset) {
        if until > self.forgotten {
            self.past.push((filter, self.forgotten, until));
            self.forgotten = until;
        }
    }

    fn trim_past(&mut self) {
        while !self.past.is_empty()
            && serde_json::json!(self.to_stored()).to_string().len() > ROOM_WITH_PAST
        {
            self.past.remove(0);
        }
    }

    /// Applies `filter` from `boundary` on. No record below `saved` will ever be filtered again.
    pub fn change(
        &mut self,
        filter: Arc<Filter>,
        boundary: Offset,
        saved: Offset,
    ) -> Result<(), SubscribeError> {
        self.forget_below(saved);
        if boundary > self.since().max(saved) {
            if self.earlier.len() >= MAX_EARLIER && *filter != Filter::NOTHING {
                return Err(SubscribeError::TooManyFilters(self.earlier.len()));
            }
            self.earlier.push((self.current.clone(), boundary));
        } else if boundary > self.since() {
            self.retire(self.current.clone(), boundary);
        }
        self.current = filter;
        self.trim_past();
        Ok(())
    }
}

/// Whether a subscriber with this filter gets the records that hold no valid event. No filter can
/// be applied to those, so every subscriber that is not closed gets them as dead letters.
pub(super) fn takes_defects(filter: &Filter) -> bool {
    *filter != Filter::NOTHING
}
