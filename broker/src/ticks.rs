//! Lets the periodic work of all channels fall on the same moments, so that one wake-up and one sync
//! serve them all.

use std::time::{Duration, SystemTime};

pub(crate) fn until_next_tick(interval: Duration) -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    interval - Duration::from_nanos((now.as_nanos() % interval.as_nanos()) as u64)
}
