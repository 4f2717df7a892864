//! The backends that live in this process. Each has one partition.

mod closures;
mod ledger;
mod limits;
mod memory;
mod sled;

pub use self::sled::{Inspection, SledLog};
pub use limits::Limits;
pub use memory::MemoryLog;
