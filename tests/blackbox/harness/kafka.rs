use std::net::TcpListener;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::{Process, Server, run};

pub const KAFKA_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kafka");

/// A Kafka, and a namespace that no other test uses on it.
pub struct Kafka {
    pub bootstrap: String,
    pub namespace: String,
}

impl Kafka {
    /// Uses the Kafka that `scripts/kafka` has started for all tests.
    pub fn shared() -> Self {
        Self::at(std::env::var("KAFKA_BOOTSTRAP").expect("see CONTRIBUTING.md"))
    }

    /// Starts a mock cluster. Clients cannot create topics on it, so the Broker's topics are
    /// created here.
    pub fn mock() -> (Self, MockCluster<'static, DefaultProducerContext>) {
        let cluster = MockCluster::new(1).unwrap();
        let kafka = Self::at(cluster.bootstrap_servers());
        cluster.create_topic(&kafka.topic(), 3, 1).unwrap();
        cluster.create_topic(&kafka.dead_letter_topic(), 1, 1).unwrap();
        (kafka, cluster)
    }

    pub fn at(bootstrap: String) -> Self {
        Self { bootstrap, namespace: format!("n{:x}", fastrand::u64(..)) }
    }

    /// The topic of the Broker `default`.
    pub fn topic(&self) -> String {
        format!("knative-broker-{}-default", self.namespace)
    }

    pub fn dead_letter_topic(&self) -> String {
        self.topic() + ".leat-dead-letters"
    }

    pub async fn replica(&self, manifests: &str) -> Server {
        Server::start_in(&self.namespace, manifests, &["--kafka-bootstrap", &self.bootstrap]).await
    }

    /// Starts a replica whose Brokers and Channels are all on Kafka.
    pub async fn for_all(&self, manifests: &str) -> Server {
        let flags = ["--kafka-bootstrap", &self.bootstrap, "--default-channel=kafka"];
        let server = Server::start_in(&self.namespace, manifests, &flags).await;
        server.ready("broker/default").await;
        server
    }

    pub fn config(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.bootstrap).clone()
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    /// Creates a topic with one replica.
    pub async fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let mut new = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
        new.config.extend(settings);
        self.admin().create_topics([&new], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    /// Runs one of Kafka's own tools.
    pub async fn tool(&self, class: &str, words: &str) -> String {
        let mut tool = Command::new(KAFKA_SCRIPT);
        tool.args([
            "tool",
            &format!("org.apache.kafka.tools.{class}"),
            "--bootstrap-server",
            &self.bootstrap,
        ]);
        run(tool.args(words.split(' ')), "").await.ok()
    }

    /// Writes each line as a record, with kcat.
    pub async fn write(&self, topic: &str, flags: &[&str], lines: &str) {
        run(
            Command::new("kcat").args(["-b", &self.bootstrap, "-P", "-t", topic]).args(flags),
            lines,
        )
        .await
        .ok();
    }

    /// Waits for `count` records, as kcat shows them in JSON, with the headers as a mapping.
    pub async fn read(&self, topic: &str, count: usize) -> Vec<Value> {
        let mut kcat = Command::new("kcat");
        kcat.args(["-b", &self.bootstrap, "-C", "-J", "-t", topic, "-c", &count.to_string()]);
        let record = |line: &str| {
            let mut record: Value = serde_json::from_str(line).unwrap();
            let flat = record["headers"].as_array().cloned().unwrap_or_default();
            record["headers"] =
                flat.chunks(2).map(|pair| (pair[0].as_str().unwrap(), pair[1].clone())).collect();
            record
        };
        run(&mut kcat, "").await.ok().lines().map(record).collect()
    }
}

/// A real Kafka for one test, which may stop it or give it other listeners.
pub struct OwnKafka {
    pub dir: TempDir,
    /// The first port is the plaintext listener's and the last is the controller's. A test may use
    /// the others for more listeners.
    pub ports: [u16; 5],
    pub settings: Vec<String>,
    process: Option<Process>,
}

impl OwnKafka {
    pub fn new() -> Self {
        // These ports lie below the system's ephemeral range, so that none is taken before Kafka
        // binds it.
        let free = std::iter::repeat_with(|| fastrand::u16(20_000..32_000));
        let mut free = free.filter_map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
        let ports =
            [(); 5].map(|()| free.next().unwrap()).map(|held| held.local_addr().unwrap().port());
        Self { dir: tempfile::tempdir().unwrap(), ports, settings: Vec::new(), process: None }
    }

    pub fn client(&self) -> Kafka {
        Kafka::at(format!("127.0.0.1:{}", self.ports[0]))
    }

    pub async fn start(&mut self) {
        let mut command = Command::new(KAFKA_SCRIPT);
        command.arg("run").arg(self.dir.path()).arg(self.ports[0].to_string()).args(&self.settings);
        let process = Process::spawn(command.env("CONTROLLER_PORT", self.ports[4].to_string()));
        self.process.insert(process).logged("Kafka Server started").await;
    }

    pub async fn stop(&mut self, signal: Signal) {
        let mut process = self.process.take().unwrap();
        process.signal(signal);
        process.wait().await;
    }
}

/// The three brokers of `scripts/kafka cluster`, for one test.
pub struct KafkaCluster {
    dir: TempDir,
    port: u16,
}

impl KafkaCluster {
    pub async fn start() -> Self {
        let are_free = |first: &u16| {
            (*first..first + 6).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        };
        let port = std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).find(are_free).unwrap();
        let cluster = Self { dir: tempfile::tempdir().unwrap(), port };
        let mut command = Command::new(KAFKA_SCRIPT);
        run(command.arg("cluster").arg(cluster.dir.path()).arg(port.to_string()), "").await.ok();
        cluster
    }

    pub fn client(&self) -> Kafka {
        Kafka::at([0, 2, 4].map(|step| format!("127.0.0.1:{}", self.port + step)).join(","))
    }

    pub fn kill(&self, node: u8) {
        let pid = std::fs::read_to_string(self.dir.path().join(format!("{node}/pid"))).unwrap();
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    }

    pub async fn resume(&self, node: u8) {
        let mut command = Command::new(KAFKA_SCRIPT);
        run(command.arg("resume").arg(self.dir.path().join(node.to_string())), "").await.ok();
    }
}

impl Drop for KafkaCluster {
    fn drop(&mut self) {
        let _ = std::process::Command::new(KAFKA_SCRIPT).arg("stop").arg(self.dir.path()).status();
    }
}
