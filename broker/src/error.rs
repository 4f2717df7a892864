use leat_channel::LogError;

/// Why a subscriber could not be added or changed.
#[derive(Debug, thiserror::Error)]
pub enum SubscribeError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("the backlog already spans {0} earlier filters; this one applies once it has drained")]
    TooManyFilters(usize),
}
