//! How the agent and the controller reach resources: a [`Cache`], a [`Writer`] and a
//! [`Lease`](leat_platform::Lease).
//!
//! These assume only what Kubernetes gives. A store may hold invalid resources, may leave out a
//! Secret's generation, orders no change of one kind against those of another, writes one resource
//! at a time, and never takes a deletion back. The contract suite in `control/reconcile` holds each
//! store to what is promised here.

mod cache;
mod change;
mod cluster;
mod host;
mod spools;
mod stored_spool;
mod writer;

pub use self::cache::{Cache, Update};
pub use self::change::{Change, Expired, Extent};
pub use self::cluster::{Cluster, LocalState};
pub use self::host::{Bookmark, Host, Interest, Sighting};
pub use self::spools::{Published, Spools};
pub use self::stored_spool::{SpoolChange, SpoolKeeper, stored_spool};
pub use self::writer::{Write, WriteError, Writer};
