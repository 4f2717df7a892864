//! The Lease whose holder runs the controller. No clock is compared with another: a Lease has expired once this
//! replica has seen it unchanged for its whole duration.

use std::time::Duration;

use async_trait::async_trait;
use leat_platform::{Lease, LeaseError, LeaseState};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::api::{Api, ApiError};
use crate::collection::{Collection, annotate, annotation, meta};

pub(crate) const DURATION: Duration = Duration::from_secs(15);
/// A replica stops relying on a Lease this long after it last renewed it, which is before any other takes it over.
pub(crate) const TRUSTED_FOR: Duration = Duration::from_secs(10);
pub(crate) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const NAME: &str = "leat";
const NOTE: &str = "cluster.leat.dev/note";

#[derive(Debug)]
pub(crate) struct LeaderLease {
    api: Api,
    identity: String,
    is_leader: watch::Sender<bool>,
    /// When the last successful renewal began, and the note that came with the Lease.
    held: Option<(Instant, Option<String>)>,
    /// The version of another's Lease, and since when it has been that.
    observed: Option<(String, Instant)>,
    error: Option<ApiError>,
    next_attempt: Instant,
}

pub(crate) fn leases(api: &Api) -> Collection {
    Collection::new("coordination.k8s.io/v1", "leases", Some(api.namespace()))
}

/// The spec of a Lease that has just been renewed.
pub(crate) fn renewed_by(holder: &str) -> Value {
    json!({"holderIdentity": holder, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": format!("{:.6}", jiff::Timestamp::now())})
}

/// Lets the Lease pass on at once, if that replica holds it.
pub(crate) async fn release(api: &Api, identity: &str) {
    let give_up = |lease: &mut Value| {
        if lease["spec"]["holderIdentity"] == identity {
            lease["spec"]["holderIdentity"] = "".into();
        }
        Ok::<_, ApiError>(())
    };
    let _ = timeout(ATTEMPT_TIMEOUT, api.update(&leases(api).path_of(NAME), give_up)).await;
}

impl LeaderLease {
    pub fn new(api: Api, identity: String, is_leader: watch::Sender<bool>) -> Self {
        Self {
            api,
            identity,
            is_leader,
            held: None,
            observed: None,
            error: None,
            next_attempt: Instant::now(),
        }
    }

    fn state(&self) -> LeaseState {
        match (&self.held, &self.error) {
            (Some((renewed, note)), _) if renewed.elapsed() < TRUSTED_FOR => {
                LeaseState::Held { note: note.clone() }
            }
            (_, Some(error)) => LeaseState::Unknown(LeaseError::Unavailable(error.to_string())),
            _ => LeaseState::Standby,
        }
    }

    /// Renews or takes the Lease, unless another replica holds it.
    async fn attempt(&mut self, note: Option<&str>) -> Result<(), ApiError> {
        let (began, leases) = (Instant::now(), leases(&self.api));
        let present = self.api.get(&leases.path_of(NAME)).await?;
        let mut lease = present.clone().unwrap_or(json!({"metadata": {"name": NAME}}));
        let (holder, version) = (
            lease["spec"]["holderIdentity"].as_str().unwrap_or_default(),
            meta(&lease, "resourceVersion"),
        );
        if !holder.is_empty() && holder != self.identity {
            self.held = None;
            self.observed.take_if(|(seen, _)| seen != version);
            if self.observed.get_or_insert((version.to_owned(), Instant::now())).1.elapsed()
                < DURATION
            {
                return Ok(());
            }
        }
        let left = annotation(&lease, NOTE).map(str::to_owned);
        annotate(&mut lease, NOTE, note.or(left.as_deref()));
        lease["spec"] = renewed_by(&self.identity);
        match present {
            Some(_) => self.api.replace(&leases.path_of(NAME), &lease).await?,
            None => self.api.create(&leases.path(), &lease).await?,
        };
        self.held = Some((began, self.held.take().map_or(left, |(_, came_with)| came_with)));
        Ok(())
    }
}

#[async_trait]
impl Lease for LeaderLease {
    async fn renew(&mut self, wait: Duration) -> LeaseState {
        let (deadline, before) = (Instant::now() + wait, self.state());
        loop {
            if Instant::now() >= self.next_attempt {
                let attempt = timeout(ATTEMPT_TIMEOUT, self.attempt(None)).await;
                self.error = attempt
                    .unwrap_or(Err(ApiError::Unreachable("it does not answer".into())))
                    .err();
                let is_renewed = self.held.is_some() && self.error.is_none();
                self.next_attempt =
                    Instant::now() + if is_renewed { RENEWAL_INTERVAL } else { POLL_INTERVAL };
            }
            let state = self.state();
            let leads = matches!(state, LeaseState::Held { .. });
            if self.is_leader.send_if_modified(|led| std::mem::replace(led, leads) != leads) {
                tracing::info!(
                    "this replica {} the Lease",
                    if leads { "holds" } else { "no longer holds" }
                );
            }
            if state != before || Instant::now() >= deadline {
                return state;
            }
            sleep_until(self.next_attempt.min(deadline)).await;
        }
    }

    async fn save_note(&mut self, note: String) -> Result<(), LeaseError> {
        self.held.as_ref().ok_or(LeaseError::NotHeld)?;
        self.attempt(Some(&note))
            .await
            .map_err(|error| LeaseError::Unavailable(error.to_string()))?;
        self.held.as_ref().map(drop).ok_or(LeaseError::NotHeld)
    }
}

impl Drop for LeaderLease {
    fn drop(&mut self) {
        self.is_leader.send_replace(false);
        if let (Some(_), Ok(runtime)) = (&self.held, tokio::runtime::Handle::try_current()) {
            let (api, identity) = (self.api.clone(), self.identity.clone());
            runtime.spawn(async move { release(&api, &identity).await });
        }
    }
}
