//! Sources make events. Each puts them into an [`Outbox`], or has them in Kafka already, and the
//! same dispatcher that serves channels delivers them from there.

pub mod api_server;
mod clock;
pub mod kafka;
mod lead;
mod outbox;
pub mod ping;
pub mod signature;
mod spool;
pub mod webhook;

pub use lead::ElectionSpec;
pub use outbox::{Outbox, SINK, extend};
pub use spool::{Spool, SpoolState};
