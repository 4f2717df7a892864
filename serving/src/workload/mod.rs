//! A program with its instances: a Revision, or a Deployment.

mod pool;
mod supervisor;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use leat_platform::LogThrottle;
use leat_platform::metrics::Histogram;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::pool::{Caller, Lease, Pool, Refusal};
use self::supervisor::Supervisor;
use crate::instance::Instance;
use crate::plane::Shared;
use crate::program::Program;
use crate::proxy::Upstream;
use crate::{InstanceReport, Output, Phase, Pinned, Scaling};

#[derive(Clone, PartialEq)]
pub struct WorkloadSpec {
    /// The start of its instances' names.
    pub prefix: String,
    pub program: Arc<Program>,
    /// Instances are replaced when this changes. Other changes to the program apply to new ones.
    pub incarnation: String,
    pub scaling: Scaling,
    /// The most requests that one instance is given at once.
    pub concurrency: usize,
    /// How many it may have under way and still be given an event.
    pub pace: usize,
    pub timeouts: Timeouts,
    pub is_routed: bool,
    /// Whether it has yet to show, by starting its initial instances, that it works.
    pub is_on_trial: bool,
    /// When a trial fails; `None` goes on for ever.
    pub progress_deadline: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timeouts {
    /// For the whole request, from its arrival.
    pub total: Duration,
    pub response_start: Option<Duration>,
    /// Between parts of the response.
    pub idle: Option<Duration>,
}

/// Why a program does not work, in the words of a condition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Trouble {
    pub reason: String,
    pub message: String,
}

impl Trouble {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.to_owned(), message: message.into() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Report {
    pub desired: usize,
    pub instances: Vec<InstanceReport>,
    /// How many of them are of the latest incarnation.
    pub updated: usize,
    pub has_passed_trial: bool,
    /// Set only while no instance is ready.
    pub trouble: Option<Trouble>,
    pub image: Option<Pinned>,
    /// It has fewer instances than it wants, because the server runs as many as it may.
    pub is_capped: bool,
}

pub struct Workload {
    label: String,
    pub(crate) shared: Arc<Shared>,
    pub(crate) spec: watch::Sender<Arc<WorkloadSpec>>,
    pub(crate) pool: Arc<Pool>,
    pub output: Arc<Output>,
    /// From a request or an event that finds it at zero until an instance is ready.
    pub cold_starts: Histogram,
    state: Mutex<State>,
    has_news: AtomicBool,
    /// An instance has changed.
    stirred: Notify,
    closed: CancellationToken,
    exits: LogThrottle,
}

#[derive(Default)]
struct State {
    instances: Vec<Arc<Instance>>,
    /// Less the instances.
    report: Report,
}

impl Workload {
    pub(crate) fn start(label: String, spec: WorkloadSpec, shared: &Arc<Shared>) -> Arc<Self> {
        let workload = Arc::new(Self {
            label,
            shared: shared.clone(),
            spec: watch::Sender::new(Arc::new(spec)),
            pool: Pool::new(),
            output: Arc::new(Output::new(shared.printed.clone())),
            cold_starts: Histogram::default(),
            state: Mutex::default(),
            has_news: false.into(),
            stirred: Notify::new(),
            closed: shared.stopping.child_token(),
            exits: LogThrottle::default(),
        });
        shared.tasks.spawn(Supervisor::new(workload.clone()).run());
        workload
    }

    pub(crate) fn update(&self, spec: WorkloadSpec) {
        self.spec.send_if_modified(|own| *std::mem::replace(own, Arc::new(spec)) != **own);
    }

    /// Turns callers away, and has its instances drain and stop.
    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    /// Has that instance drain and stop, and another take its place.
    pub fn replace(&self, instance: &str) {
        let instances = &self.state.lock().instances;
        instances
            .iter()
            .filter(|own| &*own.report.lock().name == instance)
            .for_each(|own| own.retired.cancel());
    }

    pub fn report(&self) -> Report {
        self.has_news.store(false, Ordering::SeqCst);
        let State { instances, report } = &*self.state.lock();
        Report {
            instances: instances.iter().map(|own| own.report.lock().clone()).collect(),
            ..report.clone()
        }
    }

    /// Whether a report would differ from the last.
    pub fn has_news(&self) -> bool {
        self.has_news.load(Ordering::SeqCst)
    }

    /// How many requests and deliveries it has answered, and how many of those badly.
    pub fn tally(&self) -> (u64, u64) {
        self.pool.tally()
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
        self.stirred.notify_one();
        self.announce();
    }

    /// `is_telling` says whether the end of this one means that the program does not work.
    pub(crate) fn note_exit(&self, instance: &str, trouble: Trouble, is_telling: bool) {
        let (workload, instance, why) =
            (self.label.clone(), instance.to_owned(), trouble.message.clone());
        self.exits.log(move |times| {
            tracing::warn!(workload, instance, why, times, "an instance will be restarted")
        });
        if is_telling {
            self.set_trouble(Some(trouble));
        }
    }

    /// One that has a ready instance has no trouble.
    pub(crate) fn set_trouble(&self, trouble: Option<Trouble>) {
        let State { instances, report } = &mut *self.state.lock();
        let trouble = trouble.filter(|_| instances.iter().all(|own| own.phase() != Phase::Ready));
        if !self.closed.is_cancelled() {
            let failure = trouble
                .as_ref()
                .map(|trouble| format!("{} has failed: {}", self.label, trouble.reason));
            self.pool.set_failure(failure.map(Into::into));
        }
        if std::mem::replace(&mut report.trouble, trouble) != report.trouble {
            self.stirred.notify_one();
            self.announce();
        }
    }

    fn amend(&self, change: impl FnOnce(&mut Report)) {
        let report = &mut self.state.lock().report;
        let before = report.clone();
        change(report);
        if *report != before {
            self.announce();
        }
    }

    fn announce(&self) {
        self.has_news.store(true, Ordering::SeqCst);
        self.shared.news.send_replace(());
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
