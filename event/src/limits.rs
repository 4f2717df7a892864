//! How many attributes an event may have, and how large.
//!
//! An event that Leat has accepted must be accepted again, by any Leat and in any encoding. So the
//! measure is the same in every encoding, and it leaves out what Leat adds.

use crate::InvalidEvent;
use crate::field::{Fields, Form};

/// The most attributes and trace headers in one event.
pub const MAX_ATTRIBUTES: usize = 256;
/// The most bytes in the names and values of one event's attributes and trace headers.
pub const MAX_ATTRIBUTE_BYTES: usize = 60 * 1024;
/// The most fields that any decoder reads. It is more than Leat ever stores.
pub(crate) const MAX_FIELDS: usize = 4 * MAX_ATTRIBUTES;

/// An extension that doubles the limits. Leat sends it with an event that `ceOverrides`, or the
/// trace headers that a reply inherits, have taken past them, since those additions cannot be
/// recognised by name.
pub(crate) const EXTENDED: &str = "leatextended";

/// The attributes that Leat sets, which do not count towards the limits. The first two are added
/// when one encoding has to state what another implies.
const ADDED: [&str; 8] = [
    "datacontenttype",
    "datacontentencoding",
    "knativearrivaltime",
    "knativekafkapartition",
    "knativekafkaoffset",
    "knativeerrordest",
    "knativeerrorcode",
    "knativeerrordata",
];
/// A sender may set those attributes too, so each is exempt only up to this size.
const ADDED_BYTES: usize = 2 * 1024;
/// A packed field has a head of four bytes, and a name.
pub(crate) const SMALLEST_FIELD: usize = 5;

/// Names the limit that `count` fields of that many `bytes` exceed, if any.
pub(crate) fn exceeded(count: usize, bytes: usize) -> Option<String> {
    if count > MAX_ATTRIBUTES {
        Some(format!("{MAX_ATTRIBUTES} attributes"))
    } else {
        (bytes > MAX_ATTRIBUTE_BYTES).then(|| format!("{MAX_ATTRIBUTE_BYTES} bytes of attributes"))
    }
}

pub(crate) fn refusal(name: &str, limit: &str) -> InvalidEvent {
    let cause = format!("passes the limit of {limit}; move such content into the data");
    InvalidEvent::attribute(name, cause)
}

/// Checks the fields against the limits. The error names the first field that does not fit.
pub(crate) fn check(fields: Fields<'_>, is_extended: bool) -> Result<(), InvalidEvent> {
    let factor = if is_extended { 2 } else { 1 };
    let (mut count, mut bytes, mut has_trace) = (0_usize, 0, false);
    for field in fields {
        let (name, size) = (field.name(), unescaped_len(field.value().into_text().as_bytes()));
        let (is_added, size) = match field.form {
            Form::Context => {
                let is_first = name == "traceparent" && !std::mem::replace(&mut has_trace, true);
                (is_first, field.bytes.len())
            }
            _ => (ADDED.contains(&name), size),
        };
        count += usize::from(!is_added);
        bytes += if is_added { size.saturating_sub(ADDED_BYTES) } else { name.len() + size };
        if let Some(limit) = exceeded(count.div_ceil(factor), bytes.div_ceil(factor)) {
            return Err(refusal(name, &limit));
        }
    }
    Ok(())
}

/// The length of `text` with each percent escape counted as one byte, since an encoding may replace
/// a byte with its escape.
fn unescaped_len(text: &[u8]) -> usize {
    let is_escape =
        |window: &&[u8]| window[0] == b'%' && window[1..].iter().all(u8::is_ascii_hexdigit);
    text.len() - 2 * text.windows(3).filter(is_escape).count()
}
