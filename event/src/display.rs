//! Formats events for a terminal.

use std::fmt::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::Event;

/// Shows someone else's text on one line, with whatever could steer a terminal escaped.
pub struct Printable<'a>(pub &'a str);

impl Printable<'_> {
    /// Whether `c` is escaped: control characters are, and so are those that reorder text.
    pub fn escapes(c: char) -> bool {
        c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
}

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.0.chars() {
            if Self::escapes(c) {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

/// One indented line for each attribute, then the data.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in self.attributes() {
            writeln!(f, "  {name}: {}", Printable(&value.into_text()))?;
        }
        let Some(data) = self.data() else { return Ok(()) };
        match str::from_utf8(data) {
            Ok(text) => {
                writeln!(f, "  data:")?;
                text.lines().try_for_each(|line| writeln!(f, "    {}", Printable(line)))
            }
            Err(_) => writeln!(f, "  data_base64: {}", BASE64_STANDARD.encode(data)),
        }
    }
}
