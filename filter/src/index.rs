//! Matches an event against many filters, at a cost that depends on how many match rather than on
//! how many there are.

use std::collections::HashMap;
use std::sync::Arc;

use leat_event::Event;

use crate::guard::{self, Key};
use crate::{Candidate, Comparison, Filter, Verdict};

/// An immutable index over filters, each identified by its position in the list that the index was
/// built from.
///
/// Look-ups only propose candidates, and each candidate filter is then evaluated in full.
#[derive(Debug, Default)]
pub struct Index {
    filters: Vec<Arc<Filter>>,
    tables: Vec<Table>,
    unguarded: Vec<usize>,
    may_be_slow: bool,
}

/// The filters guarded by one kind of comparison on one attribute.
#[derive(Debug)]
struct Table {
    attribute: String,
    how: Comparison,
    /// The distinct byte lengths of the keys: the only prefixes or suffixes worth trying.
    lengths: Vec<usize>,
    candidates: HashMap<Box<str>, Vec<usize>>,
}

impl Index {
    pub fn new(filters: Vec<Arc<Filter>>) -> Self {
        let mut uses: HashMap<Key<'_>, usize> = HashMap::new();
        for filter in &filters {
            guard::of_filter(filter, &mut |key| {
                *uses.entry(key).or_default() += 1;
                0
            });
        }
        let mut tables: HashMap<(&str, Comparison), Table> = HashMap::new();
        let mut unguarded = Vec::new();
        for (position, filter) in filters.iter().enumerate() {
            let Some(keys) = guard::of_filter(filter, &mut |key| *uses.get(&key).unwrap_or(&0))
            else {
                unguarded.push(position);
                continue;
            };
            for key in keys {
                let table = tables.entry((key.attribute, key.how));
                table.or_insert_with(|| Table::new(key)).insert(key.value, position);
            }
        }
        let tables = tables.into_values().collect();
        let may_be_slow = filters.iter().any(|filter| filter.may_be_slow());
        Self { filters, tables, unguarded, may_be_slow }
    }

    pub fn filters(&self) -> &[Arc<Filter>] {
        &self.filters
    }

    /// See [`Filter::may_be_slow`].
    pub fn may_be_slow(&self) -> bool {
        self.may_be_slow
    }

    /// Fills `positions` with the positions of the filters that match, in ascending order. Returns
    /// the positions of those that ran out of budget.
    pub fn matches(&self, event: &Event, positions: &mut Vec<usize>) -> Vec<usize> {
        self.candidates(event, positions);
        let (candidate, mut over_budget) = (Candidate::new(event), Vec::new());
        positions.retain(|&position| {
            let verdict = self.filters[position].judge(&candidate);
            over_budget.extend((verdict == Verdict::OverBudget).then_some(position));
            verdict == Verdict::Match
        });
        over_budget
    }

    pub(crate) fn candidates(&self, event: &Event, positions: &mut Vec<usize>) {
        positions.clone_from(&self.unguarded);
        for table in &self.tables {
            table.propose(event, positions);
        }
        positions.sort_unstable();
        positions.dedup();
    }
}

impl Table {
    fn new(key: Key<'_>) -> Self {
        let attribute = key.attribute.to_owned();
        Self { attribute, how: key.how, lengths: Vec::new(), candidates: HashMap::new() }
    }

    fn insert(&mut self, value: &str, position: usize) {
        if let Err(at) = self.lengths.binary_search(&value.len()) {
            self.lengths.insert(at, value.len());
        }
        self.candidates.entry(value.into()).or_default().push(position);
    }

    fn propose(&self, event: &Event, positions: &mut Vec<usize>) {
        let Some(actual) = event.text(&self.attribute) else { return };
        let mut look_up = |part: Option<&str>| {
            positions.extend(part.and_then(|part| self.candidates.get(part)).into_iter().flatten());
        };
        let lengths = self.lengths.iter().take_while(|&&length| length <= actual.len());
        match self.how {
            Comparison::Exact => look_up(Some(&actual)),
            Comparison::Prefix => lengths.for_each(|&length| look_up(actual.get(..length))),
            Comparison::Suffix => {
                lengths.for_each(|&length| look_up(actual.get(actual.len() - length..)));
            }
        }
    }
}
