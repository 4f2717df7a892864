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
        let span = SpanParser::new().parse_span(&self.0).ok()?;
        let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        Duration::try_from(duration).ok().filter(|duration| *duration <= LONGEST)
    }

    pub(crate) fn check(&self, path: FieldPath, report: &mut Report) {
        if self.get().is_none() {
            let expected = "an ISO 8601 duration from PT0S to P365D, such as PT0.5S or PT10M";
            report.error(path, format!("expected {expected}, found {:?}", self.0));
        }
    }
}
