//! Notices when one of a route's targets gets another address.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::Target;

/// The last address that a target was known to have.
#[derive(Debug, Clone, Default)]
pub(crate) struct Address {
    /// The address is `None` while the route has no such target.
    text: Option<String>,
    retired: CancellationToken,
}

impl Address {
    /// Returns the address that follows this one when the route changes to `target`. A target that
    /// is unresolved for the moment keeps its address: it may come back unchanged, so the attempts
    /// under way are not repeated.
    pub fn then(&self, target: Option<&dyn Target>) -> Self {
        let text = target.map(|target| target.address());
        if text == self.text.as_deref() || (text == Some("") && self.text.is_some()) {
            return self.clone();
        }
        Self { text: text.map(str::to_owned), retired: CancellationToken::new() }
    }

    pub fn retire(&self) {
        self.retired.cancel();
    }

    pub fn is_retired(&self) -> bool {
        self.retired.is_cancelled()
    }

    /// Runs an attempt, but gives it up `grace` after its address is retired, since the old address
    /// may hang. An attempt at a channel always runs to its end, or the event could enter both the
    /// old and the new channel.
    pub async fn unless_moved<T>(
        &self,
        target: &dyn Target,
        grace: Duration,
        attempt: impl Future<Output = T>,
    ) -> Option<T> {
        let given_up = async {
            self.retired.cancelled().await;
            if !grace.is_zero() {
                // The timer is boxed, since it would otherwise enlarge the future of every
                // delivery.
                Box::pin(tokio::time::sleep(grace)).await;
            }
        };
        tokio::select! {
            biased;
            outcome = attempt => Some(outcome),
            () = given_up, if !target.is_channel() => None,
        }
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}
