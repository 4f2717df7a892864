use std::collections::BTreeMap;

use super::Knobs;
use crate::{FieldPath, Object, Report};

/// The prefix of the annotations.
pub const AUTOSCALING: &str = "autoscaling.knative.dev/";
const KPA: &str = "kpa.autoscaling.knative.dev";
const MOST: usize = 1_000_000;

/// How a Revision scales. Times are in seconds.
#[derive(Debug, Clone, PartialEq)]
pub struct Autoscaling {
    /// Whether the metric is requests per second rather than concurrency.
    pub is_rps: bool,
    /// The load that one instance can take, in the metric's unit.
    pub target: f64,
    /// The fraction of `target` that the autoscaler aims for.
    pub utilization: f64,
    pub window: u64,
    pub panic_window_share: f64,
    pub panic_threshold: f64,
    pub up_rate: f64,
    pub down_rate: f64,
    pub down_delay: u64,
    /// The least time for which the last instance is kept; `None` if scaling to zero is disabled.
    pub retention: Option<u64>,
    pub min: usize,
    pub max: Option<usize>,
    pub initial: usize,
    pub activation: usize,
}

impl Autoscaling {
    /// Reads the settings from a Revision's annotations and `config-autoscaler`. Problems are
    /// reported under `path`, the path of the annotations.
    pub fn of(
        annotations: &BTreeMap<String, String>,
        container_concurrency: u32,
        config_map: Option<&Object>,
        path: &FieldPath,
        report: &mut Report,
    ) -> Self {
        let mut knobs = Knobs::of(config_map);
        let unprefixed = annotations
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix(AUTOSCALING)?, value.as_str())));
        knobs.annotations.extend(unprefixed);
        let read = Self::from(&mut knobs, container_concurrency);
        let path_of = |name: &str| path.field(&format!("{AUTOSCALING}{name}"));
        knobs.bad_annotations.into_iter().for_each(|(name, why)| report.error(path_of(name), why));
        for name in knobs.annotations.into_keys() {
            report.warn(path_of(name), "is no annotation that Leat knows, and is ignored");
        }
        if let Some(max) = read.max.filter(|max| *max < read.min) {
            report.error(path.clone(), format!("max-scale is {max}, which is less than min-scale"));
        }
        read
    }

    pub(super) fn from(knobs: &mut Knobs<'_>, container_concurrency: u32) -> Self {
        let only_kpa = format!("{KPA}, the only class that Leat has");
        knobs.read(&["class"], "pod-autoscaler-class", &only_kpa, |text| {
            (text == KPA).then_some(())
        });
        // The proxy is always in the request path, so the burst capacity is validated but has no
        // effect.
        knobs.number(
            &["target-burst-capacity", "targetBurstCapacity"],
            "target-burst-capacity",
            -1.0..=1e9,
        );
        let metric = |text: &str| ["concurrency", "rps"].contains(&text).then_some(text == "rps");
        let is_rps = knobs.read(&["metric"], "", "concurrency or rps", metric).unwrap_or(false);
        let usual_rps =
            knobs.number(&[], "requests-per-second-target-default", 0.01..=1e9).unwrap_or(200.0);
        let usual =
            knobs.number(&[], "container-concurrency-target-default", 0.01..=1e9).unwrap_or(100.0);
        let given = knobs.number(&["target"], "", 0.01..=1e9);
        let target = match f64::from(container_concurrency) {
            _ if is_rps => given.unwrap_or(usual_rps),
            0.0 => given.unwrap_or(usual),
            limit => given.unwrap_or(limit).min(limit),
        };
        // The ConfigMap may give the target percentage as a fraction too.
        let share = knobs.number(&[], "container-concurrency-target-percentage", 0.01..=100.0);
        let share =
            share.filter(|_| !is_rps).map(|share| if share <= 1.0 { share * 100.0 } else { share });
        let names = ["target-utilization-percentage", "targetUtilizationPercentage"];
        let utilization = knobs.number(&names, "", 1.0..=100.0).or(share).unwrap_or(70.0) / 100.0;
        let names = ["scale-to-zero-pod-retention-period", "scaleToZeroPodRetentionPeriod"];
        let retention = knobs.seconds(&names, names[0], 0..=3600).unwrap_or(0);
        let least_initial = usize::from(!knobs.switch("allow-zero-initial-scale").unwrap_or(false));
        let limit = knobs.number(&[], "max-scale-limit", 0..=MOST).filter(|limit| *limit > 0);
        let max = knobs.number(&["max-scale", "maxScale"], "max-scale", 0..=limit.unwrap_or(MOST));
        let mut percentage = |names: [&str; 2], range, usual| {
            knobs.number(&names, names[0], range).unwrap_or(usual) / 100.0
        };
        Self {
            is_rps,
            target,
            utilization,
            panic_window_share: percentage(
                ["panic-window-percentage", "panicWindowPercentage"],
                1.0..=100.0,
                10.0,
            ),
            panic_threshold: percentage(
                ["panic-threshold-percentage", "panicThresholdPercentage"],
                110.0..=1000.0,
                200.0,
            ),
            window: knobs.seconds(&["window"], "stable-window", 6..=3600).unwrap_or(60),
            up_rate: knobs.number(&[], "max-scale-up-rate", 1.001..=1e6).unwrap_or(1000.0),
            down_rate: knobs.number(&[], "max-scale-down-rate", 1.001..=1e6).unwrap_or(2.0),
            down_delay: knobs
                .seconds(&["scale-down-delay", "scaleDownDelay"], "scale-down-delay", 0..=3600)
                .unwrap_or(0),
            retention: knobs.switch("enable-scale-to-zero").unwrap_or(true).then_some(retention),
            min: knobs.number(&["min-scale", "minScale"], "min-scale", 0..=MOST).unwrap_or(0),
            max: max.filter(|max| *max > 0).or(limit),
            initial: knobs
                .number(&["initial-scale", "initialScale"], "initial-scale", least_initial..=MOST)
                .unwrap_or(1),
            activation: knobs
                .number(&["activation-scale", "activationScale"], "", 1..=MOST)
                .unwrap_or(1),
        }
    }
}
