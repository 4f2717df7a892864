use tokio::time::Instant;

/// A workload's load over one sampling interval, averaged per second.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Load {
    /// The mean number of requests that were in flight or queued, weighted by time.
    pub concurrency: f64,
    pub requests: f64,
}

#[derive(Debug)]
pub(crate) struct Meter {
    present: usize,
    arrivals: u64,
    /// The request-seconds accumulated from the last sample until `changed`.
    area: f64,
    changed: Instant,
    sampled: Instant,
}

impl Meter {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { present: 0, arrivals: 0, area: 0.0, changed: now, sampled: now }
    }

    pub fn present(&self) -> usize {
        self.present
    }

    pub fn arrive(&mut self) {
        self.accumulate();
        self.present += 1;
        self.arrivals += 1;
    }

    pub fn leave(&mut self) {
        self.accumulate();
        self.present -= 1;
    }

    /// The load since the last call.
    pub fn sample(&mut self) -> Load {
        self.accumulate();
        let seconds = (self.changed - std::mem::replace(&mut self.sampled, self.changed))
            .as_secs_f64()
            .max(1e-3);
        let (area, arrivals) = (std::mem::take(&mut self.area), std::mem::take(&mut self.arrivals));
        Load { concurrency: area / seconds, requests: arrivals as f64 / seconds }
    }

    fn accumulate(&mut self) {
        let now = Instant::now();
        self.area +=
            self.present as f64 * (now - std::mem::replace(&mut self.changed, now)).as_secs_f64();
    }
}
