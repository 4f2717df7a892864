/// A text does not have the form that its place requires. The message says what was expected, and
/// the caller adds where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub String);

impl InvalidValue {
    pub(crate) fn expected(what: &str, found: &str) -> Self {
        Self(format!("expected {what}, found {found:?}"))
    }
}

impl From<InvalidValue> for String {
    fn from(error: InvalidValue) -> Self {
        error.0
    }
}
