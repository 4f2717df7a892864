//! The replicas. Each has a Lease of its own, in which it says how far it has applied the resources.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::TryStreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::api::{Api, ApiError, Observed, Retries};
use crate::collection::{Collection, annotation, meta};
use crate::leader::{ATTEMPT_TIMEOUT, DURATION, TRUSTED_FOR, leases, renewed_by};
use crate::mirror::Mirror;
use crate::tracking::Progress;
use leat_resources::Key;

/// The value says whether the replica keeps its events to itself: `local` or `shared`.
const LABEL: &str = "cluster.leat.dev/replica";
const PROGRESS: &str = "cluster.leat.dev/progress";
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
/// A Lease that is this old by its own clock is not watched for a whole duration first, and the leader deletes it.
const LONG_DEAD: Duration = Duration::from_secs(300);
/// Under a burst of changes, the progress is written no more often than this.
const PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Members {
    api: Api,
    mirror: Mirror,
    /// The name of this replica's Lease.
    name: String,
    identity: String,
    is_local: bool,
    state: Mutex<State>,
    pub changed: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    others: BTreeMap<String, Member>,
    /// Since when the watch has been unbroken. No Lease expires while that cannot be seen.
    watched_since: Option<Instant>,
    renewed: Option<Instant>,
    error: Option<ApiError>,
}

#[derive(Clone)]
struct Member {
    identity: String,
    is_local: bool,

    renew_time: Option<Timestamp>,
    heard: Instant,
    /// Whether it has been seen to renew its Lease.
    has_moved: bool,
    progress: Progress,
}

impl Member {
    fn is_alive(&self, watched_since: Option<Instant>) -> bool {
        let is_stale = self.renew_time.is_none_or(|time| time + LONG_DEAD < Timestamp::now());
        (self.has_moved || !is_stale)
            && watched_since.is_none_or(|since| self.heard.max(since).elapsed() < DURATION)
    }
}

impl Members {
    pub fn new(api: Api, mirror: Mirror, (id, identity): (&str, String), is_local: bool) -> Self {
        Self {
            api,
            mirror,
            name: format!("leat-{id}"),
            identity,
            is_local,
            state: Mutex::default(),
            changed: watch::Sender::new(()),
        }
    }

    /// Whether the others are sure to count this replica in.
    pub fn is_member(&self) -> bool {
        self.state.lock().renewed.is_some_and(|renewed| renewed.elapsed() < TRUSTED_FOR)
    }

    pub fn error(&self) -> Option<ApiError> {
        self.state.lock().error.clone()
    }

    pub fn laggard(&self, key: &Key) -> Option<String> {
        let (state, tracking) = (self.state.lock(), self.mirror.tracking.lock());
        let mut alive = state.others.values().filter(|member| member.is_alive(state.watched_since));
        alive
            .find(|member| !tracking.is_applied(key, &member.progress))
            .map(|member| member.identity.clone())
    }

    /// Returns another replica, if either it or this one keeps its events to itself. This waits until each Lease
    /// has been renewed or has expired, since it may be that of a predecessor that was killed.
    pub async fn rival(&self) -> Option<String> {
        loop {
            let rivals = {
                let state = self.state.lock();

                let is_rival = |member: &&Member| {
                    (self.is_local || member.is_local) && member.is_alive(state.watched_since)
                };
                state.watched_since?;
                Vec::from_iter(state.others.values().filter(is_rival).cloned())
            };
            match rivals.iter().find(|rival| rival.has_moved) {
                None if !rivals.is_empty() => sleep(Duration::from_millis(100)).await,
                found => return found.map(|rival| rival.identity.clone()),
            }
        }
    }

    pub async fn renew(&self) {
        let (began, leases) = (Instant::now(), leases(&self.api));
        let mut lease = json!({
            "metadata": {"name": self.name, "labels": {LABEL: if self.is_local { "local" } else { "shared" }}},
            "spec": renewed_by(&self.identity),
        });
        if let Some(progress) = self.mirror.tracking.lock().progress() {
            lease["metadata"]["annotations"][PROGRESS] = json!(progress).to_string().into();
        }
        let write = async {
            match self.api.patch(&leases.path_of(&self.name), &lease).await {
                Err(error) if error.code() == 404 => self.api.create(&leases.path(), &lease).await,
                other => other,
            }
        };
        let written = timeout(ATTEMPT_TIMEOUT, write)
            .await
            .unwrap_or(Err(ApiError::Unreachable("it does not answer".into())));
        let mut state = self.state.lock();
        state.renewed = written.as_ref().map_or(state.renewed, |_| Some(began));
        state.error = written.err();
    }

    /// A replica that is alone need not hurry to write its progress.
    pub async fn keep_renewing(&self, is_leader: watch::Receiver<bool>) {
        let mut progressed = self.mirror.progressed.subscribe();
        loop {
            let pause =
                if self.error().is_some() { RENEWAL_INTERVAL / 6 } else { RENEWAL_INTERVAL };
            let is_wanted = async {
                while progressed.changed().await.is_ok() && self.state.lock().others.is_empty() {}
            };
            let _ = timeout(pause, is_wanted).await;
            self.renew().await;
            if *is_leader.borrow() {
                self.delete_dead().await;
            }
            sleep(PAUSE).await;
        }
    }

    pub async fn keep_watching(&self) {
        let mut retries = Retries::default();
        loop {
            let Err(error) = self.watch().await;
            if self.state.lock().watched_since.take().is_some() {
                retries = Retries::default();
            }
            retries.wait_after(&error).await;
        }
    }

    pub async fn is_watching(&self) {
        let _ =
            self.changed.subscribe().wait_for(|()| self.state.lock().watched_since.is_some()).await;
    }

    pub async fn leave(&self) {
        let _ = timeout(
            ATTEMPT_TIMEOUT,
            self.api.delete(&leases(&self.api).path_of(&self.name), &json!({})),
        )
        .await;
    }

    async fn watch(&self) -> Result<std::convert::Infallible, ApiError> {
        let collection = Collection { selector: LABEL.into(), ..leases(&self.api) };
        let (mut pages, mut all) = (self.api.pages(&collection), Vec::new());
        while let Some(page) = pages.next().await? {
            all.extend(page);
        }
        self.state
            .lock()
            .others
            .retain(|name, _| all.iter().any(|lease| meta(lease, "name") == name));
        all.iter().for_each(|lease| self.hear(lease));
        self.state.lock().watched_since = Some(Instant::now());
        let mut version = pages.version;
        loop {
            self.changed.send_replace(());
            let mut changes = self.api.watch(&collection, &version).await?;
            // This replica's own renewals come back too, so a silent watch is a broken one.
            while let Some(observed) = timeout(TRUSTED_FOR, changes.try_next())
                .await
                .map_err(|_| ApiError::Expired("it is silent".into()))??
            {
                observed.version().clone_into(&mut version);
                match observed {
                    Observed::Added(lease) | Observed::Modified(lease) => self.hear(&lease),
                    Observed::Deleted(lease) => {
                        drop(self.state.lock().others.remove(meta(&lease, "name")))
                    }
                    Observed::Nothing(_) => {}
                }
                self.changed.send_replace(());
            }
            sleep(PAUSE).await;
        }
    }

    fn hear(&self, lease: &Value) {
        let (name, spec, mut state) = (meta(lease, "name"), &lease["spec"], self.state.lock());
        let renew_time = spec["renewTime"].as_str().and_then(|time| time.parse().ok());
        let earlier = state.others.get(name);
        if name == self.name || earlier.is_some_and(|earlier| earlier.renew_time == renew_time) {
            return;
        }
        let member = Member {
            identity: spec["holderIdentity"].as_str().unwrap_or(name).to_owned(),
            is_local: lease["metadata"]["labels"][LABEL] == "local",
            renew_time,
            heard: Instant::now(),
            has_moved: earlier.is_some(),
            progress: annotation(lease, PROGRESS)
                .and_then(|json| serde_json::from_str(json).ok())
                .unwrap_or_default(),
        };
        state.others.insert(name.to_owned(), member);
    }

    async fn delete_dead(&self) {
        let dead = {
            let state = self.state.lock();
            let is_dead = |member: &Member| {
                state
                    .watched_since
                    .is_some_and(|since| member.heard.max(since).elapsed() > LONG_DEAD)
            };
            state.others.iter().find(|(_, member)| is_dead(member)).map(|(name, _)| name.clone())
        };
        if let Some(name) = dead {
            let _ = timeout(
                ATTEMPT_TIMEOUT,
                self.api.delete(&leases(&self.api).path_of(&name), &json!({})),
            )
            .await;
        }
    }
}
