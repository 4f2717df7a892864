//! The controller writes status, children and finalizers, and removes what has drained. It runs on
//! the one replica that holds the lease.

mod children;
pub(crate) mod kinds;
mod leadership;
pub(crate) mod removal;
pub(crate) mod replicas;
pub(crate) mod status;

pub(crate) use self::leadership::Leadership;
