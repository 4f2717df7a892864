//! NATS and RabbitMQ.

use std::net::TcpListener;
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::Command;

use super::{Server, run};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streams {
    Nats,
    Rabbitmq,
}

/// A server's URL, and a namespace that no other test uses on it.
#[derive(Debug, Clone)]
pub struct Tenant {
    pub on: Streams,
    pub url: String,
    pub namespace: String,
}

impl Streams {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nats => "nats",
            Self::Rabbitmq => "rabbitmq",
        }
    }

    /// Uses the server that was started for all tests.
    pub fn shared(self) -> Tenant {
        self.at(std::env::var(format!("{}_URL", self.name().to_uppercase()))
            .expect("see CONTRIBUTING.md"))
    }

    pub fn at(self, url: String) -> Tenant {
        Tenant { on: self, url, namespace: format!("n{:x}", fastrand::u64(..)) }
    }

    fn script(self) -> String {
        format!("{}/scripts/{}", env!("CARGO_MANIFEST_DIR"), self.name())
    }
}

impl Tenant {
    /// The flags that make this server the default channel.
    pub fn flags(&self) -> [String; 2] {
        let name = self.on.name();
        [format!("--default-channel={name}"), format!("--{name}-url={}", self.url)]
    }

    /// Starts a replica, and waits until it has reached its Broker's streams.
    pub async fn replica(&self, manifests: &str) -> Server {
        let server = self.start(manifests).await;
        if manifests.contains("kind: Broker") {
            server.ready("broker/default").await;
        }
        server
    }

    pub async fn start(&self, manifests: &str) -> Server {
        Server::start_in(&self.namespace, manifests, &self.flags().each_ref().map(String::as_str))
            .await
    }
}

/// A server or a cluster of three for one test, which may stop it.
pub struct OwnStreams {
    on: Streams,
    dir: TempDir,
    pub port: u16,
    nodes: u16,
}

impl OwnStreams {
    /// Chooses ports. They lie below the system's ephemeral range, so that none is taken before the
    /// server binds it.
    pub fn new(on: Streams) -> Self {
        let are_free = |first: &u16| {
            (first - 1..first + 8)
                .chain(first - 120..first - 112)
                .all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        };
        let port = std::iter::repeat_with(|| fastrand::u16(10_000..19_000)).find(are_free).unwrap();
        Self { on, dir: tempfile::tempdir().unwrap(), port, nodes: 1 }
    }

    pub async fn start(&self, settings: &[&str]) {
        self.script("start", 0, &[&[self.port.to_string().as_str()], settings].concat()).await;
    }

    pub async fn cluster(on: Streams) -> Self {
        let mut own = Self::new(on);
        own.nodes = 3;
        own.script("cluster", 0, &[&own.port.to_string()]).await;
        own
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The port of a cluster's node, from 1 to 3.
    pub fn port_of(&self, node: u16) -> u16 {
        self.port + 2 * node - 2
    }

    pub fn tenant(&self) -> Tenant {
        let scheme = if self.on == Streams::Nats { "nats://" } else { "amqp://guest:guest@" };
        let urls = (1..=self.nodes).map(|node| format!("{scheme}127.0.0.1:{}", self.port_of(node)));
        self.on.at(Vec::from_iter(urls).join(","))
    }

    /// Runs a command of the server's script, for a cluster's node or with 0 for the whole.
    pub async fn script(&self, command: &str, node: u16, arguments: &[&str]) -> String {
        run(Command::new(self.on.script()).arg(command).arg(self.folder(node)).args(arguments), "")
            .await
            .ok()
    }

    pub fn signal(&self, node: u16, signal: Signal) {
        let pid = std::fs::read_to_string(self.folder(node).join("pid")).unwrap();
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal).unwrap();
    }

    fn folder(&self, node: u16) -> PathBuf {
        if node == 0 { self.dir.path().into() } else { self.path(&node.to_string()) }
    }
}

impl Drop for OwnStreams {
    fn drop(&mut self) {
        let _ = std::process::Command::new(self.on.script())
            .arg("stop")
            .arg(self.dir.path())
            .arg("KILL")
            .status();
    }
}

/// Makes a module of tests that run the function on NATS and on RabbitMQ.
macro_rules! on_streams {
    ($name:ident) => {
        mod $name {
            use crate::harness::Streams;

            #[tokio::test]
            #[ignore = "needs NATS"]
            async fn on_nats() {
                super::$name(Streams::Nats).await;
            }

            #[tokio::test]
            #[ignore = "needs RabbitMQ"]
            async fn on_rabbitmq() {
                super::$name(Streams::Rabbitmq).await;
            }
        }
    };
}
pub(crate) use on_streams;
