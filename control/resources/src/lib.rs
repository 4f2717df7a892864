//! Knative's kinds: their types, roles, defaults, validation and conditions. Nothing here does I/O.
//!
//! A resource is kept as the JSON that was written, in an [`Object`]. Its Rust type supplies the
//! schema that the JSON is checked against. Once the resource is [`Admitted`], it can be read as
//! that type.

mod admission;
mod backend;
mod columns;
mod copy_on_write;
mod defaults;
pub mod fields;
mod invalid;
mod kind;
pub mod kinds;
pub mod knative_config;
mod lookup;
mod metadata;
mod model;
mod object;
mod parent;
pub mod redaction;
mod report;
mod role;
mod schema;
mod served;
pub mod serving_config;
mod setting;
pub mod settings;
mod status;

pub use admission::{
    Admitted, Recognition, Refusal, TEMPLATE, admit, adopt_export, all_settings, recognise,
};
pub use columns::age;
pub use copy_on_write::CopyOnWrite;
pub use defaults::Defaults;
pub use invalid::InvalidValue;
pub use lookup::Lookup;
pub use metadata::{LAST_APPLIED, Metadata, OwnerReference, now};
pub use model::{Backend, Column, Context, Key, Kind, Object};
pub use parent::parent_of;
pub use report::{FieldPath, Problem, Report, Severity, did_you_mean};
pub use role::Role;
pub use served::Served;
pub use setting::{AnySetting, Setting};
pub use status::{Condition, ConditionState, Status, Truth};

#[cfg(test)]
mod tests;
