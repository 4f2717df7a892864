//! Percent-encoding of attribute headers. Most SDKs neither encode nor decode, so Leat escapes
//! only what would not otherwise survive.

use std::borrow::Cow;
use std::iter::once;

use percent_encoding::{percent_decode_str, percent_encode_byte};

/// Whether the bytes are printable ASCII that means the same as text and in a header.
pub(crate) fn is_plain(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| matches!(byte, b'&'..=b'~'))
}

/// Converts bytes to text. Those that are not UTF-8 become percent escapes, so that values which
/// differ stay different.
pub fn to_text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map(Cow::Borrowed).unwrap_or_else(|_| {
        let parts = bytes.utf8_chunks().flat_map(|chunk| {
            once(chunk.valid()).chain(chunk.invalid().iter().map(|byte| percent_encode_byte(*byte)))
        });
        Cow::Owned(parts.collect())
    })
}

/// Returns the content of a value that is one quoted string, as the HTTP binding asks of a receiver.
/// Any other value stays as it is.
pub(crate) fn unquote(text: Cow<'_, str>) -> Cow<'_, str> {
    content_of_quoted(&text).map_or(text, Cow::Owned)
}

fn content_of_quoted(text: &str) -> Option<String> {
    let (mut chars, mut content) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match chars.next()? {
            '"' => return chars.as_str().is_empty().then_some(content),
            '\\' => content.push(chars.next()?),
            other => content.push(other),
        }
    }
}

/// Decodes once. A stray `%` is kept, and so is text whose escapes do not spell UTF-8.
pub(crate) fn decode(text: Cow<'_, str>) -> Cow<'_, str> {
    if !text.contains('%') {
        return text;
    }
    match percent_decode_str(&text).decode_utf8() {
        Ok(Cow::Owned(decoded)) => Cow::Owned(decoded),
        _ => text,
    }
}

/// Escapes `text` for use in a header. In `verbatim` text, existing escapes are left as they are.
pub(crate) fn encode(text: &[u8], verbatim: bool) -> Cow<'_, [u8]> {
    let needs_escape = |at: usize| match text[at] {
        b'%' if !verbatim => {
            text.get(at + 1..at + 3).is_some_and(|next| next.iter().all(u8::is_ascii_hexdigit))
        }
        // A receiver would take the quotes off.
        b'"' => at == 0 && str::from_utf8(text).ok().and_then(content_of_quoted).is_some(),
        // HTTP strips spaces from both ends of a value.
        b' ' => at == 0 || at + 1 == text.len(),
        byte => !byte.is_ascii_graphic(),
    };
    if !(0..text.len()).any(needs_escape) {
        return Cow::Borrowed(text);
    }
    let mut out = Vec::with_capacity(text.len() + 16);
    for (at, &byte) in text.iter().enumerate() {
        if needs_escape(at) {
            out.extend_from_slice(percent_encode_byte(byte).as_bytes());
        } else {
            out.push(byte);
        }
    }
    Cow::Owned(out)
}
