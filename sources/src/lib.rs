//! Sources make events. Each puts them into an [`Outbox`], and the same dispatcher that serves
//! channels delivers them from there.

pub mod api_server;
mod clock;
mod election;
mod outbox;
pub mod ping;
mod pump;
pub mod signature;
mod spool;
pub mod webhook;

pub use leat_channel::Loss;
pub use outbox::{Outbox, SINK};
pub use pump::Pump;
pub use spool::{Spool, SpoolError, SpoolState};
