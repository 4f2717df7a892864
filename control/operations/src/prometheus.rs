//! Gathers samples by family, for prometheus-client to write.
//!
//! The counters themselves are plain atomics in the data plane, so that an event costs no look-up
//! by label, and a deleted resource's series go with it.

use std::collections::BTreeMap;
use std::fmt;

use leat_platform::metrics::Histogram;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// Label names and values.
pub(crate) type Labels<'a> = &'a [(&'static str, &'a str)];

/// The metric families by name.
#[derive(Debug, Default)]
pub(crate) struct Families(BTreeMap<&'static str, Family>);

#[derive(Debug)]
struct Family {
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Vec<(&'static str, String)>, Sample)>,
}

#[derive(Debug)]
enum Sample {
    Counter(u64),
    Gauge(u64),
    Seconds(f64),
    Histogram { sum: f64, buckets: Vec<(f64, u64)> },
}

impl Families {
    /// Adds a counter if the name ends in `_total`, and otherwise a gauge.
    pub fn add(&mut self, name: &'static str, help: &'static str, labels: Labels<'_>, value: u64) {
        match name.strip_suffix("_total") {
            Some(name) => self.push(name, help, labels, Sample::Counter(value)),
            // The library refuses a gauge beyond what a signed number holds.
            None => self.push(name, help, labels, Sample::Gauge(value.min(i64::MAX as u64))),
        }
    }

    pub fn add_seconds(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels<'_>,
        value: f64,
    ) {
        self.push(name, help, labels, Sample::Seconds(value));
    }

    pub fn add_histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels<'_>,
        histogram: &Histogram,
    ) {
        let (sum, buckets) = (histogram.seconds(), histogram.buckets().collect());
        self.push(name, help, labels, Sample::Histogram { sum, buckets });
    }

    pub fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("leat"), String::new());
        registry.register_collector(Box::new(self));
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut text, &registry);
        text
    }

    fn push(&mut self, name: &'static str, help: &'static str, labels: Labels<'_>, sample: Sample) {
        let kind = match sample {
            Sample::Counter(_) => MetricType::Counter,
            Sample::Gauge(_) | Sample::Seconds(_) => MetricType::Gauge,
            Sample::Histogram { .. } => MetricType::Histogram,
        };
        let labels = labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect();
        let family = self.0.entry(name).or_insert(Family { help, kind, samples: Vec::new() });
        family.samples.push((labels, sample));
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, Family { help, kind, samples }) in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, sample) in samples {
                let mut series = family.encode_family(labels)?;
                match sample {
                    Sample::Counter(count) => {
                        series.encode_counter::<NoLabelSet, _, u64>(count, None)
                    }
                    Sample::Gauge(value) => series.encode_gauge(value),
                    Sample::Seconds(seconds) => series.encode_gauge(seconds),
                    Sample::Histogram { sum, buckets } => {
                        let count = buckets.iter().map(|(_, count)| count).sum();
                        series.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
                    }
                }?;
            }
        }
        Ok(())
    }
}
