//! Plays a script against the real binary.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{self, InCluster};
use super::consumer::consume;
use super::history::{Disruption, History, Tick};
use super::oracle::{Fault, Oracle, Violation};
use super::reports::{check_status, check_trace, overdue_in_silence};
use super::script::{Change, Step, to_text};
use super::topology::{Id, TOKEN, Topology, Way, holder_name};
use crate::harness::*;

/// Small segments, so that they are started and deleted all the time.
const DISK_QUOTA: &str = "--disk-quota=8MiB";
const TRACES: usize = 3;
/// Bounds the events of a step, however slow the machine is.
const POSTS_PER_PRODUCER: usize = 25;
const COLLECTIONS: [&str; 9] = [
    "flows.knative.dev/v1/sequences",
    "flows.knative.dev/v1/parallels",
    "messaging.knative.dev/v1/channels",
    "eventing.knative.dev/v1/brokers",
    "eventing.knative.dev/v1/triggers",
    "messaging.knative.dev/v1/subscriptions",
    "eventing.knative.dev/v1alpha1/eventtransforms",
    "eventing.knative.dev/v1alpha1/eventpolicies",
    "leat.dev/v1/pullsinks",
];

#[derive(Debug, Clone)]
pub enum Backend {
    Memory,
    Sled,
    /// With its address.
    Kafka(String),
    /// With the flags that choose the server.
    Streams([String; 2]),
    /// The same without a retention, so that RabbitMQ's streams rotate all the time. Nothing can be traced.
    Forgetful([String; 2]),
    /// Two replicas in a cluster, with the same flags.
    Cluster([String; 2]),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    /// Reloads and applies that changed something.
    pub edits: u64,
    pub kills: u64,
    pub accepted: u64,
    pub requests: u64,
}

struct Run {
    backend: Backend,
    namespace: String,
    server: Server,
    cluster: Option<InCluster>,
    api: Api,
    sink: Sink,
    history: History,
    topology: Topology,
    /// Where each holder that there has been takes events.
    paths: BTreeMap<Id, String>,
    redrives: Vec<Process>,
    /// The consumer of each PullSink that there has been, by its part and address.
    consumers: BTreeMap<(Id, u32), AbortOnDropHandle<()>>,
    pull_base: watch::Sender<String>,
    /// The events from this number on have not been traced yet.
    untraced: usize,
    counts: Counts,
}

/// The sleeps in here choose moments; nothing waits on them.
pub async fn play(script: &[Step], backend: &Backend) -> Result<Counts, Vec<Violation>> {
    let played = async {
        let mut run = Run::start(backend, to_text(script).contains("Outside")).await;
        for step in script.iter().chain([&Step::Settle]) {
            Box::pin(run.step(step)).await?;
        }
        let record = run.history.lock();
        let accepted = record.posts.iter().filter(|post| post.is_accepted).count() as u64;
        Ok(Counts { accepted, requests: record.receipts.len() as u64, ..run.counts })
    };
    AssertUnwindSafe(played).catch_unwind().await.unwrap_or_else(|panic| {
        Err(vec![(Fault::Stuck, panic.downcast_ref::<String>().cloned().unwrap_or_default())])
    })
}

impl Run {
    async fn start(backend: &Backend, has_outside: bool) -> Self {
        let (history, namespace) = (History::default(), format!("n{:x}", fastrand::u64(..)));
        let answering = history.clone();
        let sink =
            Sink::answering(move |received| std::future::ready(answering.answer_all(&received)));
        let mut flags = match backend {
            Backend::Memory => vec!["--default-channel=memory"],
            Backend::Sled => vec![DISK_QUOTA],
            Backend::Kafka(at) => vec!["--default-channel=kafka", "--kafka-bootstrap", at],
            Backend::Forgetful([channel, url]) => vec![channel, url, "--retention=1s"],
            Backend::Streams(flags) | Backend::Cluster(flags) => {
                flags.iter().map(String::as_str).collect()
            }
        };
        // An earlier release would refuse the flag.
        flags.extend(has_outside.then_some("--external-allow=127.0.0.1"));
        let (cluster, server) = if let Backend::Cluster(_) = backend {
            let (cluster, first) = InCluster::start(&namespace, &secrets(&sink), &flags).await;
            (Some(cluster), first)
        } else {
            (None, Server::start_in(&namespace, &secrets(&sink), &flags).await)
        };
        history.lock().has_piecemeal_edits = cluster.is_some();
        let pull_base = watch::Sender::new(server.url_of("pullsinks", ""));
        history.lock().begin_version(Topology::default());
        let api = cluster
            .as_ref()
            .map_or_else(|| Api::of(&server), |cluster| cluster.kubernetes.api.clone());
        let backend = backend.clone();
        let (topology, paths, redrives, untraced, counts) = Default::default();
        Self {
            backend,
            namespace,
            server,
            cluster,
            api,
            sink,
            history,
            topology,
            paths,
            redrives,
            untraced,
            counts,
            pull_base,
            consumers: BTreeMap::new(),
        }
    }

    async fn step(&mut self, step: &Step) -> Result<(), Vec<Violation>> {
        match step {
            Step::Post(holder, count) => {
                for _ in 0..*count {
                    self.post(*holder).await;
                }
            }
            Step::Reload(changes) => self.edit(changes, false).await,
            Step::Apply(changes) => self.edit(changes, true).await,
            Step::Kill(changes, delay) => self.kill(changes, *delay, false).await,
            Step::KillTwice(changes, delay) => self.kill(changes, *delay, true).await,
            Step::Fail(part) => _ = self.history.lock().failing.insert(*part),
            Step::Mend(part) => _ = self.history.lock().failing.remove(part),
            Step::Redrive(id) => {
                let mut parts = self.topology.parts().filter(|(_, part)| part.id == *id);
                if let Some(name) = parts.find_map(|(holder, part)| holder.subscriber_name(part)) {
                    let mut redrive = self.server.client_command(&format!("dlq redrive {name}"));
                    self.redrives.push(Process::spawn(&mut redrive));
                }
            }
            Step::Erase(back) => self.erase(*back).await,
            Step::Restore => self.restore().await,
            Step::Settle => return self.settle().await,
        }
        Ok(())
    }

    async fn edit(&mut self, changes: &[Change], may_apply: bool) {
        let changes = &self.possible(changes);
        let (before, began) = (self.topology.clone(), self.begin_edit(changes));
        let (names, manifests) = (self.names(&self.topology), self.manifests());
        let paths = self.under_load(&before, async {
            if let Some(cluster) = &self.cluster {
                cluster.edit(&self.documents(&before), &self.documents(&self.topology)).await;
                return self.confirm(&before).await;
            }
            // An apply takes away nothing that the files have declared.
            if may_apply
                && self.names(&before).is_subset(&names)
                && self.paused(&before).is_subset(&self.paused(&self.topology))
            {
                self.server.apply(&manifests).await.ok();
                self.confirm(&before).await;
            }
            self.server.reload(&manifests).await;
            self.confirm(&before).await
        });
        let paths = paths.await;
        self.paths.extend(paths);
        for change in changes {
            if let Change::Readdress(part) = change {
                self.note_disruption(began, Some(*part));
            }
        }
        // In a cluster, a new subscriber's partitions are shared out once the second replica has joined, which cuts
        // attempts short. A new name or a flow's new first step also subscribes before the old one is closed.
        let may_subscribe = |change: &Change| match change {
            Change::Remove(part) => {
                before.holder_of(*part).is_some_and(|id| before.holders[&id].kind.is_flow())
            }
            Change::RemoveHolder(_)
            | Change::Refilter(..)
            | Change::Readdress(_)
            | Change::Pause(..) => false,
            _ => true,
        };
        if self.cluster.is_some() && changes.iter().any(may_subscribe) {
            self.note_disruption(began, None);
        }
    }

    fn possible(&self, changes: &[Change]) -> Vec<Change> {
        changes
            .iter()
            .filter(|change| self.cluster.is_none() || cluster::is_possible(change, &self.topology))
            .cloned()
            .collect()
    }

    /// Kills the leader in the middle of an edit, and in most cases the API server too. Events are posted throughout.
    async fn kill_in_cluster(&mut self, changes: &[Change], delay: Duration) {
        let (before, changes) = (self.topology.clone(), self.possible(changes));
        let began = self.begin_edit(&changes);
        let (old, new, takes_api_server) =
            (self.documents(&before), self.documents(&self.topology), self.counts.kills % 5 != 4);
        let _ = self
            .under_load(&before, timeout(delay, self.cluster.as_ref().unwrap().edit(&old, &new)))
            .await;
        self.cluster.as_mut().unwrap().crash(&mut self.server, takes_api_server).await;
        self.counts.kills += 1 + u64::from(takes_api_server);
        let cluster = self.cluster.as_ref().unwrap();
        let paths = self.under_load(&before, async {
            if takes_api_server {
                cluster.kubernetes.api_server("resume").await;
            }
            cluster.kubernetes.route_operations(&self.server).await;
            cluster.edit(&old, &new).await;
            self.confirm(&before).await
        });
        let paths = paths.await;
        self.paths.extend(paths);
        self.note_disruption(began, None);
    }

    async fn kill(&mut self, changes: &[Change], delay: u64, is_twice: bool) {
        if matches!(self.backend, Backend::Memory) {
            // It is meant to lose its events then.
            return self.edit(changes, false).await;
        }
        let (before, delay) = (self.topology.clone(), Duration::from_micros(delay));
        if self.cluster.is_some() {
            return self.kill_in_cluster(changes, delay).await;
        }
        let began = self.history.lock().tick();
        if !is_twice {
            self.begin_edit(changes);
        }
        self.under_load(&before, async {
            self.server.write_manifests(&self.manifests());
            self.server.process.signal(Signal::HUP);
            sleep(delay).await;
            self.server.process.signal(Signal::KILL);
        })
        .await;
        self.server.process.wait().await;
        self.counts.kills += 1;
        if is_twice {
            self.begin_edit(changes);
            self.server.write_manifests(&self.manifests());
            let mut starting = Process::spawn(&mut self.server.command());
            sleep(delay).await;
            starting.signal(Signal::KILL);
            starting.wait().await;
            self.counts.kills += 1;
        }
        self.start_after_kill(&before, began).await;
    }

    /// Other events can be repeated, if their attempts are under way for too long or their replies wait.
    async fn erase(&mut self, back: usize) {
        let (number, began) = {
            let mut record = self.history.lock();
            let Some(number) = record.posts.len().checked_sub(back + 1) else { return };
            record.posts[number].is_accepted = false;
            record.erased.insert(number as u32);
            (number, record.tick())
        };
        self.under_load(&self.topology, self.server.leat(&format!("erase --id {number} --yes")))
            .await
            .ok();
        self.server.leat(&format!("search --id {number}")).await.refused();
        self.note_disruption(began, None);
    }

    async fn restore(&mut self) {
        let began = self.history.lock().tick();
        let folder = self.server.path("");
        let unscoped =
            async |command: &str| run(leat(&[command, "copy"]).current_dir(&folder), "").await.ok();
        unscoped("backup").await;
        self.server.stop(Signal::KILL).await;
        self.counts.kills += 1;
        std::fs::remove_dir_all(self.server.path("leat-data")).unwrap();
        let said = unscoped("restore").await;
        assert!(!said.contains("problem"), "{said}");
        let before = self.topology.clone();
        self.start_after_kill(&before, began).await;
    }

    async fn start_after_kill(&mut self, before: &Topology, began: Tick) {
        self.server.start_again().await;
        self.api = Api::of(&self.server);
        self.pull_base.send_replace(self.server.url_of("pullsinks", ""));
        let paths = self.confirm(before).await;
        self.paths.extend(paths);
        self.note_disruption(began, None);
    }

    async fn settle(&mut self) -> Result<(), Vec<Violation>> {
        let rows = self.items("status").await;
        let mut violations = check_status(&self.history.lock(), &rows);
        // Each event is either delivered, or its subscriber comes to the doctor's notice.
        until("the doctor to name each subscriber with an overdue event", async || {
            if overdue_in_silence(&self.history.lock(), &[]).is_empty() {
                return Some(());
            }
            let findings = self.items("doctor").await;
            overdue_in_silence(&self.history.lock(), &findings).is_empty().then_some(())
        })
        .await;
        self.history.lock().failing.clear();
        let everything = self.topology.parts().map(|(_, part)| part.id);
        let everything = everything.chain(self.topology.holders.keys().copied());
        self.edit(&Vec::from_iter(everything.map(|id| Change::Pause(id, false))), false).await;
        for removed in self.resources().await {
            if removed["metadata"]["annotations"]["leat.dev/paused"] == "true" {
                // It may have drained and gone meanwhile.
                self.server.leat(&format!("resume {}", name_of(&removed))).await;
            }
        }
        join_all(self.redrives.drain(..).map(async |mut redrive| redrive.wait().await)).await;
        self.server.drained().await;
        until("what was removed to go", async || self.has_nothing_draining().await.then_some(()))
            .await;

        // A part that was kept for its dead letters may be going just now.
        let letters = until("status and the list to agree on the dead letters", async || {
            let (rows, list) =
                (self.items("status").await, self.server.leat("dlq list -o json").await);
            let letters =
                serde_json::from_str::<Value>(&list.stdout).ok()?["items"].as_array()?.clone();
            let counted: u64 = rows.iter().map(|row| row["dead"].as_u64().unwrap()).sum();
            let is_counted =
                |letter: &&Value| rows.iter().any(|row| row["channel"] == letter["channel"]);
            (counted == letters.iter().filter(is_counted).count() as u64).then_some(letters)
        })
        .await;
        let letter = |listed: &Value| {
            let [number, url] = ["id", "destination"].map(|field| listed[field].as_str().unwrap());
            // The part's id begins the path of a sink, or the name of a processor.
            let part = url.split('/').skip(3).find_map(|word| word.split('-').next()?.parse().ok());
            (number.parse().unwrap(), part.unwrap())
        };
        let letters = HashSet::from_iter(letters.iter().map(letter));
        violations.extend(Oracle::judge(&self.history.lock(), &letters));
        for number in self.sample_to_trace() {
            // A trace that says that it could not read some channel makes no claim about that.
            let trace = until("a trace that has read every channel", async || {
                Some(self.server.json(&format!("trace {number}")).await)
                    .filter(|trace| trace["unknown"].as_array().is_none_or(Vec::is_empty))
            })
            .await;
            violations.extend(check_trace(&self.history.lock(), number, &trace));
        }
        violations.sort_by_key(|(fault, _)| *fault);
        if violations.is_empty() { Ok(()) } else { Err(violations) }
    }

    fn begin_edit(&mut self, changes: &[Change]) -> Tick {
        let (after, mut record) = (self.topology.after(changes), self.history.lock());
        if after != self.topology {
            self.counts.edits += 1;
            record.begin_version(after.clone());
        }
        if !matches!(self.backend, Backend::Sled) {
            record
                .unlisted
                .extend(self.topology.holders.keys().filter(|id| !after.holders.contains_key(id)));
        }
        for (_, part) in after.parts().filter(|(_, part)| part.way == Way::Pulled) {
            let (key, base) = ((part.id, part.address), self.pull_base.subscribe());
            let start =
                || AbortOnDropHandle::new(tokio::spawn(consume(self.history.clone(), base, key)));
            self.consumers.entry(key).or_insert_with(start);
        }
        self.topology = after;
        record.now
    }

    /// Waits until the latest version is in force, and returns where its holders take events.
    async fn confirm(&self, before: &Topology) -> BTreeMap<Id, String> {
        let declared = self.names(&self.topology);
        let resources = until("the edit to be in force", async || {
            let all = self.resources().await;
            let names = BTreeSet::from_iter(all.iter().map(name_of));
            let is_current = |resource: &Value| {
                let (metadata, status) = (&resource["metadata"], &resource["status"]);
                let mut conditions = status["conditions"].as_array().into_iter().flatten();
                let ready = conditions
                    .find(|condition| condition["type"] == "Ready")
                    .unwrap_or(&Value::Null);
                let is_part = metadata["ownerReferences"][0].is_object();
                let is_meant = declared.contains(&name_of(resource))
                    || (is_part && metadata["deletionTimestamp"].is_null());
                status["observedGeneration"] == metadata["generation"]
                    && if is_meant {
                        ready["status"] == "True"
                    } else {
                        ready["reason"] == "Draining"
                    }
            };
            (declared.is_subset(&names) && all.iter().all(is_current)).then_some(all)
        })
        .await;
        // A pause is an annotation, which no generation shows.
        let paused = self.paused(&self.topology);
        for name in (&self.paused(before) ^ &paused).intersection(&declared) {
            let is_in_force =
                |row: &Value| row["exists"] == false || row["paused"] == paused.contains(name);
            until("a pause to be in force", async || {
                let status = self.server.json(&format!("status {name}")).await;
                let mut rows = status["items"].as_array().into_iter().flatten();
                (rows.all(is_in_force) && status["lagging"] != true).then_some(())
            })
            .await;
        }
        self.history.lock().confirm_version();
        let path = |id: &Id| {
            let holder =
                resources.iter().find(|resource| resource["metadata"]["name"] == holder_name(*id));
            let url: url::Url =
                holder.unwrap()["status"]["address"]["url"].as_str().unwrap().parse().unwrap();
            (*id, url.path().to_owned())
        };
        self.topology.holders.keys().map(path).collect()
    }

    /// Posts to the holders that differ from `before`, and to the first, for as long as `work` takes.
    async fn under_load<T>(&self, before: &Topology, work: impl Future<Output = T>) -> T {
        let is_edited = |id: &&Id| before.holders.get(id) != self.topology.holders.get(id);
        let first = before.holders.keys().take(1);
        let holders: Vec<_> = before.holders.keys().filter(is_edited).chain(first).collect();
        let is_done = Cell::new(false);
        let produce = async |holder: &&Id| {
            for _ in (0..POSTS_PER_PRODUCER).take_while(|_| !is_done.get()) {
                self.post(**holder).await;
            }
        };
        let work = async {
            let outcome = work.await;
            is_done.set(true);
            outcome
        };
        tokio::join!(work, join_all(holders.iter().map(produce))).0
    }

    async fn post(&self, holder: Id) {
        if let Some(path) = self.paths.get(&holder) {
            let second = self.cluster.as_ref().filter(|_| self.history.lock().posts.len() % 2 == 1);
            let url = format!(
                "http://{}{path}",
                second.map_or(&self.server, |cluster| &cluster.second).address("events")
            );
            let _ = self.history.post(&self.server.http, holder, &url).await;
        }
    }

    async fn has_nothing_draining(&self) -> bool {
        let is_draining = |resource: &Value| resource["metadata"]["deletionTimestamp"].is_string();
        // A flow's part may stay for as long as it has dead letters.
        let is_kept = |resource: &Value| {
            resource["metadata"]["annotations"]["flows.leat.dev/drained"].is_string()
        };
        !self.resources().await.iter().any(|resource| is_draining(resource) && !is_kept(resource))
    }

    fn sample_to_trace(&mut self) -> Vec<u32> {
        let record = self.history.lock();
        let numbers =
            (self.untraced..record.posts.len()).filter(|number| record.posts[*number].is_accepted);
        let mut random = fastrand::Rng::with_seed(self.untraced as u64);
        self.untraced = record.posts.len();
        let count = if let Backend::Forgetful(_) = self.backend { 0 } else { TRACES };
        random.choose_multiple(numbers.map(|number| number as u32), count)
    }

    fn note_disruption(&self, from: Tick, part: Option<Id>) {
        let mut record = self.history.lock();
        let until = record.tick();
        record.disruptions.push(Disruption { from, until, part });
    }

    /// Flows come first, since their parts are sure to be there once they say so.
    async fn resources(&self) -> Vec<Value> {
        let mut all = Vec::new();
        for collection in COLLECTIONS {
            all.extend(
                self.api
                    .list(&format!("/apis/{collection}"))
                    .await
                    .into_iter()
                    .map(cluster::as_if_standalone),
            );
        }
        all
    }

    async fn items(&self, words: &str) -> Vec<Value> {
        serde_json::from_value(self.server.json(words).await["items"].take()).unwrap_or_default()
    }

    fn documents(&self, topology: &Topology) -> Vec<Value> {
        topology.manifests(&self.namespace, &self.sink.url)
    }

    fn manifests(&self) -> String {
        let documents = self.documents(&self.topology);
        let documents: String =
            documents.iter().map(|document| format!("---\n{document}\n")).collect();
        secrets(&self.sink) + &documents
    }

    fn names(&self, topology: &Topology) -> BTreeSet<String> {
        topology.manifests("", "").iter().map(name_of).collect()
    }

    fn paused(&self, topology: &Topology) -> BTreeSet<String> {
        let is_paused =
            |resource: &&Value| resource["metadata"]["annotations"]["leat.dev/paused"] == "true";
        topology.manifests("", "").iter().filter(is_paused).map(name_of).collect()
    }
}

fn secrets(sink: &Sink) -> String {
    let client = format!("token_url: '{}', client_id: a, client_secret: b", sink.at("/token"));
    secret("tokens", &format!("producer: {TOKEN}")) + &secret("client", &client)
}

fn name_of(resource: &Value) -> String {
    let (kind, name) = (resource["kind"].as_str(), resource["metadata"]["name"].as_str());
    format!("{}/{}", kind.unwrap().to_lowercase(), name.unwrap())
}
