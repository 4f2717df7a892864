//! Runs an operation by its name.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use leat_cluster::Cache;
use leat_reconcile::Runtime;
use leat_resources::Key;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use crate::activity::Activity;
use crate::jobs::Jobs;
use crate::{Finding, Outcome, Reporter, parse};

static SLOTS: Semaphore = Semaphore::const_new(64);
/// Redrives and replays have slots of their own, since they last long and must not shut out their own cancelling.
static JOB_SLOTS: Semaphore = Semaphore::const_new(64);

/// Knows what the resources are meant to be, if they come from somewhere such as files.
#[async_trait]
pub trait Declarations: Send + Sync {
    /// Returns a finding for each resource that is not as declared.
    async fn differences(&self, namespace: Option<&str>) -> Vec<Finding>;
}

pub struct Operations {
    pub(crate) cache: Cache,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) declarations: Box<dyn Declarations>,
    pub(crate) stop: CancellationToken,
    pub(crate) repairs: Jobs,
    pub(crate) activity: Activity,
    /// A backup holds this too, since its links would keep erased events in the data folder.
    pub(crate) erasing: Arc<tokio::sync::Mutex<()>>,
    /// When each shared channel was last seen to have other rules on another replica.
    pub(crate) disputes: parking_lot::Mutex<HashMap<Key, Instant>>,
    /// This is held while a deleted channel's folder is open, since a folder can be open only once.
    pub(crate) deleted_channel_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Operations {
    /// The operations that change nothing, which the read-only token may run.
    pub const READING: [&str; 13] = [
        "history",
        "diff",
        "erasures",
        "search",
        "jobs",
        "resource",
        "status",
        "graph",
        "trace",
        "explain",
        "tail",
        "doctor",
        "dead-letters",
    ];

    /// Also resumes, in the background, the redrives and purges that a stop or a crash interrupted.
    pub fn start(
        runtime: Arc<Runtime>,
        declarations: Box<dyn Declarations>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let (cache, (repairs, deleted_channel_lock)) = (runtime.cache.clone(), Default::default());
        let operations = Arc::new(Self {
            cache,
            runtime,
            declarations,
            stop,
            repairs,
            activity: Activity::new(),
            erasing: Arc::default(),
            disputes: Default::default(),
            deleted_channel_lock,
        });
        tokio::spawn(operations.clone().resume_redrives());
        tokio::spawn(operations.clone().record_activity());
        tokio::spawn(operations.clone().compare_replicas());
        tokio::spawn(operations.clone().remove_unfinished_backup());
        tokio::spawn(operations.clone().check_deleted_channels());
        operations
    }

    /// Starts an operation, and returns the lines of its answer. Returns `None` if too many are
    /// under way.
    pub fn spawn(
        self: Arc<Self>,
        name: String,
        request: Vec<u8>,
        cancellation: CancellationToken,
    ) -> Option<mpsc::Receiver<Vec<u8>>> {
        let slots = if matches!(&*name, "redrive" | "replay") { &JOB_SLOTS } else { &SLOTS };
        let slot = slots.try_acquire().ok()?;
        let (reporter, lines) = Reporter::new(cancellation);
        tokio::spawn(async move {
            let outcome = self.run(&name, &request, &reporter).await;
            drop(slot);
            reporter.finish(outcome).await;
        });
        Some(lines)
    }

    async fn run(&self, name: &str, request: &[u8], reporter: &Reporter) -> Outcome {
        let read = async {
            match name {
                "status" => self.status(parse(request)?, reporter).await,
                "graph" => self.graph(parse(request)?).await,
                "trace" => self.trace(parse(request)?, reporter).await,
                "search" => self.search(parse(request)?, reporter).await,
                "history" => self.history(parse(request)?, reporter).await,
                "diff" => self.diff(parse(request)?, reporter).await,
                "erasures" => self.erasures(parse(request)?, reporter).await,
                "jobs" => self.jobs(parse(request)?, reporter).await,
                "resource" => self.resource(&parse(request)?),
                "explain" => self.explain(parse(request)?, reporter).await,
                "tail" => self.tail(parse(request)?, reporter).await,
                "doctor" => self.doctor(parse(request)?, reporter).await,
                "dead-letters" => self.list_dead_letters(parse(request)?, reporter).await,
                _ => Err(format!("there is no operation {name:?}").into()),
            }
        };
        // A read-only operation can be cancelled at any point. One that changes something decides
        // for itself where it is safe to stop.
        match name {
            "purge" => self.purge(parse(request)?, reporter).await,
            "acknowledge" => self.acknowledge(parse(request)?, reporter).await,
            "redrive" => self.redrive(parse(request)?, reporter).await,
            "erase" => self.erase(parse(request)?, reporter).await,
            "send" => self.send(parse(request)?).await,
            "cancel" => self.cancel(parse(request)?).await,
            "replay" => self.replay(parse(request)?, reporter).await,
            _ => reporter
                .cancellation
                .run_until_cancelled(read)
                .await
                .ok_or("the server is stopping, or has new tokens")?,
        }
    }
}
