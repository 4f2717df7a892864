use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use leat_dispatcher::Target;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OnceCell, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use url::Url;

use crate::routes::Routes;
use crate::runner::Engine;
use crate::target::ServiceTarget;
use crate::{Entrance, Workload, WorkloadFailure, WorkloadSpec};

/// A marker file that is written to the instances' folder once a container engine has been used.
const CONTAINERS_MARK: &str = ".containers";
/// The prefix of the paths at which programs that Leat runs reach a route.
pub(crate) const INSIDE: &str = "/.leat/";

#[derive(Debug, Clone)]
pub struct Settings {
    /// The folder for instances' volumes. It is emptied at startup.
    pub folder: PathBuf,
    /// An id that distinguishes this server's containers from others, and that survives a restart.
    pub server_id: String,
    /// The container engine's program. With `None`, Docker or Podman is used, whichever works.
    pub engine: Option<PathBuf>,
    pub max_instances: usize,
    pub max_reply_bytes: usize,
}

/// Every workload and route. Clones share them.
#[derive(Clone)]
pub struct Serving {
    pub(crate) shared: Arc<Shared>,
    pub(crate) tables: Arc<Tables>,
}

/// What workloads have in common.
pub(crate) struct Shared {
    pub settings: Settings,
    pub permits: Arc<Semaphore>,
    /// How many workloads wait for a permit for their first instance.
    pub starved: AtomicUsize,
    pub tasks: TaskTracker,
    pub report_changed: watch::Sender<()>,
    pub printed: watch::Sender<()>,
    pub stopping: CancellationToken,
    /// Cancelling this token ends every grace period.
    pub out_of_time: CancellationToken,
    engine: OnceCell<Engine>,
}

pub(crate) struct Tables {
    workloads: Mutex<HashMap<String, Arc<Workload>>>,
    pub routes: RwLock<Routes>,
    pub rerouted: watch::Sender<()>,
    /// The secret part of the [`INSIDE`] paths. Only the programs that Leat runs are told it.
    pub secret: String,
}

impl Serving {
    pub async fn start(settings: Settings) -> Self {
        let had_containers =
            tokio::fs::try_exists(settings.folder.join(CONTAINERS_MARK)).await.unwrap_or(false);
        if let Ok(mut left) = tokio::fs::read_dir(&settings.folder).await {
            while let Ok(Some(entry)) = left.next_entry().await {
                let _ = tokio::fs::remove_dir_all(entry.path()).await;
            }
        }
        let shared = Arc::new(Shared {
            permits: Arc::new(Semaphore::new(settings.max_instances)),
            settings,
            starved: AtomicUsize::new(0),
            tasks: TaskTracker::new(),
            report_changed: watch::Sender::new(()),
            printed: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            out_of_time: CancellationToken::new(),
            engine: OnceCell::new(),
        });
        if had_containers {
            let shared = shared.clone();
            tokio::spawn(async move { shared.engine().await.map(drop) });
        }
        let (workloads, routes, rerouted) = Default::default();
        let secret = uuid::Uuid::new_v4().simple().to_string();
        Self { shared, tables: Arc::new(Tables { workloads, routes, rerouted, secret }) }
    }

    /// Starts or updates a workload. `label` names it, here and in messages.
    pub fn run(&self, label: &str, spec: WorkloadSpec) -> Arc<Workload> {
        let mut workloads = self.tables.workloads.lock();
        if let Some(workload) = workloads.get(label) {
            workload.update(spec);
            return workload.clone();
        }
        let workload = Workload::start(label.to_owned(), spec, &self.shared);
        workloads.insert(label.to_owned(), workload.clone());
        workload
    }

    pub fn workload(&self, label: &str) -> Option<Arc<Workload>> {
        self.tables.workloads.lock().get(label).cloned()
    }

    /// Removes a workload. Its requests in flight may finish.
    pub fn remove(&self, label: &str) {
        self.tables.workloads.lock().remove(label).inspect(|workload| workload.close());
    }

    /// Replaces all of `owner`'s entrances at once.
    pub fn set_route(&self, owner: &str, entrances: Vec<Entrance>) {
        self.tables.routes.write().set(owner, entrances);
        self.tables.rerouted.send_replace(());
    }

    /// Returns a target that delivers to the entrance `name`. `url` gives the request's path and
    /// host, and names the target in messages.
    pub fn target(&self, name: &str, url: &Url) -> Arc<dyn Target> {
        Arc::new(ServiceTarget::new(self, name, url))
    }

    /// The path on the main listener below which a program that Leat runs reaches the entrance.
    pub fn inside_path(&self, name: &str) -> String {
        format!("{INSIDE}{}/{name}", self.tables.secret)
    }

    /// Returns a receiver that is notified when any workload's [report
    /// changes](Workload::has_report_changed).
    pub fn news(&self) -> watch::Receiver<()> {
        self.shared.report_changed.subscribe()
    }

    /// Returns a receiver that is notified when any instance prints a line.
    pub fn printed(&self) -> watch::Receiver<()> {
        self.shared.printed.subscribe()
    }

    /// Drains and stops every instance, and kills those that are left when `give_up` returns.
    pub async fn shut_down(&self, give_up: impl Future<Output = ()>) {
        let Shared { tasks, stopping, out_of_time, .. } = &*self.shared;
        stopping.cancel();
        tasks.close();
        tokio::select! {
            () = tasks.wait() => {}
            () = give_up => out_of_time.cancel(),
        }
        tasks.wait().await;
    }
}

impl Shared {
    pub async fn engine(&self) -> Result<&Engine, WorkloadFailure> {
        let Settings { folder, server_id, engine, .. } = &self.settings;
        let find = async || {
            let engine = Engine::find(engine.clone(), server_id, folder).await?;
            let _ = tokio::fs::create_dir_all(folder).await;
            let _ = tokio::fs::write(folder.join(CONTAINERS_MARK), "").await;
            Ok(engine)
        };
        self.engine.get_or_try_init(find).await
    }
}

impl fmt::Debug for Serving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Serving")
    }
}
