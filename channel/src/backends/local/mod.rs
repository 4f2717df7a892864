//! The backends that live in this process. Each has one partition.

mod fates;
mod layout;
mod limits;
mod memory;
mod memory_subscribers;
mod retained;
mod sled;
mod sled_provider;
mod start;
mod thinning;

pub use self::sled::Inspection;
pub use layout::ChannelFolders;
pub use limits::Limits;
pub use memory::{MemoryLog, MemoryProvider};
pub use sled_provider::SledProvider;
