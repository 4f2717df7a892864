//! Knative's pod autoscaler. It reads no clock: each sample counts as one second after the previous
//! one.

mod meter;

use std::collections::VecDeque;

pub(crate) use self::meter::{Load, Meter};

/// Seconds between decisions.
const TICK: u64 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Metric {
    Concurrency,
    Rps,
}

/// A workload's autoscaling settings. Times are in seconds.
#[derive(Debug, Clone, PartialEq)]
pub struct Scaling {
    pub metric: Metric,
    /// The load that one instance should carry, with the target utilisation already applied.
    pub target: f64,
    pub window: u64,
    pub panic_window: u64,
    /// Panic mode starts when the panic window's load needs this many times the ready instances.
    pub panic_threshold: f64,
    pub up_rate: f64,
    pub down_rate: f64,
    pub down_delay: u64,
    /// The least time for which the last instance is kept; `None` keeps it for ever.
    pub last_instance_stays: Option<u64>,
    pub min: usize,
    pub max: usize,
    pub initial: usize,
    /// The fewest instances to run while there is any load.
    pub activation: usize,
}

impl Scaling {
    pub fn fixed(count: usize) -> Self {
        Self {
            metric: Metric::Concurrency,
            target: f64::MAX,
            window: 1,
            panic_window: 1,
            panic_threshold: f64::MAX,
            up_rate: 1.0,
            down_rate: 1.0,
            down_delay: 0,
            last_instance_stays: Some(0),
            min: count,
            max: count,
            initial: count,
            activation: 1,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Autoscaler {
    /// The number of seconds observed so far.
    now: u64,
    /// One load sample for each second of the window, with the newest last.
    samples: VecDeque<f64>,
    last_busy: u64,
    /// In panic mode, the second at which the threshold was last passed, and the highest instance
    /// count wanted since the panic began.
    panic: Option<(u64, usize)>,
    /// Recent instance counts, each with the second of its decision. The highest one within the
    /// scale-down delay applies.
    recommendations: VecDeque<(u64, usize)>,
}

impl Autoscaler {
    /// Takes a second's load, and returns how many instances there should be in place of `current`.
    pub fn observe(&mut self, load: Load, scaling: &Scaling, situation: Situation) -> usize {
        self.now += 1;
        self.samples.push_back(if scaling.metric == Metric::Rps {
            load.requests
        } else {
            load.concurrency
        });
        self.samples.drain(..self.samples.len().saturating_sub(scaling.window as usize));
        if load.concurrency > 0.0 || load.requests > 0.0 {
            self.last_busy = self.now;
        }
        let Situation { current, is_routed, .. } = situation;
        let delay = if is_routed { scaling.down_delay } else { 0 };
        let stays = if is_routed { scaling.last_instance_stays } else { Some(0) };
        let is_over = stays
            .is_some_and(|stays| self.now - self.last_busy >= (scaling.window + delay).max(stays));
        let wanted = if is_over || current == 0 {
            // The proxy is always in the request path, so scaling to or from zero needs no grace
            // period.
            usize::from(stays.is_none() || (current == 0 && self.last_busy == self.now))
        } else if self.now.is_multiple_of(TICK) {
            let recommendation = self.decide(scaling, situation);
            self.recommendations
                .retain(|(at, earlier)| at + delay > self.now && *earlier > recommendation);
            self.recommendations.push_back((self.now, recommendation));
            self.recommendations.front().map_or(recommendation, |(_, most)| *most).max(1)
        } else {
            current
        };
        wanted.max(if is_routed { scaling.min } else { 0 }).min(scaling.max)
    }

    fn decide(
        &mut self,
        scaling: &Scaling,
        Situation { ready, is_routed, .. }: Situation,
    ) -> usize {
        let ready = ready.max(1) as f64;
        let [stable, panic] = [scaling.window, scaling.panic_window]
            .map(|window| (self.average(window) / scaling.target).ceil());
        let fewest = if is_routed { (ready / scaling.down_rate).floor() } else { 0.0 };
        let bounded = |count: f64| {
            let floor = if count > 0.0 { scaling.activation } else { 0 };
            (count.max(fewest).min((ready * scaling.up_rate).ceil()) as usize).max(floor)
        };
        let peak = self.panic.map_or(0, |(_, peak)| peak).max(bounded(stable)).max(bounded(panic));
        self.panic = match self.panic {
            _ if panic / ready >= scaling.panic_threshold => Some((self.now, peak)),
            Some((since, _)) if self.now <= since + scaling.window => Some((since, peak)),
            _ => None,
        };
        self.panic.map_or(bounded(stable), |(_, peak)| peak)
    }

    /// Averages the samples over the window, or over as much of it as has been observed.
    fn average(&self, window: u64) -> f64 {
        let seen = self.samples.iter().rev().take(window.max(1) as usize);
        seen.clone().sum::<f64>() / seen.len() as f64
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Situation {
    /// The instance count that was last decided.
    pub current: usize,
    pub ready: usize,
    pub is_routed: bool,
}

#[cfg(test)]
mod tests;
