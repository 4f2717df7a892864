//! The store over a real API server, as a subject of the contract suite.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kube::config::{KubeConfigOptions, Kubeconfig};
use leat_cluster::{Cluster, Host, Interest};
use leat_kubernetes::{Api, Options, Store, definition};
use leat_plan::InCluster;
use leat_resources::kinds::{BROKER, MEMORY, SECRET};
use leat_resources::{Key, Lookup, Object, Served};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::rig::until;
use super::subject::Subject;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/kubernetes");

pub struct RealCluster {
    /// Each connection is that of another replica.
    replicas: Vec<Arc<Store>>,
    connections: AtomicUsize,
    interests: Mutex<Vec<Arc<Interest>>>,
    servers: Servers,
}

struct Servers(TempDir);

impl Servers {
    async fn kubectl(&self, words: &str, input: &str) {
        let mut command = Command::new(std::env::var("KUBECTL").unwrap_or("kubectl".into()));
        command
            .args(words.split(' '))
            .env("KUBECONFIG", self.0.path().join("kubeconfig"))
            .env("HOME", self.0.path());
        let mut kubectl = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let _ = kubectl.stdin.take().unwrap().write_all(input.as_bytes()).await;
        assert!(kubectl.wait().await.unwrap().success(), "kubectl {words}");
    }

    async fn connect(self) -> RealCluster {
        let file = Kubeconfig::read_from(self.0.path().join("kubeconfig")).unwrap();
        let api = Api::new(
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                .await
                .unwrap(),
        )
        .unwrap();
        let mut replicas = Vec::new();
        for id in ["first", "second"] {
            let options = Options {
                cluster: InCluster {
                    served: Served::Eventing,
                    is_replicated: true,
                    grants: Vec::new(),
                },
                namespaces: Vec::new(),
                default_backend: &MEMORY,
                folder: self.0.path().join(id),
                id: id.into(),
            };
            replicas.push(Store::start(api.clone(), options).await.unwrap());
        }
        RealCluster {
            replicas,
            connections: AtomicUsize::new(0),
            interests: Mutex::default(),
            servers: self,
        }
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        let _ = std::process::Command::new(SCRIPT).arg("stop").arg(self.0.path()).status();
    }
}

impl Subject for RealCluster {
    async fn new() -> Self {
        let are_free = |first: &u16| {
            (*first..first + 3).all(|port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        };
        let port = std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).find(are_free).unwrap();
        let servers = Servers(tempfile::tempdir().unwrap());
        assert!(
            Command::new(SCRIPT)
                .arg("start")
                .arg(servers.0.path())
                .arg(port.to_string())
                .status()
                .await
                .unwrap()
                .success()
        );
        servers.kubectl("create -f -", &definition(&BROKER).to_string()).await;
        servers.kubectl("create namespace shop", "").await;
        servers.kubectl("wait --for=condition=Established crds --all", "").await;
        servers.connect().await
    }

    fn connect(&self) -> Cluster {
        self.replicas[self.connections.fetch_add(1, Ordering::Relaxed)].cluster()
    }

    async fn put(&self, object: Object) {
        let (key, cache) = (object.key(), self.replicas[0].cluster().cache);
        self.interests.lock().extend(self.replicas[0].follow(&key));
        self.servers.kubectl("apply -f -", &object.to_json().to_string()).await;
        until(&cache, || {
            cache.get(&key).is_some_and(|stored| {
                key.kind != &SECRET || stored.get("data") == object.get("data")
            })
        })
        .await;
        self.replicas[0].followed().await;
    }

    async fn delete(&self, key: &Key) {
        let cache = self.replicas[0].cluster().cache;
        self.servers
            .kubectl(&format!("delete {} {} --wait=false", key.kind.plural, key.name), "")
            .await;
        until(&cache, || cache.get(key).is_none()).await;
    }

    async fn restart(self) -> Self {
        for replica in &self.replicas {
            replica.stop().await;
        }
        self.servers.connect().await
    }
}
