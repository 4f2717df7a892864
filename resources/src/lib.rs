//! Knative's kinds: their types, defaults, validation and conditions. Nothing here does I/O.
//!
//! A resource is kept as the JSON that was written, in an [`Object`]. Its Rust type supplies the
//! schema that the JSON is checked against, and is read from it when someone needs the values.

mod admission;
pub mod fields;
pub mod kafka_names;
mod kind;
pub mod kinds;
pub mod knative_config;
mod object;
mod report;
pub mod serving_config;
mod status;

pub use admission::{Context, Recognition, admit, recognise};
pub use kind::{Column, Kind, age};
pub use object::{Key, Metadata, Object, OwnerReference};
pub use report::{FieldPath, Problem, Report, Severity, did_you_mean};
pub use status::{Condition, ConditionState, Status, Truth};

#[cfg(test)]
mod tests;
