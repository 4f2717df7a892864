//! Trigger filters: Knative's dialects, CESQL, CEL, and an index over many filters.

pub mod cesql;
mod data;
mod explain;
mod filter;
mod guard;
mod index;

pub use data::{Candidate, DataExpression};
pub use explain::Mismatch;
pub use filter::{Comparison, Filter};
pub use index::Index;

#[cfg(test)]
mod tests;
