//! The backends that live in this process. Each has one partition.

mod fates;
mod layout;
mod limits;
mod memory;
mod sled;
mod sled_provider;
mod start;
mod subscriber_states;

pub use self::sled::{Inspection, SledLog};
pub use layout::ChannelFolders;
pub use limits::Limits;
pub use memory::{MemoryLog, MemoryProvider};
pub use sled_provider::SledProvider;
