//! A shared log on any server that has append-only streams. NATS and RabbitMQ only implement the
//! traits in `server`.
//!
//! A channel has one stream for each partition, one for its state, and one for its dead letters.
//! The state is a replicated state machine: every replica appends its operations to the state
//! stream, and applies all that it reads there in the same order. The order of that stream thus
//! decides who owns a partition, and whose writes count.

mod dead_letters;
mod heartbeat;
mod identities;
mod layout;
mod log;
mod memberships;
mod monitor;
mod operation;
mod partition;
mod parts;
mod provider;
mod record;
mod replica;
mod rotating;
mod rotation;
mod server;
mod snapshot;
mod state;
#[cfg(test)]
mod tests;
mod upkeep;

pub(super) use self::identities::Identities;
pub use self::layout::Layout;
pub(super) use self::provider::StreamProvider;
pub use self::provider::{Backend, Shared};
pub use self::record::is_own;
pub use self::server::{Cursor, Info, Message, Outgoing, Purpose, Refusal, Stream, Streams};
