use std::time::Duration;

use axum::http::StatusCode;
use leat_platform::metrics::{Counter, Histogram};

/// Every status that ingress gives of its own accord.
const STATUSES: [u16; 16] =
    [202, 200, 400, 401, 403, 404, 405, 408, 413, 415, 422, 429, 501, 502, 503, 504];

/// Metrics of the responses that ingress has given. They are not labelled by address, since a
/// client can make up any number of addresses.
#[derive(Debug, Default)]
pub struct ResponseMetrics {
    counts: [Counter; STATUSES.len()],
    pub time: Histogram,
}

impl ResponseMetrics {
    pub(super) fn note(&self, status: StatusCode, time: Duration) {
        STATUSES
            .iter()
            .position(|known| status == *known)
            .inspect(|index| self.counts[*index].add(1));
        self.time.observe(time);
    }

    pub fn by_status(&self) -> impl Iterator<Item = (u16, u64)> {
        STATUSES.into_iter().zip(self.counts.iter().map(Counter::get))
    }
}
