//! Keeps one instance running: starts it, probes it, restarts it, and in the end drains and stops it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use leat_platform::{Backoff, unblock};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::probe::Prober;
use super::run::Run;
use super::state::{Instance, InstanceReport, Phase};
use crate::FailureReason;
use crate::program::{Check, Probe, Program};
use crate::proxy::Upstream;
use crate::runner::{Group, Launch, Ports, Runner, Scratch, exit_code};
use crate::{Workload, WorkloadFailure, WorkloadSpec};

const FIRST_RESTART: Duration = Duration::from_millis(250);
const SLOWEST_RESTART: Duration = Duration::from_secs(60);
/// A run that lasts this long does not count towards a crash loop.
const STEADY: Duration = Duration::from_secs(10);
/// After this many short runs in a row, being ready for a moment no longer counts as working.
const CRASH_LOOP: u32 = 3;
/// How long to wait for a program's remaining output after it has ended.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);

const LISTENING: Probe = Probe {
    check: Check::Tcp { port: None },
    initial_delay: Duration::ZERO,
    period: Duration::ZERO,
    timeout: Duration::from_secs(1),
    successes: 1,
    failures: 1,
};

enum End {
    Exited(i32),
    Unhealthy(String),
    Retired,
}

impl Instance {
    /// Runs the program and restarts it whenever it ends. Returns once the instance has been
    /// retired and has stopped.
    pub async fn run(
        &self,
        workload: &Workload,
        runner: &Arc<dyn Runner>,
        mut spec: Arc<WorkloadSpec>,
    ) {
        let name = self.report.lock().name.clone();
        let scratch = Arc::new(Scratch(workload.shared.settings.folder.join(&*name)));
        let (mut backoff, mut short_runs) = (Backoff::new(FIRST_RESTART, SLOWEST_RESTART), 0);
        for run in 0.. {
            let started = Instant::now();
            self.report.lock().restarts = run;
            self.enter(Phase::Starting, None, workload);
            let Some((trouble, was_ready)) =
                self.run_once(workload, runner, &spec.program, &scratch).await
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
        let (launch, mut run) = match self.start(runner, program.clone(), scratch.clone()).await {
            Ok(started) => started?,
            // A shell also reports exit code 127 for a command that it cannot start.
            Err(cause) => {
                return Some((
                    WorkloadFailure::new(FailureReason::ExitCode(127), cause.to_string()),
                    false,
                ));
            }
        };
        let (output, pipe, collected) =
            (workload.output.clone(), run.group.output.take(), launch.clone());
        let collecting = tokio::spawn(async move {
            output.collect(pipe?, &collected.instance, collected.run).await;
            Some(())
        });
        let (listener, upstream) = run.reach(&**runner, &launch).unzip();
        let prober = Prober { runner: &**runner, launch: &launch, listener: listener.as_deref() };
        let mut was_ready = false;
        // If another program has taken the port, this run ends, and the next run gets another port.
        let port_taken = async {
            let listener = listener.as_ref()?;
            listener.taken.cancelled().await;
            Some(listener.taken_message())
        };
        let end = tokio::select! {
            status = run.ended() => match status {
                Some(status) => End::Exited(status.map_or(-1, exit_code)),
                None => End::Unhealthy("the relay to its sink has ended".into()),
            },
            Some(why) = port_taken => End::Unhealthy(why),
            why = self.watch(&prober, upstream.as_ref(), workload, &mut was_ready) => End::Unhealthy(why),
            () = self.retired.cancelled() => End::Retired,
        };
        let phase = if matches!(end, End::Retired) { Phase::Terminating } else { Phase::Starting };
        self.enter(phase, None, workload);
        if !matches!(end, End::Exited(_)) {
            let draining = upstream.as_deref().filter(|_| matches!(end, End::Retired));
            workload
                .shared
                .out_of_time
                .run_until_cancelled(stop(&mut run.group, draining, program.grace))
                .await;
        }
        run.kill().await;
        let _ = timeout(OUTPUT_TIMEOUT, collecting).await;
        let last_line = workload.output.last_line(&launch.instance, launch.run);
        let last_line =
            last_line.map(|text| format!(", after printing: {text:.300}")).unwrap_or_default();
        match end {
            End::Retired => None,
            End::Unhealthy(why) => {
                Some((WorkloadFailure::new(FailureReason::Unhealthy, why), was_ready))
            }
            End::Exited(code) => {
                let message = format!("it exited with code {code}{last_line}; see `leat logs`");
                Some((WorkloadFailure::new(FailureReason::ExitCode(code), message), was_ready))
            }
        }
    }

    async fn start(
        &self,
        runner: &Arc<dyn Runner>,
        program: Arc<Program>,
        scratch: Arc<Scratch>,
    ) -> io::Result<Option<(Arc<Launch>, Run)>> {
        let InstanceReport { name: instance, restarts: run, .. } = self.report.lock().clone();
        let prepare = move || {
            Ports::choose(&program).map(|ports| Launch { ports, program, instance, run, scratch })
        };
        let launch = Arc::new(unblock(prepare).await.map_err(io::Error::other)??);
        Ok(Run::start(runner, &launch, &self.retired).await?.map(|run| (launch, run)))
    }

    /// Probes the instance, and puts it in and out of service. Returns the reason once it has to be
    /// restarted.
    async fn watch(
        &self,
        prober: &Prober<'_>,
        upstream: Option<&Arc<Upstream>>,
        workload: &Workload,
        was_ready: &mut bool,
    ) -> String {
        let (program, started) = (&prober.launch.program, Instant::now());
        let record_failure = |why: String| *self.probe_failure.lock() = Some(why);
        let is_due = |probe: &Probe| tokio::time::sleep_until(started + probe.initial_delay);
        if let Some(probe) = &program.startup {
            is_due(probe).await;
            if timeout(
                probe.period.saturating_mul(probe.failures),
                prober.passes(probe, record_failure),
            )
            .await
            .is_err()
            {
                return format!(
                    "its startup probe failed: {}",
                    self.probe_failure.lock().clone().unwrap_or_default()
                );
            }
        }
        let readiness = async {
            if let Some(probe) =
                program.readiness.as_ref().filter(|probe| !probe.initial_delay.is_zero())
            {
                is_due(probe).await;
            }
            loop {
                // The port is checked first, since the readiness probe may test something else.
                for probe in upstream.map(|_| &LISTENING).into_iter().chain(&program.readiness) {
                    prober.passes(probe, record_failure).await;
                }
                *was_ready = true;
                self.enter(Phase::Ready, upstream, workload);
                let Some(probe) = &program.readiness else { return std::future::pending().await };
                let why = prober.fails(probe).await;
                self.enter(Phase::Starting, None, workload);
                workload.set_trouble(Some(WorkloadFailure::new(
                    FailureReason::Unhealthy,
                    format!("its readiness probe failed: {why}"),
                )));
                record_failure(why);
            }
        };
        let liveness = async {
            let Some(probe) = &program.liveness else { return std::future::pending().await };
            sleep(probe.initial_delay.saturating_sub(started.elapsed() + probe.period)).await;
            format!("its liveness probe failed: {}", prober.fails(probe).await)
        };
        tokio::select! {
            never = readiness => never,
            why = liveness => why,
        }
    }

    fn enter(&self, phase: Phase, upstream: Option<&Arc<Upstream>>, workload: &Workload) {
        let earlier = std::mem::replace(&mut *self.upstream.lock(), upstream.cloned());
        self.report.lock().phase = phase;
        workload.note_phase(phase, earlier, upstream.cloned());
    }
}

/// Lets the instance's requests finish and then sends it SIGTERM, all within its grace period.
async fn stop(group: &mut Group, draining: Option<&Upstream>, grace: Duration) {
    let deadline = Instant::now() + grace;
    if let Some(upstream) = draining {
        tokio::select! {
            _ = timeout_at(deadline, upstream.drained()) => upstream.hang_up(),
            _ = group.exited() => return,
        }
    }
    group.terminate();
    let _ = timeout_at(deadline, group.exited()).await;
}
