//! How many attributes an event may have, and how large.
//!
//! An event that Leat has accepted must be accepted again, by any Leat and in any encoding. So the
//! measure is the same in every encoding, and it leaves out what Leat adds.

use crate::field::{Fields, Form};
use crate::{Event, InvalidEvent};

/// The most attributes and trace headers in one event.
pub const MAX_ATTRIBUTES: usize = 256;
/// The most bytes in the names and values of one event's attributes and trace headers.
pub const MAX_ATTRIBUTE_BYTES: usize = 60 * 1024;
/// The most that any decoder looks at. It is more than Leat ever stores.
pub(crate) const MAX_FIELDS: usize = 4 * MAX_ATTRIBUTES;

/// `ceOverrides`, and the trace headers that a reply inherits, cannot be told by their names. Where
/// they take an event past the limits, it leaves with this extension, which doubles the limits.
pub(crate) const EXTENDED: &str = "leatextended";

/// The attributes that Leat sets. The first two are how an encoding says what another implies.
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
/// A sender may set those too, so each is free only up to this size.
const ADDED_BYTES: usize = 2 * 1024;
/// A packed field has a head of four bytes, and a name.
const SMALLEST_FIELD: usize = 5;

/// Names the limit that `count` fields of that many `bytes` pass, if any.
pub(crate) fn passed(count: usize, bytes: usize) -> Option<String> {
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

/// A refusal names the first field for which there is no room.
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
        if let Some(limit) = passed(count.div_ceil(factor), bytes.div_ceil(factor)) {
            return Err(refusal(name, &limit));
        }
    }
    Ok(())
}

/// An escape counts as the byte that it stands for, since an encoding may put one in its place.
fn unescaped_len(text: &[u8]) -> usize {
    let is_escape = |own: &&[u8]| own[0] == b'%' && own[1..].iter().all(u8::is_ascii_hexdigit);
    text.len() - 2 * text.windows(3).filter(is_escape).count()
}

impl Event {
    /// Whether its attributes are too short to come near any limit, which spares measuring them.
    pub(crate) fn has_few_attributes(&self) -> bool {
        self.fields.len() <= MAX_ATTRIBUTES * SMALLEST_FIELD
    }

    /// Whether it needs [`EXTENDED`] to be accepted.
    pub(crate) fn is_extended(&self) -> bool {
        !self.has_few_attributes() && check(self.fields(), false).is_err()
    }
}
