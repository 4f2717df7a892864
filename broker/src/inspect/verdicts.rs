//! Judges records by filters that no subscriber need have.

use std::sync::Arc;

use leat_channel::Record;
use leat_filter::{Filter, Index};

use crate::routing::Filters;

#[derive(Debug)]
pub struct Verdicts(Arc<Index>);

impl Verdicts {
    pub fn new(filters: Vec<Arc<Filter>>) -> Self {
        Self(Index::new(filters).into())
    }

    /// Calls `visit` for each record that some filter matches, with the places of those filters.
    pub async fn judge(&self, mut records: Vec<Record>, mut visit: impl FnMut(&Record, &[usize])) {
        while !records.is_empty() {
            let matches = Filters::Current(self.0.clone()).apply(records).await;
            let hits = Vec::from_iter(matches.iter().filter(|(_, record)| record.defect.is_none()));
            for same in hits.chunk_by(|one, other| one.1.offset == other.1.offset) {
                visit(&same[0].1, &Vec::from_iter(same.iter().map(|(place, _)| *place)));
            }
            drop(hits);
            records = matches.rest;
        }
    }
}
