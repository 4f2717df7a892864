//! The durable local backend. In the data folder, all its channels share:
//!
//! ```text
//! journal/       the latest writes to every channel's events
//! state/         a database: progress, parked deliveries, the index of dead letters
//! ```
//!
//! A channel that has had an event also has a folder:
//!
//! ```text
//! format.json    the format version, and the salt of the checksums
//! events/        segment files of events, deleted or thinned once delivered
//! dead-letters/  segment files of dead letters
//! *.inventory    the segments that each of those two folders should hold
//! losses.json    what was found to be missing, until that is acknowledged
//! damaged/       bytes that failed their checksum, kept for inspection
//! ```
//!
//! One thread writes all events and another all state, so a failing subscriber's bookkeeping never
//! stands in a producer's way. Both serve all waiting callers with one sync.
//!
//! Invariants:
//! - A reader sees only records that are durable, in their segment or in the journal.
//! - A record is deleted only when durable progress says that no subscriber needs it.
//! - An offset that saved progress has passed is never given out again.

mod append_batcher;
mod damage;
mod dead_letters;
mod eraser;
mod event_writer;
mod fate_index;
mod folder;
mod format_1;
mod frame;
mod inventory;
mod journal;
mod keys;
mod layout;
mod log;
mod losses;
mod retry_index;
mod segment_reader;
mod segment_writer;
mod shared;
mod snapshot;
mod space;
mod state_writer;
mod store;
mod stored_states;
mod survey;
mod thinner;
mod verify;

pub use self::layout::DAMAGED;
pub use self::log::SledLog;
pub use self::store::Store;
pub use self::verify::{Inspection, verify};
