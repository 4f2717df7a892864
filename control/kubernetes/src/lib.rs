//! The cache, the writer and the lease over a real Kubernetes API server.
//!
//! ```text
//!              ┌─▶ reflectors ─┐
//! API server ──┤               ├─▶ mirror (admission, disk) ─▶ cache ─▶ agent and controller
//!      ▲       └─▶ followers ──┘                                              │
//!      └─────────────────────────────── writer ◀──────────────────────────────┘
//! ```
//!
//! Nothing here knows about channels.

mod accounts;
mod admission;
mod aggregation;
mod api;
mod bindings;
mod collection;
mod definitions;
mod disk;
mod finalizers;
mod followers;
mod front_proxy;
mod leader;
mod members;
mod mirror;
mod recorder;
mod reflector;
mod source_watch;
mod store;
mod summaries;
mod tracking;
mod writer;

pub use self::aggregation::{operation_path, operations_group, operations_router};
pub use self::api::{Api, ApiError};
pub use self::definitions::definition;
pub use self::finalizers::remove_all_finalizers;
pub use self::store::{Options, StartError, Store};
