use leat_resources::{InvalidValue, Key};

/// Why a resource cannot be planned. Each goes away only when some resource changes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    /// A Secret or a ConfigMap that the resource needs is missing.
    #[error("{0} does not exist; create it")]
    Missing(Key),
    /// A destination is missing, which holds events back but loses none.
    #[error("{0} does not exist; events wait until it does")]
    MissingDestination(Key),
    /// The resources contradict each other, or one lacks something.
    #[error("{0}")]
    Invalid(String),
}

impl From<String> for PlanError {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

impl From<&str> for PlanError {
    fn from(message: &str) -> Self {
        Self::Invalid(message.to_owned())
    }
}

impl From<InvalidValue> for PlanError {
    fn from(error: InvalidValue) -> Self {
        Self::Invalid(error.0)
    }
}
