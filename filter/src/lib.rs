//! Trigger filters: Knative's dialects, CESQL, CEL, and an index over many filters.

mod budget;
pub mod cesql;
mod comparison;
mod data;
mod explain;
mod filter;
mod guard;
mod index;
mod parsed;
mod verdict;

pub use budget::BUDGET;
pub use comparison::Comparison;
pub use data::{Candidate, DataExpression};
pub use explain::Mismatch;
pub use filter::Filter;
pub use index::Index;
pub use verdict::Verdict;

#[cfg(test)]
mod tests;
