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
use crate::{Entrance, Trouble, Workload, WorkloadSpec};

/// In the folder, once a container has been run from it.
const CONTAINERS_MARK: &str = ".containers";
/// The start of the paths at which Leat's own programs reach a route.
pub(crate) const INSIDE: &str = "/.leat/";

#[derive(Debug, Clone)]
pub struct Settings {
    /// For instances' volumes. It is emptied at the start.
    pub folder: PathBuf,
    /// Tells this server's containers from others', also after a restart.
    pub server_id: String,
    /// `None` takes Docker or Podman, whichever works.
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
    pub news: watch::Sender<()>,
    pub printed: watch::Sender<()>,
    pub stopping: CancellationToken,
    /// Ends every grace period.
    pub out_of_time: CancellationToken,
    engine: OnceCell<Engine>,
}

pub(crate) struct Tables {
    workloads: Mutex<HashMap<String, Arc<Workload>>>,
    pub routes: RwLock<Routes>,
    pub rerouted: watch::Sender<()>,
    /// Only the programs that Leat runs are told it.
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
            news: watch::Sender::new(()),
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

    /// Requests under way may finish.
    pub fn remove(&self, label: &str) {
        self.tables.workloads.lock().remove(label).inspect(|workload| workload.close());
    }

    /// Replaces all of `owner`'s entrances at once.
    pub fn set_route(&self, owner: &str, entrances: Vec<Entrance>) {
        self.tables.routes.write().set(owner, entrances);
        self.tables.rerouted.send_replace(());
    }

    /// Delivers to the entrance `name`. `url` gives the path and the host, and names it in messages.
    pub fn target(&self, name: &str, url: &Url) -> Arc<dyn Target> {
        Arc::new(ServiceTarget::new(self, name, url))
    }

    /// The path on the main listener below which a program that Leat runs reaches the entrance.
    pub fn inside_path(&self, name: &str) -> String {
        format!("{INSIDE}{}/{name}", self.tables.secret)
    }

    /// Changes when some workload [has news](Workload::has_news).
    pub fn news(&self) -> watch::Receiver<()> {
        self.shared.news.subscribe()
    }

    /// Changes when some instance has printed.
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
    pub async fn engine(&self) -> Result<&Engine, Trouble> {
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
