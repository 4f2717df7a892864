//! Keeps a workload at the number of instances that it should have.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use leat_platform::{Backoff, unblock};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Report, Workload, WorkloadSpec, job};
use crate::FailureReason;
use crate::autoscaler::{Autoscaler, Situation};
use crate::instance::Instance;
use crate::program::Program;
use crate::runner::{Containers, Processes, Runner};
use crate::shared::Shared;
use crate::source::Snapshot;
use crate::{Phase, WorkloadFailure};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a start from zero may take when there is no progress deadline.
const USUAL_DEADLINE: Duration = Duration::from_secs(600);

pub(crate) struct Supervisor {
    workload: Arc<Workload>,
    specs: watch::Receiver<Arc<WorkloadSpec>>,
    spec: Arc<WorkloadSpec>,
    autoscaler: Autoscaler,
    desired: usize,
    /// The time since which the workload has wanted instances and had none ready.
    waiting_since: Option<Instant>,
    /// Instances of an earlier incarnation.
    outdated: Vec<Arc<Instance>>,
    /// Whether the workload has no instance because the server is at its instance limit.
    is_starved: bool,
}

impl Supervisor {
    pub fn new(workload: Arc<Workload>) -> Self {
        let (specs, spec) = (workload.spec.subscribe(), workload.spec.borrow().clone());
        let (autoscaler, waiting_since, outdated) = Default::default();
        Self {
            workload,
            specs,
            spec,
            autoscaler,
            desired: 0,
            waiting_since,
            outdated,
            is_starved: false,
        }
    }

    pub async fn run(mut self) {
        let workload = self.workload.clone();
        if let Some(limits) = self.spec.job {
            let prepare = async {
                loop {
                    if let Some(runner) = self.prepare().await {
                        return runner;
                    }
                }
            };
            return job::complete(&workload, limits, prepare).await;
        }
        let supervise = async {
            loop {
                if let Some(runner) = self.prepare().await {
                    self.supervise(&runner).await;
                }
            }
        };
        workload.closed.run_until_cancelled(supervise).await;
        self.set_starved(false);
        // Callers that queued before the traffic moved away are still served.
        let served = async {
            while workload.pool.is_waited_for() && self.ready() > 0 {
                sleep(QUEUE_POLL_INTERVAL).await;
            }
        };
        workload.shared.out_of_time.run_until_cancelled(served).await;
        let state = workload.state.lock();
        workload.pool.set_failure(Some(format!("{} is being removed", workload.label).into()));
        state.instances.iter().for_each(|instance| instance.retired.cancel());
    }

    /// Returns the runner for the program, after fetching its images or copying its code. Returns `None`
    /// if a new incarnation arrives meanwhile.
    async fn prepare(&mut self) -> Option<Arc<dyn Runner>> {
        self.spec = self.specs.borrow_and_update().clone();
        let (workload, spec) = (&self.workload, &self.spec);

        let find = async {
            let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
            loop {
                // Images are not fetched until the workload is routed to or has to prove that it works.
                let is_needed = |spec: &Arc<WorkloadSpec>| {
                    spec.is_routed || spec.needs_initial_scale || !spec.program.has_images()
                };
                let _ = workload.spec.subscribe().wait_for(is_needed).await.map(drop);
                // A Secret for pulling may have been mended since the last try.
                let program = workload.spec.borrow().program.clone();
                match runner_for(&program, &workload.shared).await {
                    Ok(runner) => return runner,
                    Err(trouble) => workload.set_trouble(Some(trouble)),
                }
                backoff.wait().await;
            }
        };
        let runner = tokio::select! {
            runner = find => runner,
            _ = async { self.specs.wait_for(|new| new.incarnation != spec.incarnation).await.map(drop) } => return None,
        };
        workload.set_trouble(None);
        workload.update_report(|report| report.images = runner.pinned());
        Some(runner)
    }

    /// Scales the workload and keeps its instances running. Returns when a new incarnation arrives.
    async fn supervise(&mut self, runner: &Arc<dyn Runner>) {
        let (workload, mut next_sample, mut woken) = (self.workload.clone(), None, None);
        loop {
            let spec = self.specs.borrow_and_update().clone();
            if std::mem::replace(&mut self.spec, spec).incarnation != self.spec.incarnation {
                self.outdated.extend(self.live());
                self.waiting_since = None;
                workload.set_trouble(None);
                return;
            }
            workload.pool.set_limits([self.spec.concurrency, self.spec.pace]);
            if next_sample.is_some_and(|due| due <= Instant::now()) {
                next_sample = None;
                self.scale();
            }
            let was_asleep = self.desired == 0;
            self.apply_floors();
            self.adjust(runner);
            if self.desired == 0 {
                next_sample = None;
            } else if was_asleep {
                // The autoscaler starts afresh, since samples from before scaling to zero say
                // nothing about the new load.
                (self.autoscaler, _) = (Autoscaler::default(), workload.pool.sample());
                woken = workload.pool.is_waited_for().then(Instant::now);
            } else if let Some(woken) = woken.take_if(|_| self.ready() > 0) {
                workload.cold_starts.observe(woken.elapsed());
            }
            let due = (self.desired > 0)
                .then(|| *next_sample.get_or_insert(Instant::now() + SAMPLE_INTERVAL));
            tokio::select! {
                () = workload.pool.wanted.notified() => {}
                () = workload.instances_changed.notified() => {}
                _ = self.specs.changed() => {}
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
            }
        }
    }

    fn scale(&mut self) {
        let (pool, WorkloadSpec { scaling, is_routed, .. }) = (&self.workload.pool, &*self.spec);
        let situation =
            Situation { current: self.desired, ready: self.ready(), is_routed: *is_routed };
        let load = pool.sample();
        pool.close_idle();
        self.desired = self.autoscaler.observe(load, scaling, situation);
        // Another workload cannot start its first instance, so this one gives up an instance that
        // it can do without.
        if !self.is_starved && self.workload.shared.starved.load(Ordering::Relaxed) > 0 {
            let needed = usize::from(load.concurrency > 0.0 || pool.present() > 0);
            self.desired = self.desired.min(self.live().len().saturating_sub(1).max(needed));
        }
    }

    /// Raises the desired count to the minimums that apply whatever the load has been.
    fn apply_floors(&mut self) {
        let (workload, ready) = (self.workload.clone(), self.ready());
        let WorkloadSpec { scaling, is_routed, needs_initial_scale, progress_deadline, .. } =
            &*self.spec.clone();
        let Report { reached_initial_scale: has_passed, trouble, is_capped, updated, .. } =
            workload.state.lock().report.clone();
        let has_trouble = trouble.is_some();
        let least = if *is_routed {
            scaling.min.max(usize::from(scaling.last_instance_stays.is_none()))
        } else {
            0
        };
        let to_prove = if *needs_initial_scale && !has_passed {
            scaling.initial.max(least).min(scaling.max)
        } else {
            0
        };
        // At the server's instance limit, there may be room for the remaining instances only after
        // this workload has taken over the traffic.
        let can_have = if is_capped { updated.max(1) } else { usize::MAX };
        if ready >= to_prove.min(can_have) && *needs_initial_scale && !has_passed {
            // The autoscaler's first window begins now.
            self.autoscaler = Autoscaler::default();
            workload.update_report(|report| report.reached_initial_scale = true);
        }
        let is_late = self
            .waiting_since
            .is_some_and(|since| since.elapsed() > progress_deadline.unwrap_or(USUAL_DEADLINE));
        if is_late && !has_trouble {
            let probe_failure =
                self.live().iter().find_map(|instance| instance.probe_failure.lock().clone());
            let usual = if is_capped {
                "the server runs as many instances as --max-instances allows"
            } else {
                "it is still starting"
            };
            let why = probe_failure.unwrap_or(usual.into());
            workload.set_trouble(Some(WorkloadFailure::new(
                FailureReason::ProgressDeadlineExceeded,
                format!("it is not ready in time: {why}"),
            )));
        }
        if is_late && to_prove > 0 && progress_deadline.is_some() && !is_routed {
            self.desired = 0;
            return;
        }
        let to_serve = if workload.pool.present() > 0 { scaling.activation } else { 0 };
        // No traffic is sent to a failed workload, so it keeps one instance to find out when it
        // works again.
        let to_recover = usize::from(has_trouble && *is_routed);
        self.desired =
            self.desired.max(least).max(to_prove).max(to_serve).max(to_recover).min(scaling.max);
        let is_short = self.desired > 0 && ready == 0;
        self.waiting_since = is_short.then(|| self.waiting_since.unwrap_or_else(Instant::now));
    }

    fn adjust(&mut self, runner: &Arc<dyn Runner>) {
        let is_replaced = self.ready() >= self.desired || !self.spec.program.can_overlap();
        let is_blocked = self.workload.shared.permits.available_permits() == 0;
        for old in self.outdated.iter().filter(|old| is_replaced || old.phase() != Phase::Ready) {
            old.retired.cancel();
        }
        if is_blocked && self.live().is_empty() {
            self.outdated.iter().take(1).for_each(|old| old.retired.cancel());
        }
        let running = self.workload.state.lock().instances.clone();
        self.outdated.retain(|old| running.iter().any(|instance| Arc::ptr_eq(instance, old)));

        // A failed workload gives up its instances that are backing off to a workload that has
        // none.
        let is_broken = self.workload.pool.has_failed();
        let gives_way = is_broken && self.workload.shared.starved.load(Ordering::Relaxed) > 0;
        for idle in
            self.live().iter().filter(|instance| gives_way && instance.phase() == Phase::BackingOff)
        {
            idle.retired.cancel();
        }
        let mut live = self.live();
        live.sort_by_key(|instance| {
            (
                instance.phase() == Phase::Ready,
                instance.upstream.lock().as_ref().map(|up| up.busy()),
            )
        });
        live.iter()
            .take(live.len().saturating_sub(self.desired))
            .for_each(|spare| spare.retired.cancel());
        let (mut count, may_start) =
            (live.len(), self.outdated.is_empty() || self.spec.program.can_overlap());
        while may_start && count < self.desired && self.start_one(runner, count == 0 && !is_broken)
        {
            count += 1;
        }
        let (desired, is_capped) = (self.desired, may_start && count < self.desired);
        self.set_starved(is_capped && count == 0 && !is_broken);
        let updated = count.min(desired);
        self.workload.update_report(|report| {
            (report.desired, report.updated, report.is_capped) = (desired, updated, is_capped)
        });
    }

    fn start_one(&self, runner: &Arc<dyn Runner>, is_first: bool) -> bool {
        let (workload, runner) = (self.workload.clone(), runner.clone());
        let shared = &self.workload.shared;
        let must_yield = !is_first && shared.starved.load(Ordering::Relaxed) > 0;
        let Some(permit) = shared.permits.clone().try_acquire_owned().ok().filter(|_| !must_yield)
        else {
            return false;
        };
        let instance = Instance::new(&self.spec.prefix, CancellationToken::new());
        let spec = self.spec.clone();
        workload.state.lock().instances.push(instance.clone());
        shared.tasks.spawn(leat_platform::vital::task(async move {
            instance.run(&workload, &runner, spec).await;
            drop(permit);
            workload.state.lock().instances.retain(|other| !Arc::ptr_eq(other, &instance));
            workload.note_phase(Phase::Terminating, None, None);
        }));
        true
    }

    /// Returns the instances of the current incarnation that have not been retired.
    fn live(&self) -> Vec<Arc<Instance>> {
        let mut all = self.workload.state.lock().instances.clone();
        all.retain(|instance| {
            !instance.retired.is_cancelled()
                && !self.outdated.iter().any(|old| Arc::ptr_eq(old, instance))
        });
        all
    }

    fn ready(&self) -> usize {
        self.live().iter().filter(|instance| instance.phase() == Phase::Ready).count()
    }

    fn set_starved(&mut self, is_starved: bool) {
        let starved = &self.workload.shared.starved;
        match (std::mem::replace(&mut self.is_starved, is_starved), is_starved) {
            (false, true) => starved.fetch_add(1, Ordering::Relaxed),
            (true, false) => starved.fetch_sub(1, Ordering::Relaxed),
            _ => 0,
        };
    }
}

async fn runner_for(
    program: &Program,
    shared: &Shared,
) -> Result<Arc<dyn Runner>, WorkloadFailure> {
    if program.has_images() {
        return Ok(Arc::new(Containers::prepare(shared.engine().await?, program).await?));
    }
    let failed = |message| WorkloadFailure::new(FailureReason::CreateContainerError, message);
    let proxy = shared
        .proxy()
        .await
        .map_err(|cause| failed(format!("cannot open the proxy for cluster names: {cause}")))?;
    let mut snapshot = None;
    if let Some(code) = &program.source {
        let (source, copy) = (code.clone(), shared.settings.snapshots.join(&code.id));
        let taken = unblock(move || Snapshot::take(&source, copy))
            .await
            .map_err(io::Error::other)
            .flatten();
        snapshot = Some(taken.map_err(|cause| {
            failed(format!("cannot copy its code from {}: {cause}", code.folder.display()))
        })?);
    }
    Ok(Arc::new(Processes { proxy: proxy.url(&program.namespace), snapshot }))
}
