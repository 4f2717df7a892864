//! Redrive and replay. A redrive's request is stored in `redrives/` in the data folder until the
//! redrive ends, so that it can resume after a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::inspect::{DeadLetterScan, Incarnation, Scan};
use leat_broker::repair::Repair;
use leat_channel::{Health, Log};
use leat_dispatcher::Subscriber;
use leat_platform::files::{create_private_dir, remove_durably, replace_private};
use leat_platform::unblock;
use leat_resources::settings::RATE_LIMIT;
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;
use uuid::Uuid;

use crate::jobs::{self, Job};
use crate::open_channels::OpenChannel;
use crate::redrive_claim::RedriveClaim;
use crate::reporter::PROGRESS_INTERVAL;
use crate::terms::Terms;
use crate::views::merged;
use crate::{Operations, Outcome, Reporter, dead_letters, mending};

/// How often a resumed redrive looks for its subscriber. After a start, a subscriber on Kafka may
/// take a while to appear.
const RESUME_TRIES: usize = 600;
const RESUME_PAUSE: Duration = Duration::from_secs(1);
const CLAIM_PAUSE: Duration = Duration::from_secs(2);
/// How long the attempts in flight may go on after a repair is stopped. The limit keeps a sink that
/// hangs from prolonging the repair.
const STOPPING_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ReplayRequest {
    namespace: Option<String>,
    subscriber: String,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    since: Option<Timestamp>,
    #[serde(default, deserialize_with = "leat_platform::time::optional_moment")]
    until: Option<Timestamp>,
    #[serde(default)]
    select: Terms,
    #[serde(default)]
    missed: bool,
    #[serde(default)]
    detach: bool,
    rate: Option<String>,
    #[serde(default)]
    dry_run: bool,
}

impl Operations {
    pub(crate) async fn replay(&self, request: ReplayRequest, reporter: &Reporter) -> Outcome {
        let (open_channel, to) = self
            .subscriber(request.namespace.as_deref().unwrap_or("default"), &request.subscriber)?;
        if to.route().controls.is_paused && !request.dry_run {
            return Err(format!("{} is paused; see `leat resume`", request.subscriber).into());
        }
        if request.since.is_none() && request.select.is_empty() && !request.missed {
            return Err("say what to replay, with --since, --id, a filter or --missed".into());
        }
        let repair = Arc::new(Repair {
            query: request.select.query()?,
            wants_missed: request.missed,
            ..self.prepare(request.rate.as_deref(), request.dry_run, request.detach, reporter)?
        });
        let (log, until) =
            (open_channel.channel.log(), request.until.unwrap_or_else(Timestamp::now));
        let scan = Scan::new(log.clone(), request.since, request.until).await?;
        let (total, first) =
            (scan.left(), Scan::new(log.clone(), None, None).await?.first().await?);
        let job = (Job::Replay, &*open_channel.key.namespace, &*request.subscriber);
        let listed =
            (!request.dry_run).then(|| self.repairs.list(job, &repair, total)).transpose()?;
        if request.detach {
            reporter.item(json!({"started": true})).await;
        }
        let work = async {
            repair.replay(&open_channel.channel, &to, scan).await?;
            match repair.expired.get() {
                0 => Ok(()),
                expired => Err(format!("it delivered {} event(s), but up to {expired} others expired before it came to them; replay faster, or keep events for longer", repair.delivered.get()).into()),
            }
        };
        let outcome = self.watch(&repair, (&open_channel, &to), total, reporter, work).await;
        if let Some(listed) = listed {
            listed.end(&outcome);
        }
        let undecided = repair.unknown.get() + repair.query.unjudged.get();
        Ok(merged(outcome?, json!({"oldest": first, "until": until, "undecided": undecided})))
    }

    pub(crate) async fn redrive(
        &self,
        mut request: dead_letters::Request,
        reporter: &Reporter,
    ) -> Outcome {
        let name = request.subscriber.clone().ok_or("name a subscriber, such as trigger/orders")?;
        let namespace = request.namespace.get_or_insert("default".into()).clone();
        if request.cancel {
            return match self.cancel_redrive(&namespace, &name).await? {
                true => Ok(json!({})),
                false => Err(format!("{name} is not being redriven").into()),
            };
        }
        if self.flow_channels(&namespace, &name).is_some() {
            return Err(
                format!("redrive one part at a time; `leat dlq list {name}` names them").into()
            );
        }
        let (open_channel, to) = self.subscriber(&namespace, &name)?;
        if to.route().controls.is_paused && !request.dry_run {
            return Err(format!("{name} is paused; see `leat resume`").into());
        }
        let repair = Arc::new(Repair {
            mended: mending::parse(&request.mended)?,
            ..self.prepare(request.rate.as_deref(), request.dry_run, request.detach, reporter)?
        });
        let until = *request.select.until.get_or_insert_with(Timestamp::now);
        // A subscriber that was recreated on another channel still has dead letters in the old
        // channel.
        let (mut holders, mut total) = (Vec::new(), 0);
        for other in self.open_channels(Some(&namespace)) {
            if other.key == open_channel.key
                || (name == **to.id() && other.channel.health() == Health::Good)
            {
                let count = dead_letters::count(&**other.channel.log(), Some(to.id())).await?;
                total += count;
                if count > 0 {
                    holders.push((self.incarnation(&other.key, to.id()).await?, other.channel));
                }
            }
        }
        let letters = |incarnation: &Option<Arc<Incarnation>>, earlier: bool| {
            let all = DeadLetterScan::new(Some(to.id().clone()), request.select.clone());
            match incarnation {
                Some(present) => Some(all.of(present.clone(), earlier)),
                None => (!earlier).then_some(all),
            }
        };
        let scans = holders.iter().filter_map(|(incarnation, channel)| {
            Some((letters(incarnation, request.earlier)?, &**channel.log()))
        });
        let scans = Vec::from_iter(scans);
        mending::check(&repair.mended, scans).await?;
        let work = async {
            for (incarnation, channel) in &holders {
                if let Some(letters) = letters(incarnation, request.earlier) {
                    repair.redrive(channel, &to, letters).await?;
                }
            }
            Ok(())
        };
        let work = async {
            let result = self.watch(&repair, (&open_channel, &to), total, reporter, work).await?;
            let mut left = 0;
            for (incarnation, channel) in holders.iter().filter(|_| !request.earlier) {
                let Some(mut earlier) = letters(incarnation, true) else { continue };
                while let Some(page) = earlier.next(&**channel.log()).await? {
                    left += page.len();
                }
            }
            Ok(merged(result, json!({"earlier": left, "until": until})))
        };
        if request.dry_run {
            return work.await;
        }

        let (listed, job) = (
            self.repairs.list((Job::Redrive, &namespace, &name), &repair, total)?,
            format!("{namespace}/{name}"),
        );
        let claim = claim(open_channel.channel.log(), to.id()).await?;
        let path = self.redrive_file(&namespace, &name);
        let (file, folder, json) =
            (path.clone(), self.redrive_folder(), json!(request).to_string());
        // The redrive runs even if its request cannot be stored, since it is a way to make room on
        // a full disk.
        if let Ok(Err(error)) = unblock(move || {
            create_private_dir(&folder).and(replace_private(&file, json.as_bytes()))
        })
        .await
        {
            tracing::warn!(subscriber = job, %error, "this redrive will not go on after a restart");
        }
        if request.detach {
            reporter.item(json!({"started": true})).await;
        }
        let outcome = match claim {
            None => work.await,
            Some(claim) => {
                let outcome = tokio::select! {
                    outcome = work => outcome,
                    () = claim.keep() => Err("another replica has taken this redrive over".into()),
                };
                claim.release().await;
                outcome
            }
        };
        // The request is kept only if the server's stop interrupted the redrive. A redrive that was
        // stopped before that has ended, and must not resume.
        if !self.stop.is_cancelled() || repair.abandoned.is_cancelled() {
            let _ = unblock(move || remove_durably(&path)).await;
        }
        listed.end(&outcome);
        outcome
    }

    /// Returns whether there was a redrive, once that has ended and no restart can resume it.
    pub(crate) async fn cancel_redrive(&self, namespace: &str, name: &str) -> Outcome<bool> {
        let was_running = self.repairs.abandon(Job::Redrive, namespace, name).await;
        let path = self.redrive_file(namespace, name);
        let was_due = unblock(move || remove_durably(&path)).await?.map_err(|error| {
            format!("it has stopped, but would go on after a restart: {error}; cancel it again")
        })?;
        Ok(was_running || was_due)
    }

    pub(crate) async fn resume_redrives(self: Arc<Self>) {
        let Ok(mut files) = tokio::fs::read_dir(self.redrive_folder()).await else { return };
        while let Ok(Some(file)) = files.next_entry().await {
            let (operations, path) = (self.clone(), file.path());
            tokio::spawn(async move {
                let json = tokio::fs::read(&path).await.unwrap_or_default();
                let resumed = async { operations.resume_redrive(super::parse(&json)?).await };
                match resumed.await.map_err(|error| error.to_string()) {
                    Ok(result) => tracing::info!(%result, "finished a redrive that was cut short"),
                    Err(_) if operations.stop.is_cancelled() => {}
                    Err(error) => {
                        tracing::warn!(
                            error,
                            "cannot finish a redrive that was cut short; run it again"
                        );
                        let _ = tokio::fs::remove_file(path).await;
                    }
                }
            });
        }
    }

    async fn resume_redrive(&self, request: dead_letters::Request) -> Outcome {
        let [namespace, name] = [&request.namespace, &request.subscriber]
            .map(|field| field.as_deref().unwrap_or_default());
        for _ in 0..RESUME_TRIES {
            if self.subscriber(namespace, name).is_ok() {
                break;
            }
            sleep(RESUME_PAUSE).await;
        }
        if !tokio::fs::try_exists(self.redrive_file(namespace, name)).await? {
            return Ok(json!({"cancelled": true}));
        }
        self.redrive(request, &Reporter::new(self.stop.clone()).0).await
    }

    fn redrive_file(&self, namespace: &str, subscriber: &str) -> PathBuf {
        let name =
            Uuid::new_v5(&Uuid::NAMESPACE_URL, format!("{namespace}/{subscriber}").as_bytes());
        self.redrive_folder().join(format!("{name}.json"))
    }

    fn redrive_folder(&self) -> PathBuf {
        self.runtime.settings.storage.data_dir.join("redrives")
    }

    async fn watch(
        &self,
        repair: &Repair,
        (open_channel, to): (&OpenChannel, &Arc<Subscriber>),
        total: u64,
        reporter: &Reporter,
        work: impl Future<Output = Outcome<()>>,
    ) -> Outcome {
        let report = async {
            loop {
                sleep(PROGRESS_INTERVAL).await;
                if open_channel
                    .channel
                    .subscriber(to.id())
                    .is_none_or(|current| !Arc::ptr_eq(&current, to))
                {
                    repair.stopping.cancel();
                }
                let unsent = repair
                    .selected
                    .get()
                    .saturating_sub(repair.delivered.get() + repair.failed.get());
                reporter.progress(
                    repair.passed.get().saturating_sub(if repair.is_dry_run { 0 } else { unsent }),
                    total,
                );
            }
        };
        let give_up = async {
            repair.stopping.cancelled().await;
            // A server that is stopping has its own grace period, and resumes the redrive after it
            // restarts.
            if !self.stop.is_cancelled() {
                sleep(STOPPING_GRACE).await;
                repair.abandoned.cancel();
            }
            std::future::pending().await
        };
        tokio::select! {
            done = work => done?,
            () = give_up => {}
            () = report => {}
        }
        if self.stop.is_cancelled() {
            return Err(
                "the server is stopping; a redrive goes on when it is back, and a replay does not"
                    .into(),
            );
        }
        if repair.stopping.is_cancelled() {
            let delivered = repair.delivered.get();
            return Err(format!("it was stopped after {delivered} event(s), by a cancel, a purge, rotate-tokens, or its subscriber's going").into());
        }
        Ok(jobs::counts(repair))
    }

    fn prepare(
        &self,
        rate: Option<&str>,
        is_dry_run: bool,
        is_detached: bool,
        reporter: &Reporter,
    ) -> Outcome<Repair> {
        let interval = rate.map(RATE_LIMIT.parse).transpose()?.unwrap_or_default();
        let stopping = if is_detached && !is_dry_run { &self.stop } else { &reporter.cancellation }
            .child_token();
        Ok(Repair { interval, is_dry_run, stopping, ..Repair::default() })
    }
}

/// Claims a subscriber's redrive, if other replicas could run it too.
async fn claim(log: &Arc<dyn Log>, subscriber: &str) -> Outcome<Option<RedriveClaim>> {
    if !log.is_shared() {
        return Ok(None);
    }
    let mut taken = RedriveClaim::take(log.clone(), subscriber).await;
    if taken.is_err() {
        // After this pause, a passing failure is over or shows in the log's health.
        sleep(CLAIM_PAUSE).await;
        taken = RedriveClaim::take(log.clone(), subscriber).await;
    }
    match taken {
        Ok(Some(claim)) => Ok(Some(claim)),
        Ok(None) => Err(format!(
            "another replica is redriving {subscriber}; wait for that, or cancel it there"
        )
        .into()),
        // On Kafka, Leat may lack the rights to its state topic, and must still redrive.
        Err(error) if log.health() == Health::Good => {
            tracing::warn!(subscriber, %error, "cannot claim a redrive, so another replica could run it too");
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}
