//! The control plane: it turns resources into plain configuration and hands that to the data plane.
//!
//! ```text
//! manifests ─┐
//!            ├─▶ store ─▶ reconcilers ─(plan)─▶ data plane
//! API ───────┘     ▲           │
//!                  └── status ─┘
//! ```

pub mod api;
pub mod data_folder;
pub mod manifests;
pub mod operations;
pub mod plan;
pub mod reconcile;
mod redaction;
pub mod store;
