//! Trigger filters: Knative's dialects, CESQL, CEL, and an index over many filters.

pub mod cesql;
mod comparison;
mod data;
mod explain;
mod filter;
mod guard;
mod index;

pub use comparison::Comparison;
pub use data::{Candidate, DataExpression};
pub use explain::Mismatch;
pub use filter::Filter;
pub use index::Index;

#[cfg(test)]
mod tests;
