//! Lets only one replica redrive a subscriber of a shared channel. The claim is a text in the
//! channel's metadata, which its holder keeps changing. This is a stored format.
//!
//! A lease would not do, since a replica that joins can be given a lease that another still uses.

use std::sync::Arc;
use std::time::Duration;

use leat_channel::{Log, LogError};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

const RENEWAL: Duration = Duration::from_secs(1);
/// A claim that has not changed for this long is that of a replica that has died.
const SILENCE: Duration = Duration::from_secs(10);
/// Of two replicas that claim at once, both have written within this time, and the later one wins.
const SETTLING: Duration = Duration::from_millis(500);

pub(crate) struct RedriveClaim {
    log: Arc<dyn Log>,
    key: String,
    holder: String,
}

impl RedriveClaim {
    /// Returns `None` if another replica is redriving the subscriber.
    pub async fn take(log: Arc<dyn Log>, subscriber: &str) -> Result<Option<Self>, LogError> {
        let claim =
            Self { log, key: format!("redrive {subscriber}"), holder: Uuid::new_v4().to_string() };
        let (first, since) = (claim.log.metadata(&claim.key).await?, Instant::now());
        while first.is_some() && since.elapsed() < SILENCE {
            sleep(RENEWAL / 2).await;
            match claim.log.metadata(&claim.key).await? {
                None => break,
                now if now != first => return Ok(None),
                _ => {}
            }
        }
        claim.write(0).await?;
        sleep(SETTLING).await;
        Ok(claim.is_held().await?.then_some(claim))
    }

    /// Renews the claim, and returns if another replica has taken it over.
    pub async fn keep(&self) {
        for count in 1.. {
            match self.is_held().await {
                Ok(false) => return,
                // While the server is away no other replica can claim either.
                Ok(true) => _ = self.write(count).await,
                Err(_) => {}
            }
            sleep(RENEWAL).await;
        }
    }

    /// A claim that cannot be removed lapses by itself.
    pub async fn release(self) {
        if self.is_held().await == Ok(true) {
            let _ = self.log.save_metadata(&self.key, None).await;
        }
    }

    async fn is_held(&self) -> Result<bool, LogError> {
        Ok(self.log.metadata(&self.key).await?.is_some_and(|text| text.starts_with(&self.holder)))
    }

    async fn write(&self, count: u64) -> Result<(), LogError> {
        self.log.save_metadata(&self.key, Some(format!("{} {count}", self.holder))).await
    }
}
