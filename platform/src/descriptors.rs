//! Notices when the process is about to run out of file descriptors, and has idle connections
//! closed.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;

/// At most this many descriptors are kept for storage and for the listeners.
const MOST_RESERVED: u64 = 256;
const RECLAIM_INTERVAL: Duration = Duration::from_secs(5);

static SHORTAGE: Notify = Notify::const_new();
static LAST_RECLAIM: Mutex<Option<Instant>> = Mutex::new(None);

pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Whether only the reserve is left, so that an outgoing connection has to wait. If so, whoever
/// holds idle connections is asked to close them.
pub fn are_short() -> bool {
    let limit = limit();
    // The kernel hands out the lowest free number, so all the numbers below it are in use.
    let are_short = match fcntl_dupfd_cloexec(std::io::stderr(), 0) {
        Ok(lowest) => lowest.as_raw_fd() as u64 >= limit - MOST_RESERVED.min(limit / 8),
        Err(errno) => matches!(errno, Errno::MFILE | Errno::NFILE),
    };
    if are_short {
        let mut last = LAST_RECLAIM.lock();
        if last.is_none_or(|last| last.elapsed() > RECLAIM_INTERVAL) {
            *last = Some(Instant::now());
            SHORTAGE.notify_waiters();
        }
    }
    are_short
}

/// Whether a call failed because this process or machine lacked descriptors or memory.
pub fn is_shortage(error: &std::io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)
    )
}

/// Returns when idle connections should be closed.
pub async fn shortage() {
    SHORTAGE.notified().await;
}
