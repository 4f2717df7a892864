//! Notices when one of a route's targets gets another address.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::Target;

/// The last address that a target was known to have.
#[derive(Debug, Clone, Default)]
pub(crate) struct Address {
    /// `None` while the route has no such target.
    text: Option<String>,
    left: CancellationToken,
}

impl Address {
    /// The address in a route that has `target`. One that is unresolved for the moment may come back
    /// as it was, so the attempts under way are not repeated for it.
    pub fn then(&self, target: Option<&dyn Target>) -> Self {
        let text = target.map(|target| target.address());
        if text == self.text.as_deref() || (text == Some("") && self.text.is_some()) {
            return self.clone();
        }
        Self { text: text.map(str::to_owned), left: CancellationToken::new() }
    }

    pub fn leave(&self) {
        self.left.cancel();
    }

    pub fn is_left(&self) -> bool {
        self.left.is_cancelled()
    }

    /// Gives up an attempt `grace` after its address is left, since that one may hang. An attempt
    /// at a channel is seen through, or the event could enter both the old and the new one.
    pub async fn unless_moved<T>(
        &self,
        target: &dyn Target,
        grace: Duration,
        attempt: impl Future<Output = T>,
    ) -> Option<T> {
        let given_up = async {
            self.left.cancelled().await;
            if !grace.is_zero() {
                // Boxed, since every delivery would otherwise carry this timer.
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
