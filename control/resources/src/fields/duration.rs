use std::time::Duration;

use jiff::SpanRelativeTo;
use jiff::fmt::temporal::SpanParser;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{FieldPath, Report};

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct IsoDuration(pub(crate) String);

impl IsoDuration {
    /// Returns the duration. It is `None` only for a value that admission refuses.
    pub fn get(&self) -> Option<Duration> {
        let duration = fractional_days(&self.0).or_else(|| {
            let span = SpanParser::new().parse_span(&self.0).ok()?;
            span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
        });
        duration.filter(|duration| *duration <= LONGEST)
    }

    pub(crate) fn check(&self, path: FieldPath, report: &mut Report) {
        if self.get().is_none() {
            let expected = "an ISO 8601 duration from PT0S to P365D, such as PT0.5S or PT10M";
            report.error(path, format!("expected {expected}, found {:?}", self.0));
        }
    }
}

/// Reads `P0.5D` or `P1.5W`. ISO 8601 and Knative allow these, and jiff only fractions of hours or
/// less.
fn fractional_days(text: &str) -> Option<Duration> {
    let text = text.strip_prefix('P')?;
    let (count, days) = text
        .strip_suffix('D')
        .map(|count| (count, 1.0))
        .or(text.strip_suffix('W').map(|count| (count, 7.0)))?;
    count.chars().all(|c| c.is_ascii_digit() || ".,".contains(c)).then_some(())?;
    Duration::try_from_secs_f64(count.replace(',', ".").parse::<f64>().ok()? * days * 86_400.0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_and_weeks_may_have_fractions() {
        let hours = |text: &str| IsoDuration(text.into()).get().map(|time| time.as_secs() / 3600);
        assert_eq!(["P0.5D", "P0,5W", "P1W1D", "P1DT2H"].map(hours), [12, 84, 192, 26].map(Some));
        assert_eq!(["P1M", "P1e1D", "PD", "P-1D", "P400D"].map(hours), [None; 5]);
    }
}
