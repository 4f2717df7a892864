//! The backends that live in this process. Each has one partition.

mod fates;
mod limits;
mod memory;
mod sled;
mod start;
mod subscriber_states;

pub use self::sled::{Inspection, SledLog};
pub use limits::Limits;
pub use memory::MemoryLog;
