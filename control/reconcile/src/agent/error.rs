use leat_broker::SubscribeError;
use leat_channel::LogError;
use leat_plan::PlanError;

/// Why a channel could not be opened or subscribed to.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApplyError {
    #[error(transparent)]
    Plan(#[from] PlanError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
}
