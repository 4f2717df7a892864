//! Sources make events. Each puts them into an [`Outbox`], from which the one dispatcher delivers.

pub mod api_server;
mod outbox;
pub mod ping;

pub use outbox::Outbox;
