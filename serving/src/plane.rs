use std::fmt;
use std::sync::Arc;

use leat_dispatcher::Target;
use leat_platform::tokens::is_same;
use tokio::sync::watch;
use url::Url;

use crate::shared::Shared;
use crate::tables::{INSIDE, Tables};
use crate::target::ServiceTarget;
use crate::workload::supervisor::Supervisor;
use crate::{Directory, Domain, Entrance, Settings, Workload, WorkloadSpec};

/// Every workload and route. Clones share them.
#[derive(Clone)]
pub struct Serving {
    pub(crate) shared: Arc<Shared>,
    pub(crate) tables: Arc<Tables>,
}

impl Serving {
    pub async fn start(settings: Settings) -> Self {
        let shared = Shared::start(settings).await;
        let (workloads, routes, rerouted, passes) = Default::default();
        let secret = uuid::Uuid::new_v4().simple().to_string();
        Self { shared, tables: Arc::new(Tables { workloads, routes, rerouted, secret, passes }) }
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

    /// Gives a domain to an entrance, or takes it back. Returns false if it is not `owner`'s to take back.
    pub fn set_domain(&self, name: &str, owner: &str, domain: Option<Domain>) -> bool {
        let domains = &mut self.tables.routes.write().domains;
        let has_it =
            domain.is_some() || domains.get(name).is_some_and(|present| present.owner == owner);
        match domain {
            Some(domain) => drop(domains.insert(name.to_owned(), domain)),
            None if has_it => drop(domains.remove(name)),
            None => {}
        }
        has_it
    }

    /// Lets programs use cluster names. Until this is called, their calls wait.
    pub fn set_directory(&self, directory: Arc<dyn Directory>) {
        let _ = self.shared.names.0.set(directory);
    }

    /// Deletes the copy of a program's code, if there is one.
    pub async fn remove_snapshot(&self, id: &str) {
        let _ = tokio::fs::remove_dir_all(self.shared.settings.snapshots.join(id)).await;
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

    /// The path on the main listener at which a program of that namespace reaches one endpoint, and is trusted there.
    pub fn trusted_path(&self, namespace: &str, endpoint: &str) -> String {
        let rest = format!("{namespace}{endpoint}");
        format!("{INSIDE}{}/{rest}", self.tables.passes.to(&rest))
    }

    /// Returns the namespace and the endpoint's path, if the path is one that `trusted_path` has given.
    pub fn trusted_caller<'a>(&self, path: &'a str) -> Option<(&'a str, &'a str)> {
        let (pass, rest) = path.strip_prefix(INSIDE)?.trim_end_matches('/').split_once('/')?;
        is_same(&self.tables.passes.to(rest), pass)
            .then(|| rest.split_at_checked(rest.find('/')?))?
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
