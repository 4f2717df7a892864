use std::fmt;
use std::sync::Arc;

use leat_dispatcher::Target;
use tokio::sync::watch;
use url::Url;

use crate::shared::Shared;
use crate::tables::{INSIDE, Tables};
use crate::target::ServiceTarget;
use crate::workload::supervisor::Supervisor;
use crate::{Entrance, Settings, Workload, WorkloadSpec};

/// Every workload and route. Clones share them.
#[derive(Clone)]
pub struct Serving {
    pub(crate) shared: Arc<Shared>,
    pub(crate) tables: Arc<Tables>,
}

impl Serving {
    pub async fn start(settings: Settings) -> Self {
        let shared = Shared::start(settings).await;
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
        let workload = Workload::new(label.to_owned(), spec, &self.shared);
        self.shared
            .tasks
            .spawn(leat_platform::vital::task(Supervisor::new(workload.clone()).run()));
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
        let max_reply_bytes = self.shared.settings.max_reply_bytes;
        Arc::new(ServiceTarget::new(self.tables.clone(), name, url, max_reply_bytes))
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

impl fmt::Debug for Serving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Serving")
    }
}
