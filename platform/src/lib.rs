//! What Leat needs of the machine. Nothing here knows about events or resources.

mod backoff;
mod database;
pub mod descriptors;
pub mod files;
mod folder;
pub mod gzip;
pub mod heap;
pub mod http_client;
pub mod http_server;
mod lease;
mod log_throttle;
pub mod memory;
pub mod metrics;
pub mod oauth;
pub mod proxy;
pub mod signatures;
pub mod telemetry;
pub mod time;
pub mod tls;
pub mod tokens;
pub mod trust;
pub mod vital;
mod worker;

pub use self::backoff::Backoff;
pub use database::{Batch, Database, Transaction};
pub use folder::{Folder, FolderError, is_data_folder};
pub use lease::{Lease, LeaseError, LeaseState, LocalLease};
pub use log_throttle::LogThrottle;
pub use worker::{Stopped, Worker};

/// Runs blocking work off the async runtime.
pub async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Stopped> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Stopped)
}

/// An error and its causes on one line.
pub fn error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
