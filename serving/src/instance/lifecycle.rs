//! Keeps one instance running: starts it, probes it, restarts it, and in the end drains and stops it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{select_all, try_join_all};
use leat_platform::{Backoff, unblock};
use tokio::time::{Instant, sleep, sleep_until};

use super::probe::Prober;
use super::run::{End, Run};
use super::state::{Instance, InstanceReport, Phase};
use crate::network::Dialer;
use crate::program::{Container, Program, Role};
use crate::proxy::Upstream;
use crate::runner::{Launch, MainPort, Runner, Scratch, discard};
use crate::{FailureReason, Workload, WorkloadFailure, WorkloadSpec};

const FIRST_RESTART: Duration = Duration::from_millis(250);
const SLOWEST_RESTART: Duration = Duration::from_secs(60);
/// A run that lasts this long does not count towards a crash loop.
const STEADY: Duration = Duration::from_secs(10);
/// After this many short runs in a row, being ready for a moment no longer counts as working.
const CRASH_LOOP: u32 = 3;
/// An engine exits with one of these codes if it cannot start a container, and takes several lines to say why.
const ENGINE_FAILURES: std::ops::RangeInclusive<i32> = 125..=127;

impl Instance {
    /// Runs the program and restarts it whenever it ends. Returns once the instance has been
    /// retired and has stopped.
    pub async fn run(
        &self,
        workload: &Workload,
        runner: &Arc<dyn Runner>,
        spec: Arc<WorkloadSpec>,
    ) {
        let scratch = self.scratch(workload);
        self.keep_running(workload, runner, spec, &scratch).await;
        clear(&scratch, &**runner).await;
    }

    /// Runs the program once. Returns how that has ended, or `None` if the instance was retired.
    pub async fn run_to_end(
        &self,
        workload: &Workload,
        runner: &Arc<dyn Runner>,
        program: &Arc<Program>,
    ) -> Option<Result<(), WorkloadFailure>> {
        let scratch = self.scratch(workload);
        let end = self.run_once(workload, runner, program, &scratch).await;
        let end = end.map(
            |(end, _)| if end.reason == FailureReason::ExitCode(0) { Ok(()) } else { Err(end) },
        );
        self.enter(
            if end == Some(Ok(())) { Phase::Succeeded } else { Phase::Failed },
            None,
            workload,
        );
        clear(&scratch, &**runner).await;
        end
    }

    fn scratch(&self, workload: &Workload) -> Arc<Scratch> {
        // Instances in two namespaces can have the same name.
        Arc::new(Scratch(workload.shared.settings.folder.join(uuid::Uuid::new_v4().to_string())))
    }

    async fn keep_running(
        &self,
        workload: &Workload,
        runner: &Arc<dyn Runner>,
        mut spec: Arc<WorkloadSpec>,
        scratch: &Arc<Scratch>,
    ) {
        let name = self.report.lock().name.clone();
        let (mut backoff, mut short_runs) = (Backoff::new(FIRST_RESTART, SLOWEST_RESTART), 0);
        for run in 0.. {
            let started = Instant::now();
            self.report.lock().restarts = run;
            self.enter(Phase::Starting, None, workload);
            let Some((trouble, was_ready)) =
                self.run_once(workload, runner, &spec.program, scratch).await
            else {
                return;
            };
            short_runs = if started.elapsed() < STEADY { short_runs + 1 } else { 0 };
            if short_runs == 0 {
                backoff.reset();
            }
            self.enter(Phase::BackingOff, None, workload);
            workload.note_exit(&name, trouble, !was_ready || short_runs >= CRASH_LOOP);
            // A changed program, as after a fix to a Secret or a ConfigMap, is tried without
            // waiting for the backoff.
            let mut specs = workload.spec.subscribe();
            let is_fixed = |new: &Arc<WorkloadSpec>| {
                new.incarnation == spec.incarnation && new.program != spec.program
            };
            let fixed = async { specs.wait_for(is_fixed).await.map(|new| new.clone()) };
            spec = tokio::select! {
                biased;
                () = self.retired.cancelled() => return,
                Ok(fixed) = fixed => fixed,
                () = backoff.wait() => continue,
            };
        }
    }

    /// Runs the program once. Returns why it ended and whether it had been ready, or `None` if the
    /// instance was retired.
    async fn run_once(
        &self,
        workload: &Workload,
        runner: &Arc<dyn Runner>,
        program: &Arc<Program>,
        scratch: &Arc<Scratch>,
    ) -> Option<(WorkloadFailure, bool)> {
        let InstanceReport { name: instance, restarts: run, .. } = self.report.lock().clone();
        let (program, scratch) = (program.clone(), scratch.clone());
        let prepare = move || {
            MainPort::choose(&program).map(|port| Launch { port, program, instance, run, scratch })
        };
        let launch = match unblock(prepare).await.map_err(io::Error::other).flatten() {
            Ok(launch) => Arc::new(launch),
            Err(cause) => return Some((not_started(&cause), false)),
        };
        let mut run =
            Run::new(Prober { runner: runner.clone(), launch: launch.clone(), network: None });
        let (mut upstream, mut was_ready) = (None, false);
        let running = async {
            if let Err(end) =
                run.start(workload, &self.retired, |why| self.note(why, workload)).await
            {
                return end;
            }
            upstream = run.reach();
            let prober = run.prober.clone();
            tokio::select! {
              end = run.ended() => end,
                () = self.retired.cancelled() => End::Retired,
              Some(why) = port_taken(upstream.as_deref()) => End::Unhealthy(why),
              why = self.watch(&prober, upstream.as_ref(), workload, &mut was_ready) => End::Unhealthy(why),
            }
        };
        let end = running.await;
        let is_retired = matches!(end, End::Retired);
        self.enter(if is_retired { Phase::Terminating } else { Phase::Starting }, None, workload);
        let stopping = run.stop(upstream.as_deref().filter(|_| is_retired));
        workload.shared.out_of_time.run_until_cancelled(stopping).await;
        run.kill().await;
        let failure = match end {
            End::Retired => return None,
            End::NotStarted(cause) => not_started(&cause),
            End::Unhealthy(why) => WorkloadFailure::new(FailureReason::Unhealthy, why),
            End::Exited(index, code) => {
                let (origin, is_engine) = (
                    run.origin(index),
                    launch.program.has_images() && ENGINE_FAILURES.contains(&code),
                );
                let last = workload.output.last_lines(&origin, if is_engine { 5 } else { 1 });
                let last =
                    if last.is_empty() { last } else { format!(", after printing: {last:.1000}") };
                let who = if origin.container.is_empty() { "it" } else { &origin.container };
                // Only a program that was to complete has done well by ending.
                let is_early = code == 0
                    && launch.program.completes
                    && launch.program.containers[index].role != Role::App;
                let reason =
                    if is_early { FailureReason::Unhealthy } else { FailureReason::ExitCode(code) };
                WorkloadFailure::new(
                    reason,
                    format!("{who} exited with code {code}{last}; see `leat logs`"),
                )
            }
        };
        self.report.lock().last_end = Some(failure.clone());
        Some((failure, was_ready))
    }

    /// Probes the instance, and puts it in and out of service. Returns the reason once it has to be restarted.
    async fn watch(
        &self,
        prober: &Prober,
        upstream: Option<&Arc<Upstream>>,
        workload: &Workload,
        was_ready: &mut bool,
    ) -> String {
        let all = Vec::from_iter(
            prober
                .launch
                .program
                .containers
                .iter()
                .filter(|container| container.role != Role::Init),
        );
        if let Some(container) = all.iter().find(|container| container.startup.is_some()) {
            self.note(
                format!("{} has not passed", prober.its(container, "startup probe")),
                workload,
            );
        }
        let began = match try_join_all(all.iter().map(|container| prober.started(container))).await
        {
            Ok(began) => began,
            Err(why) => return why,
        };
        let note = |why: String| self.note(why, workload);
        let readiness = async {
            let probes = || {
                all.iter().zip(&began).filter_map(|(container, began)| {
                    Some((*container, container.readiness.as_ref()?, *began))
                })
            };
            loop {
                // The port is checked first, since a readiness probe may test something else.
                if let Some(main) = upstream.and_then(|upstream| upstream.endpoint(None).ok()) {
                    prober.listens(&main.dialer, note).await;
                }
                for (container, probe, began) in probes() {
                    sleep_until(began + probe.initial_delay).await;
                    prober
                        .passes(container, probe, |why| {
                            note(format!(
                                "{} fails: {why}",
                                prober.its(container, "readiness probe")
                            ))
                        })
                        .await;
                }
                *was_ready = true;
                self.enter(Phase::Ready, upstream, workload);
                let why = first(probes().map(|(container, probe, _)| async move {
                    let why = prober.fails(container, probe).await;
                    format!("{} failed: {why}", prober.its(container, "readiness probe"))
                }))
                .await;
                self.enter(Phase::Starting, None, workload);
                workload
                    .set_trouble(Some(WorkloadFailure::new(FailureReason::Unhealthy, why.clone())));
                note(why);
            }
        };
        let liveness =
            first(all.iter().zip(&began).map(|(container, began)| dies(prober, container, *began)));
        tokio::select! {
          never = readiness => never,
          why = liveness => why,
        }
    }

    fn note(&self, why: String, workload: &Workload) {
        if self.probe_failure.lock().replace(why.clone()) != Some(why) {
            workload.notify_report_changed();
        }
    }

    fn enter(&self, phase: Phase, upstream: Option<&Arc<Upstream>>, workload: &Workload) {
        let earlier = std::mem::replace(&mut *self.upstream.lock(), upstream.cloned());
        self.report.lock().phase = phase;
        workload.note_phase(phase, earlier, upstream.cloned());
    }
}

async fn dies(prober: &Prober, container: &Container, began: Instant) -> String {
    let Some(probe) = &container.liveness else { return std::future::pending().await };
    sleep(probe.initial_delay.saturating_sub(began.elapsed() + probe.period)).await;
    let why = prober.fails(container, probe).await;
    format!("{} failed: {why}", prober.its(container, "liveness probe"))
}

/// Returns what the first of the futures gives. If there is none, it never returns.
async fn first<F: Future>(futures: impl Iterator<Item = F>) -> F::Output {
    let futures = Vec::from_iter(futures.map(Box::pin));
    if futures.is_empty() { std::future::pending().await } else { select_all(futures).await.0 }
}

/// If another program has taken a local process's port, its run ends, and the next run gets another port.
async fn port_taken(upstream: Option<&Upstream>) -> Option<String> {
    let Dialer::Traced(listener) = &upstream?.endpoint(None).ok()?.dialer else { return None };
    listener.taken.cancelled().await;
    Some(listener.taken_message())
}

/// A shell also reports exit code 127 for a command that it cannot start.
fn not_started(cause: &io::Error) -> WorkloadFailure {
    WorkloadFailure::new(FailureReason::ExitCode(127), cause.to_string())
}

async fn clear(scratch: &Scratch, runner: &dyn Runner) {
    let folder = scratch.0.clone();
    let _ = unblock(move || discard(&folder)).await;
    runner.empty_trash().await;
}
