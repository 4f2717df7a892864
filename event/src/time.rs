//! The `time` attribute, which senders write in more forms than RFC 3339 allows.

use jiff::Timestamp;

/// jiff checks the values, but it also reads ISO 8601 forms that RFC 3339 leaves out.
pub(crate) fn is_rfc3339(text: &str) -> bool {
    let shaped =
        matches!(
            text.as_bytes(),
            [_, _, _, _, b'-', _, _, b'-', _, _, b'T' | b't', _, _, b':', _, _, b':', _, _, ..]
        ) && matches!(text.as_bytes(), [.., b'Z' | b'z'] | [.., b'+' | b'-', _, _, b':', _, _]);
    // The decimals are removed, since RFC 3339 allows any number of them and jiff only nine.
    let whole_seconds = match text.split_once('.') {
        Some((start, rest)) if rest.starts_with(|c: char| c.is_ascii_digit()) => {
            &[start, rest.trim_start_matches(|c: char| c.is_ascii_digit())].concat()
        }
        _ => text,
    };
    shaped && jiff::fmt::temporal::Pieces::parse(whole_seconds).is_ok()
}

/// Rewrites a time that has one meaning but is not RFC 3339, such as Java's `12:00Z` or an HTTP
/// date. The official SDKs refuse an event with such a time, so it is not passed on as it came.
pub(crate) fn to_rfc3339(text: &str) -> Option<String> {
    let in_utc = ["GMT", "UTC"].iter().find_map(|zone| text.strip_suffix(zone));
    let iso = in_utc.map_or(text.to_owned(), |start| format!("{}Z", start.trim_end()));
    let time = iso.parse::<Timestamp>().ok();
    let time = time.or_else(|| Some(jiff::fmt::rfc2822::parse(text).ok()?.timestamp()))?;
    Some(time.to_string()).filter(|text| is_rfc3339(text))
}
