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
mod percent;
mod stored;

pub use display::Printable;
pub use draft::{Draft, MAX_ATTRIBUTE_BYTES, MAX_ATTRIBUTES, check_extension_name};
pub use error::InvalidEvent;
pub use event::{Event, Value};

#[cfg(test)]
mod tests;
