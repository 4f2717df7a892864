use leat_cluster::WriteError;
use leat_platform::Stopped;
use leat_resources::{Key, Report, Severity};

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("{0} does not exist")]
    NotFound(Key),
    #[error("{0} already exists")]
    AlreadyExists(Key),
    #[error("{0} has been changed since it was read; read it again and repeat the change")]
    Conflict(Key),
    #[error(
        "{key} is invalid: {}",
        .report.of(Severity::Error).map(ToString::to_string).collect::<Vec<_>>().join("; ")
    )]
    Invalid { key: Key, report: Report },
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Storage(String),
}

impl From<Stopped> for StoreError {
    fn from(_: Stopped) -> Self {
        Self::Storage("the resource store is closed".into())
    }
}

impl From<StoreError> for WriteError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict(key) => Self::Conflict(key),
            StoreError::Storage(message) => Self::Unavailable(message),
            refusal => Self::Refused(refusal.to_string()),
        }
    }
}
