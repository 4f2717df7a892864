//! A program with its instances: a Revision, a Deployment or a Job.

mod job;
mod pool;
pub(crate) mod supervisor;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

use jiff::Timestamp;
use leat_platform::LogThrottle;
use leat_platform::metrics::Histogram;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::pool::{Caller, Permit, Pool, Refusal};
use crate::instance::Instance;
use crate::network::Dialer;
use crate::program::Program;
use crate::proxy::Upstream;
use crate::shared::Shared;
use crate::{InstanceReport, Output, Phase, Pinned, Scaling, WorkloadFailure};

#[derive(Clone, PartialEq)]
pub struct WorkloadSpec {
    /// The prefix of the instances' names.
    pub prefix: String,
    pub program: Arc<Program>,
    /// Instances are replaced when this changes. Other changes to the program apply to new ones.
    pub incarnation: String,
    pub scaling: Scaling,
    /// The most requests that one instance is given at once.
    pub concurrency: usize,
    /// An instance is given an event only while it has fewer requests in flight than this.
    pub pace: usize,
    pub timeouts: Timeouts,
    pub is_routed: bool,
    /// Whether the workload must still prove that it works, by starting its initial instances.
    pub needs_initial_scale: bool,
    /// How long the initial instances may take to become ready. With `None`, the workload keeps
    /// trying for ever.
    pub progress_deadline: Option<Duration>,
    /// A Job runs one instance at a time, until one has succeeded or these limits are met.
    pub job: Option<JobLimits>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobLimits {
    /// How many instances may fail, and how many have failed before Leat started.
    pub retries: u32,
    pub failures: u32,
    pub deadline: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct JobReport {
    pub failures: u32,
    pub outcome: Option<Result<(), WorkloadFailure>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timeouts {
    /// The time limit for the whole request, from its arrival.
    pub total: Duration,
    pub response_start: Option<Duration>,
    /// The longest pause between parts of the response.
    pub idle: Option<Duration>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Report {
    pub desired: usize,
    pub instances: Vec<InstanceReport>,
    /// How many of the instances are of the latest incarnation.
    pub updated: usize,
    pub reached_initial_scale: bool,
    /// Why the program does not work. This is set only while no instance is ready.
    pub trouble: Option<WorkloadFailure>,
    /// Why an instance that is starting is not ready.
    pub probe_failure: Option<String>,
    /// The image of each container, by the container's name.
    pub images: Vec<(String, Pinned)>,
    pub job: JobReport,
    /// Whether the workload has fewer instances than it wants because the server is at its instance
    /// limit.
    pub is_capped: bool,
}

pub struct Workload {
    label: String,
    pub(crate) shared: Arc<Shared>,
    pub(crate) spec: watch::Sender<Arc<WorkloadSpec>>,
    pub(crate) pool: Arc<Pool>,
    pub output: Arc<Output>,
    /// The durations of cold starts, from the request or event that finds no instance until one is
    /// ready.
    pub cold_starts: Histogram,
    state: Mutex<State>,
    report_changed: AtomicBool,
    /// Wakes the supervisor when an instance's phase or the workload's trouble has changed.
    instances_changed: Notify,
    closed: CancellationToken,
    exits: LogThrottle,
}

#[derive(Default)]
struct State {
    instances: Vec<Arc<Instance>>,
    /// The report without its list of instances, which is filled in on reading.
    report: Report,
}

impl Workload {
    /// The workload runs nothing until it is given a supervisor.
    pub(crate) fn new(label: String, spec: WorkloadSpec, shared: &Arc<Shared>) -> Arc<Self> {
        Arc::new(Self {
            label,
            shared: shared.clone(),
            spec: watch::Sender::new(Arc::new(spec)),
            pool: Pool::new(),
            output: Arc::new(Output::new(shared.printed.clone())),
            cold_starts: Histogram::default(),
            state: Mutex::default(),
            report_changed: false.into(),
            instances_changed: Notify::new(),
            closed: shared.stopping.child_token(),
            exits: LogThrottle::default(),
        })
    }

    pub(crate) fn update(&self, spec: WorkloadSpec) {
        self.spec
            .send_if_modified(|current| *std::mem::replace(current, Arc::new(spec)) != **current);
    }

    /// Refuses new callers, and makes the instances drain and stop.
    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    /// Drains and stops the named instance, so that a new one replaces it.
    pub fn replace(&self, instance: &str) {
        let instances = &self.state.lock().instances;
        instances
            .iter()
            .filter(|candidate| &*candidate.report.lock().name == instance)
            .for_each(|candidate| candidate.retired.cancel());
    }

    /// Connects to a port of the named instance. Of a local process, only the ports that take requests are open.
    pub async fn dial(&self, instance: &str, port: u16) -> io::Result<TcpStream> {
        let instances = self.state.lock().instances.clone();
        let named = instances.iter().find(|candidate| &*candidate.report.lock().name == instance);
        let upstream = named
            .and_then(|instance| instance.upstream.lock().clone())
            .ok_or_else(|| io::Error::other("it is not ready"))?;
        match &upstream.endpoint(None)?.dialer {
            Dialer::Pod(network, _) => Dialer::Pod(network.clone(), port).connect().await,
            _ => upstream.endpoint(Some(port))?.dialer.connect().await,
        }
    }

    pub fn report(&self) -> Report {
        self.report_changed.store(false, Ordering::SeqCst);
        let State { instances, report } = &*self.state.lock();
        Report {
            instances: instances.iter().map(|instance| instance.report.lock().clone()).collect(),
            probe_failure: instances
                .iter()
                .filter(|instance| instance.phase() == Phase::Starting)
                .find_map(|instance| instance.probe_failure.lock().clone()),
            ..report.clone()
        }
    }

    /// Whether the report has changed since it was last read.
    pub fn has_report_changed(&self) -> bool {
        self.report_changed.load(Ordering::SeqCst)
    }

    /// Returns how many requests and deliveries the workload has answered, and how many of those
    /// failed.
    pub fn request_counts(&self) -> (u64, u64) {
        self.pool.request_counts()
    }

    pub(crate) fn label(&self) -> &str {
        &self.label
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        self.spec.borrow().timeouts
    }

    pub(crate) fn note_phase(
        &self,
        phase: Phase,
        left: Option<Arc<Upstream>>,
        joined: Option<Arc<Upstream>>,
    ) {
        self.pool.replace(left, joined);
        if phase == Phase::Ready {
            self.set_trouble(None);
        }
        self.instances_changed.notify_one();
        self.notify_report_changed();
    }

    /// Logs that an instance has exited. `means_failure` says whether this exit shows that the
    /// program does not work.
    pub(crate) fn note_exit(&self, instance: &str, trouble: WorkloadFailure, means_failure: bool) {
        let (workload, instance, why) =
            (self.label.clone(), instance.to_owned(), trouble.message.clone());
        self.exits.log(move |times| {
            tracing::warn!(workload, instance, why, times, "an instance will be restarted")
        });
        if means_failure {
            self.set_trouble(Some(trouble));
        }
    }

    /// Records or clears why the program does not work. Trouble is ignored while any instance is
    /// ready.
    pub(crate) fn set_trouble(&self, trouble: Option<WorkloadFailure>) {
        let State { instances, report } = &mut *self.state.lock();
        let trouble =
            trouble.filter(|_| instances.iter().all(|instance| instance.phase() != Phase::Ready));
        if !self.closed.is_cancelled() {
            let failure = trouble
                .as_ref()
                .map(|trouble| format!("{} has failed: {}", self.label, trouble.reason));
            self.pool.set_failure(failure.map(Into::into));
        }
        if std::mem::replace(&mut report.trouble, trouble) != report.trouble {
            self.instances_changed.notify_one();
            self.notify_report_changed();
        }
    }

    fn update_report(&self, change: impl FnOnce(&mut Report)) {
        let report = &mut self.state.lock().report;
        let before = report.clone();
        change(report);
        if *report != before {
            self.notify_report_changed();
        }
    }

    pub(crate) fn notify_report_changed(&self) {
        self.report_changed.store(true, Ordering::SeqCst);
        self.shared.report_changed.send_replace(());
    }
}

impl PartialEq for Workload {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}
