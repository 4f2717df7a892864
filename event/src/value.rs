use std::borrow::Cow;

/// An attribute's value as filters and the JSON format see it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value<'a> {
    String(Cow<'a, str>),
    Boolean(bool),
    Integer(i32),
}

impl<'a> Value<'a> {
    /// The canonical string of the CloudEvents type system.
    pub fn into_text(self) -> Cow<'a, str> {
        match self {
            Self::String(text) => text,
            Self::Boolean(true) => "true".into(),
            Self::Boolean(false) => "false".into(),
            Self::Integer(number) => number.to_string().into(),
        }
    }
}
