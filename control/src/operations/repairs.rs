//! Redrive and replay. A redrive's request lies in `redrives/` of the data folder until it has ended.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use leat_broker::inspect::{Letters, Scan};
use leat_broker::repair::Repair;
use leat_channel::Health;
use leat_dispatcher::Subscriber;
use leat_platform::files::{create_private_dir, replace_private};
use leat_platform::unblock;
use leat_resources::fields::settings::parse_rate;
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;
use uuid::Uuid;

use super::places::Place;
use super::reporter::PROGRESS_INTERVAL;
use super::running::Job;
use super::views::{self, merged};
use super::{Operations, Outcome, Reporter, dead_letters};
use crate::data_folder;

/// After a start, a subscriber on Kafka may take a while to be there.
const RESUME_TRIES: usize = 600;
const RESUME_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct ReplayRequest {
    namespace: Option<String>,
    subscriber: String,
    since: Timestamp,
    until: Option<Timestamp>,
    rate: Option<String>,
    #[serde(default)]
    dry_run: bool,
}

impl Operations {
    pub(super) async fn replay(&self, request: ReplayRequest, reporter: &Reporter) -> Outcome {
        let (place, to) = self
            .subscriber(request.namespace.as_deref().unwrap_or("default"), &request.subscriber)?;
        if to.route().controls.is_paused && !request.dry_run {
            return Err(format!("{} is paused; see `leat resume`", request.subscriber).into());
        }
        let repair = prepare(request.rate.as_deref(), request.dry_run, reporter)?;
        let _listed =
            self.repairs.list(Job::Replay, &place.key.namespace, &request.subscriber, &repair)?;
        let log = place.channel.log();
        let scan = Scan::new(log.clone(), Some(request.since), request.until).await?;
        let (total, first) =
            (scan.left(), Scan::new(log.clone(), None, None).await?.first().await?);
        let work = async { Ok(repair.replay(&place.channel, &to, scan).await?) };
        Ok(merged(
            self.watch(&repair, (&place, &to), total, reporter, work).await?,
            json!({"oldest": first}),
        ))
    }

    pub(super) async fn redrive(
        &self,
        mut request: dead_letters::Request,
        reporter: &Reporter,
    ) -> Outcome {
        let name = request.subscriber.clone().ok_or("name a subscriber, such as trigger/orders")?;
        let namespace = request.namespace.get_or_insert("default".into()).clone();
        if request.cancel {
            let is_stopped = self.repairs.stop(Job::Redrive, &namespace, &name);
            return Ok(is_stopped
                .then(|| json!({}))
                .ok_or(format!("{name} is not being redriven"))?);
        }
        let (place, to) = self.subscriber(&namespace, &name)?;
        let repair = prepare(request.rate.as_deref(), request.dry_run, reporter)?;
        request.select.until.get_or_insert_with(Timestamp::now);
        // One that was made again on another channel has letters in the old one.
        let (mut holders, mut total) = (Vec::new(), 0);
        for other in self.places(Some(&namespace)) {
            if other.key == place.key
                || (name == **to.id() && other.channel.health() == Health::Good)
            {
                total += dead_letters::count(&**other.channel.log(), Some(to.id())).await?;
                holders.push(other.channel);
            }
        }
        let work = async {
            for channel in &holders {
                repair
                    .redrive(
                        channel,
                        &to,
                        Letters::new(Some(to.id().clone()), request.select.clone()),
                    )
                    .await?;
            }
            Ok(())
        };
        let work = self.watch(&repair, (&place, &to), total, reporter, work);
        if request.dry_run {
            return work.await;
        }

        let (_listed, job) = (
            self.repairs.list(Job::Redrive, &namespace, &name, &repair)?,
            format!("{namespace}/{name}"),
        );
        let path = self
            .redrive_folder()
            .join(format!("{}.json", Uuid::new_v5(&Uuid::NAMESPACE_URL, job.as_bytes())));
        let (own, folder, json) = (path.clone(), self.redrive_folder(), json!(request).to_string());
        // With the disk full, a redrive is still a way to make room.
        if let Ok(Err(error)) =
            unblock(move || create_private_dir(&folder).and(replace_private(&own, json.as_bytes())))
                .await
        {
            tracing::warn!(subscriber = job, %error, "this redrive will not go on after a restart");
        }
        let outcome = work.await;
        if !self.stop.is_cancelled() {
            let _ = tokio::fs::remove_file(path).await;
        }

        outcome
    }

    pub(super) async fn resume_redrives(self: Arc<Self>) {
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
        let [namespace, name] =
            [&request.namespace, &request.subscriber].map(|own| own.as_deref().unwrap_or_default());
        for _ in 0..RESUME_TRIES {
            if self.subscriber(namespace, name).is_ok() {
                break;
            }
            sleep(RESUME_PAUSE).await;
        }
        self.redrive(request, &Reporter::new(self.stop.clone()).0).await
    }

    fn redrive_folder(&self) -> PathBuf {
        data_folder::redrives(&self.runtime.settings.data_dir)
    }

    async fn watch(
        &self,
        repair: &Repair,
        (place, to): (&Place, &Arc<Subscriber>),
        total: u64,
        reporter: &Reporter,
        work: impl Future<Output = Outcome<()>>,
    ) -> Outcome {
        let report = async {
            loop {
                sleep(PROGRESS_INTERVAL).await;
                if place.channel.subscriber(to.id()).is_none_or(|own| !Arc::ptr_eq(&own, to)) {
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
        tokio::select! {
            done = work => done?,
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
            return Err(format!("it was stopped after {delivered} event(s), by --cancel, a purge, rotate-tokens, or its subscriber's going").into());
        }
        let last_failure = repair
            .last_failure
            .lock()
            .take()
            .map(|(id, failure)| merged(views::failure(&failure, 1), json!({"id": id})));
        Ok(json!({
            "selected": repair.selected.get(),
            "delivered": repair.delivered.get(),
            "failed": repair.failed.get(),
            "lastFailure": last_failure,
        }))
    }
}

fn prepare(rate: Option<&str>, is_dry_run: bool, reporter: &Reporter) -> Outcome<Arc<Repair>> {
    let interval = rate.map(parse_rate).transpose()?.unwrap_or_default();
    Ok(Arc::new(Repair {
        interval,
        is_dry_run,
        stopping: reporter.gone.child_token(),
        ..Repair::default()
    }))
}
