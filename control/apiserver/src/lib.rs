//! Leat's own store of resources, for when there is no Kubernetes, and the two ways to fill it.
//!
//! ```text
//! manifests ─┐
//!            ├─▶ store ─▶ cache ─▶ agent and controller
//! API ───────┘     ▲                     │
//!                  └────── writer ◀──────┘
//! ```
//!
//! Nothing here knows about channels.

pub mod api;
pub mod manifests;
pub mod store;
