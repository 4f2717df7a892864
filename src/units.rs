//! Sizes, times and rates on the command line.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, Timestamp};

pub fn size(text: &str) -> Result<u64, String> {
    let bytes = parse_size::parse_size(text).ok().filter(|bytes| *bytes > 0);
    bytes.ok_or_else(|| "expected a size such as 512KiB, 4MiB or 10GiB".into())
}

/// Parses the largest body size. It is capped because an event must fit in a record, whose length
/// has 32 bits.
pub fn body_size(text: &str) -> Result<usize, String> {
    match size(text)? {
        bytes @ ..=0x4000_0000 => Ok(bytes as usize),
        _ => Err("may be 1GiB at most".into()),
    }
}

pub fn memory_budget(text: &str) -> Result<usize, String> {
    match size(text)? {
        ..0x100_0000 => Err("must be 16MiB at least".into()),
        bytes => Ok(bytes.try_into().unwrap_or(usize::MAX)),
    }
}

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

pub fn rate(text: &str) -> Result<String, String> {
    (leat_resources::settings::RATE_LIMIT.parse)(text)
        .map(|_| text.to_owned())
        .map_err(String::from)
}
