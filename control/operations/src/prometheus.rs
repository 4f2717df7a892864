//! Prometheus' text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use leat_platform::metrics::Histogram;

/// Label names and values. The values need no escaping, since names of resources have no special
/// characters.
pub(crate) type Labels<'a> = &'a [(&'a str, &'a str)];

/// Maps the name of each metric family to its text: the help and type lines, then the samples.
#[derive(Default)]
pub(crate) struct Families(BTreeMap<&'static str, String>);

impl Families {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut String {
        self.0
            .entry(name)
            .or_insert_with(|| format!("# HELP leat_{name} {help}\n# TYPE leat_{name} {kind}\n"))
    }

    pub fn add(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: impl Display) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        sample(self.family(name, kind, help), name, labels, value);
    }

    pub fn add_histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        histogram: &Histogram,
    ) {
        let (text, mut total) = (self.family(name, "histogram", help), 0);
        for (bound, count) in histogram.cumulative() {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            sample(text, &format!("{name}_bucket"), &[labels, &[("le", &bound)]].concat(), count);
            total = count;
        }
        sample(text, &format!("{name}_sum"), labels, histogram.seconds());
        sample(text, &format!("{name}_count"), labels, total);
    }

    pub fn into_text(self) -> String {
        self.0.into_values().collect()
    }
}

fn sample(text: &mut String, name: &str, labels: Labels<'_>, value: impl Display) {
    let labels: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
    let _ = writeln!(text, "leat_{name}{{{}}} {value}", labels.join(","));
}
