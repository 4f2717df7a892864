//! Durations and moments as people write them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};
use serde::{Deserialize, Deserializer, de};

pub fn duration(text: &str) -> Result<Duration, String> {
    let signed =
        text.parse().and_then(|span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let duration = signed.ok().and_then(|signed| signed.try_into().ok());
    duration.ok_or_else(|| "expected a duration such as 0s, 250ms, 24h or 7d".into())
}

/// Parses a timestamp, or an age such as `10m` that is counted back from now.
pub fn moment(text: &str) -> Result<Timestamp, String> {
    let ago = || Timestamp::now().checked_sub(duration(text).ok()?).ok();
    text.parse()
        .ok()
        .or_else(ago)
        .ok_or_else(|| "expected an age such as 10m, or a time such as 2030-01-31T12:00:00Z".into())
}

/// Reads a [`moment`] or null, for `#[serde(deserialize_with)]`.
pub fn optional_moment<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    Option::<String>::deserialize(from)?
        .map(|text| moment(&text).map_err(de::Error::custom))
        .transpose()
}
