use std::fmt;

/// Why some input is not a CloudEvent.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct InvalidEvent {
    /// The event's index in its batch, from zero.
    pub index: Option<usize>,
    pub attribute: Option<String>,
    pub cause: String,
}

impl InvalidEvent {
    pub(crate) fn new(cause: impl Into<String>) -> Self {
        Self { index: None, attribute: None, cause: cause.into() }
    }

    pub(crate) fn attribute(name: &str, cause: impl Into<String>) -> Self {
        Self { attribute: Some(excerpt(name)), ..Self::new(cause) }
    }
}

impl fmt::Display for InvalidEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(index) = self.index {
            write!(f, "event at index {index} of the batch: ")?;
        }
        if let Some(attribute) = &self.attribute {
            write!(f, "attribute {attribute:?} ")?;
        }
        f.write_str(&self.cause)
    }
}

/// Enough of a sender's text to recognise it in a message.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(80).collect()
}
