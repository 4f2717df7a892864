//! The settings, limits and signals that all workloads share.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::{OnceCell, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::WorkloadFailure;
use crate::names::{Names, Proxy};
use crate::runner::{Engine, discard};

/// A marker file that is written to the instances' folder once a container engine has been used.
const CONTAINERS_MARK: &str = ".containers";

#[derive(Debug, Clone)]
pub struct Settings {
    /// The folder for instances' volumes. It is emptied at startup.
    pub folder: PathBuf,
    /// The folder for the copies of local programs' code.
    pub snapshots: PathBuf,
    /// An id that distinguishes this server's containers from others, and that survives a restart.
    pub server_id: String,
    /// The container engine's program. With `None`, Docker or Podman is used, whichever works.
    pub engine: Option<PathBuf>,
    pub max_instances: usize,
    pub max_reply_bytes: usize,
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
    pub names: Arc<Names>,
    engine: OnceCell<Engine>,
    proxy: OnceCell<Proxy>,
}

impl Shared {
    /// Clears away the volumes and containers that an earlier run has left.
    pub async fn start(settings: Settings) -> Arc<Self> {
        let had_containers =
            tokio::fs::try_exists(settings.folder.join(CONTAINERS_MARK)).await.unwrap_or(false);
        if let Ok(mut left) = tokio::fs::read_dir(&settings.folder).await {
            while let Ok(Some(entry)) = left.next_entry().await {
                let _ = leat_platform::unblock(move || discard(&entry.path())).await;
            }
        }
        let shared = Arc::new(Self {
            permits: Arc::new(Semaphore::new(settings.max_instances)),
            settings,
            starved: AtomicUsize::new(0),
            tasks: TaskTracker::new(),
            report_changed: watch::Sender::new(()),
            printed: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            out_of_time: CancellationToken::new(),
            names: Arc::default(),
            engine: OnceCell::new(),
            proxy: OnceCell::new(),
        });
        if had_containers {
            let shared = shared.clone();
            tokio::spawn(async move { shared.engine().await.map(drop) });
        }
        shared
    }

    /// The proxy goes on until the programs have stopped, since they may need it until then.
    pub async fn proxy(&self) -> io::Result<&Proxy> {
        self.proxy
            .get_or_try_init(|| Proxy::start(self.names.clone(), self.out_of_time.clone()))
            .await
    }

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
