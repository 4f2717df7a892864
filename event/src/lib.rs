//! The CloudEvent as Leat relays it, and its encodings.
//!
//! An [`Event`] holds its attributes as they were sent and its data as raw bytes, so that passing
//! through Leat changes neither.

mod display;
mod draft;
mod error;
mod event;
mod field;
pub mod http;
pub mod json;
pub mod kafka;
mod limits;
mod percent;
mod sdk;
mod stored;
mod time;
mod value;

pub use display::Printable;
pub use draft::{Draft, check_extension_name};
pub use error::InvalidEvent;
pub use event::{Event, Lineage};
pub use limits::{MAX_ATTRIBUTE_BYTES, MAX_ATTRIBUTES};
pub use percent::to_text;
pub use value::Value;

#[cfg(test)]
mod tests;
