use leat_event::Value;

/// The error types of the specification.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Parse,
    Math,
    Cast,
    MissingAttribute,
    MissingFunction,
    FunctionEvaluation,
}

/// Why an expression does not compile.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message} at character {}", .at + 1)]
pub struct SyntaxError {
    pub kind: ErrorKind,
    pub(super) message: String,
    pub(super) at: usize,
}

impl SyntaxError {
    pub(super) fn new(at: usize, message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Parse, message: message.into(), at }
    }
}

/// A failed evaluation. CESQL is total, so even this has a value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Fault<'a> {
    pub kind: ErrorKind,
    pub value: Value<'a>,
    pub(super) cause: &'static str,
}
