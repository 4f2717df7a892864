//! Parts that several kinds share.

mod delivery;
mod destination;
mod duration;
mod filters;
pub(crate) mod names;
pub mod pod;
mod schedule;
mod selector;

pub use delivery::{BackoffPolicy, Delivery, Format};
pub use destination::{Destination, Reference};
pub use duration::IsoDuration;
pub(crate) use filters::{FilterSpec, compile_attributes, compile_filters};
pub use names::is_subdomain;
pub use schedule::Schedule;
pub use selector::Selector;
