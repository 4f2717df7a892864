use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

const SOURCES: &str = "sources.knative.dev";

#[tokio::test]
async fn a_ping_source_fires_with_its_data_and_overrides() {
    let sink = Sink::accepting();
    let spec = format!(
        "schedule: '* * * * * *', timezone: Asia/Tokyo, contentType: text/plain, dataBase64: aGk=, \
         ceOverrides: {{extensions: {{team: a}}}}, sink: {{uri: '{}'}}",
        sink.at("/")
    );
    let server = Server::start(&resource(SOURCES, "PingSource", "p", &spec)).await;
    let ticks = sink.requests("/", 2).await;
    let headers =
        ["ce-type", "ce-source", "ce-team", "content-type"].map(|name| ticks[0].header(name));
    assert_eq!(
        headers,
        [
            "dev.knative.sources.ping",
            "/apis/v1/namespaces/default/pingsources/p",
            "a",
            "text/plain"
        ]
    );
    assert_eq!(ticks[0].body, "hi");
    assert_ne!(ticks[0].header("ce-id"), ticks[1].header("ce-id"));
    assert_eq!(server.get("pingsource/p").await["status"]["sinkUri"], sink.at("/"));
}

#[tokio::test]
async fn an_api_server_source_tells_of_selected_changes_and_never_of_a_secrets_data() {
    let sink = Sink::accepting();
    let source = |name: &str, rest: &str| {
        resource(
            SOURCES,
            "ApiServerSource",
            name,
            &format!("sink: {{uri: '{}/{name}'}}, {rest}", sink.url),
        )
    };
    let secret = |name: &str, namespace: &str, label: &str, value: &str| {
        let metadata = format!(
            "name: {name}, namespace: {namespace}, labels: {{watch: {label}}}, annotations: {{copy: {value}}}"
        );
        format!(
            "---\n{{apiVersion: v1, kind: Secret, metadata: {{{metadata}}}, stringData: {{key: {value}}}}}\n"
        )
    };
    let selected =
        "resources: [{apiVersion: v1, kind: Secret, selector: {matchLabels: {watch: me}}}]";
    let everywhere = "mode: Resource, namespaceSelector: {}, resources: [{apiVersion: v1, kind: Secret}], \
                      filters: [{exact: {namespace: other}}]";
    let manifests = source("refs", selected)
        + &source("whole", everywhere)
        + &secret("old", "default", "me", "x");
    let server = Server::start(&manifests).await;
    let others =
        secret("unselected", "default", "not", "x") + &secret("far", "other", "me", "hunter2");
    server.apply(&(others + &secret("s", "default", "me", "one"))).await.ok();
    server.apply(&secret("s", "default", "me", "two")).await.ok();
    server.leat("delete secret s").await.ok();

    for (received, action) in
        sink.requests("/refs", 3).await.iter().zip(["add", "update", "delete"])
    {
        assert_eq!(received.header("ce-type"), format!("dev.knative.apiserver.ref.{action}"));
        assert_eq!(received.header("ce-subject"), "/apis/v1/namespaces/default/secrets/s");
        assert_eq!(
            received.json(),
            json!({"apiVersion": "v1", "kind": "Secret", "name": "s", "namespace": "default"})
        );
    }
    let whole = sink.first("/whole").await.json();
    assert_eq!((&whole["metadata"]["name"], whole.get("data")), (&json!("far"), None));
    assert!(!whole.to_string().contains("hunter2"));
}

#[tokio::test]
async fn a_sources_events_outlive_its_own_change_a_dead_sink_and_a_kill() {
    let mut sink = Sink::down();
    let source = |team: &str| {
        let watched = "resources: [{apiVersion: v1, kind: ConfigMap}]";
        let spec = format!(
            "{watched}, ceOverrides: {{extensions: {{team: {team}}}}}, sink: {{uri: '{}'}}",
            sink.at("/")
        );
        resource(SOURCES, "ApiServerSource", "s", &spec)
    };
    let changed = source("b") + "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: new}}";
    let mut server = Server::start(&source("a")).await;
    server.reload(&changed).await;
    server.condition("apiserversource/s", "SinkReachable", "False").await;
    server.crash_and_restart().await;
    sink.accept();
    assert_eq!(sink.first("/").await.header("ce-name"), "new");
}

#[tokio::test]
async fn a_removed_source_with_no_sink_holds_back_nothing_else() {
    let spec = "schedule: '* * * * * *', sink: {ref: {apiVersion: leat.dev/v1, kind: LogSink, name: none}}";
    let server = Server::start(&(broker("") + &resource(SOURCES, "PingSource", "p", spec))).await;
    server.condition("pingsource/p", "SinkReachable", "False").await;
    server.reload("").await;
    server.gone("broker/default").await;
    assert_eq!(server.condition("pingsource/p", "Ready", "False").await["reason"], "Draining");
}

fn ping(spec: &str, sink: &str) -> String {
    resource(SOURCES, "PingSource", "p", &format!("{spec}, sink: {sink}"))
}

fn watcher(kind: &str, spec: &str, sink: &str) -> String {
    let spec = format!("resources: [{{apiVersion: v1, kind: {kind}}}], sink: {sink}, {spec}");
    resource(SOURCES, "ApiServerSource", "s", &spec)
}

fn config_maps(numbers: std::ops::Range<u32>, size: usize) -> String {
    let one = |number| {
        let rest = format!("metadata: {{name: c{number}}}, data: {{a: a{}}}", "a".repeat(size));
        format!("---\n{{apiVersion: v1, kind: ConfigMap, {rest}}}\n")
    };
    numbers.map(one).collect()
}

fn uri(sink: &Sink) -> String {
    format!("{{uri: '{}'}}", sink.at("/"))
}

const MISSING: &str = "{ref: {apiVersion: leat.dev/v1, kind: LogSink, name: none}}";
const EACH_SECOND: &str = "schedule: '* * * * * *'";

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

async fn clock_passes(second: i64) {
    until("the clock", async || (now() > second).then_some(())).await;
}

/// Waits for a tick at or after `second`, and returns the second of every tick so far.
async fn ticks_until(sink: &Sink, second: i64) -> Vec<i64> {
    let time = |ping: &Received| ping.header("ce-time").parse::<jiff::Timestamp>().unwrap();
    until("a tick", async || {
        let ticks: Vec<_> = sink.received("/").iter().map(|ping| time(ping).as_second()).collect();
        (ticks.last() >= Some(&second)).then_some(ticks)
    })
    .await
}

#[track_caller]
fn assert_unbroken(ticks: &[i64]) {
    assert!(ticks.windows(2).all(|pair| pair[1] == pair[0] + 1), "{ticks:?}");
}

/// Waits for a change to the named resource, and returns every change so far, such as `add c1`.
async fn changes_until(sink: &Sink, name: &str) -> Vec<String> {
    let show = |change: &Received| {
        let action = change.header("ce-type").rsplit('.').next().unwrap();
        format!("{action} {}", change.header("ce-name"))
    };
    until(name, async || {
        let all = sink.received("/");
        let has_come = all.iter().any(|change| change.header("ce-name") == name);
        has_come.then(|| all.iter().map(show).collect())
    })
    .await
}

fn added(numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| format!("add c{number}")).collect()
}

#[tokio::test]
async fn each_tick_comes_once_however_close_to_it_the_source_is_edited() {
    let sink = Sink::accepting();
    let version = |edit: usize| {
        let schedule = ["* * * * * *", "*/1 * * * * *", "0-59 * * * * *"][edit / 2 % 3];
        ping(&format!("schedule: '{schedule}', data: '{edit}'"), &uri(&sink))
    };
    let server = Server::start(&version(0)).await;
    let end = ticks_until(&sink, 0).await[0] + 6;
    for edit in (1..).take_while(|_| now() < end) {
        server.reload(&version(edit)).await;
    }
    assert_unbroken(&ticks_until(&sink, now() + 1).await);
}

#[tokio::test]
async fn the_latest_tick_that_a_stop_has_missed_fires_at_the_start_and_only_then() {
    let sink = Sink::accepting();
    let mut server = Server::start(&ping(EACH_SECOND, &uri(&sink))).await;
    ticks_until(&sink, 0).await;
    // This schedule has two ticks a day, and both should pass while the server is stopped. If the
    // edit is too slow for that, it is tried again.
    let (first, manifest) = until("an edit in time", async || {
        let first = now() + 4;
        let (second, time) = (first % 60, jiff::Timestamp::from_second(first).unwrap());
        let schedule =
            format!("schedule: '{second},{} {} * * *'", second + 1, time.strftime("%M %H"));
        let manifest = ping(&schedule, &uri(&sink));
        (second < 59).then_some(())?;
        server.reload(&manifest).await;
        server.ready("pingsource/p").await;
        server.drained().await;
        server.stop(Signal::TERM).await.ok();
        if now() < first {
            return Some((first, manifest));
        }
        server.start_again().await;
        None
    })
    .await;
    clock_passes(first + 1).await;
    server.start_again().await;
    ticks_until(&sink, first + 1).await;
    server.process.logged("only the latest of them fires").await;

    server.stop(Signal::TERM).await.ok();
    server.start_again().await;
    server.reload(&manifest.replace("schedule", "data: again, schedule")).await;
    server.ready("pingsource/p").await;
    // A new schedule fires no ticks for the time before the edit.
    clock_passes(first + 3).await;
    let edited = now();
    server.reload(&ping(EACH_SECOND, &uri(&sink))).await;
    let mut ticks = ticks_until(&sink, edited + 1).await;
    ticks.retain(|tick| (first..=edited).contains(tick));
    assert_eq!(ticks, [first + 1]);
}

#[tokio::test]
async fn ticks_wait_for_a_full_outbox_through_an_edit_and_a_kill() {
    let sink = Sink::accepting();
    let spec = |letter: &str| format!("{EACH_SECOND}, data: {}", letter.repeat(6000));
    let mut server = Server::start_with(&ping(&spec("a"), MISSING), &["--disk-quota=16KB"]).await;
    until("ticks to wait", async || {
        (server.metric("source_waiting_events", &["pingsource/p"]).await >= 3.0).then_some(())
    })
    .await;
    server.condition("pingsource/p", "OutboxAccepting", "False").await;
    server.stop(Signal::KILL).await;
    server.write_manifests(&ping(&spec("b"), &uri(&sink)));
    server.start_again().await;
    let ticks = ticks_until(&sink, now()).await;
    let waited = sink.received("/").iter().take_while(|ping| ping.body[0] == b'a').count();
    assert!(waited >= 4, "{waited}");
    assert_unbroken(&ticks[..waited]);
    assert!(ticks.is_sorted_by(|a, b| a < b), "{ticks:?}");
}

#[tokio::test]
async fn changes_wait_for_a_full_outbox_and_one_that_can_never_fit_is_a_finding() {
    let sink = Sink::accepting();
    let source = |sink: &str| watcher("ConfigMap", "mode: Resource", sink);
    let mut server = Server::start_with(&source(MISSING), &["--disk-quota=32KB"]).await;
    let changes = config_maps(0..20, 3000) + &config_maps(99..100, 40_000);
    server.apply(&(changes + &config_maps(20..21, 0))).await.ok();
    server.condition("apiserversource/s", "OutboxAccepting", "False").await;
    assert_has(&server.leat("doctor").await.stdout, &["wait to enter its outbox"]);
    assert!(server.metric("source_waiting_events", &[]).await >= 10.0);
    server.process.logged("a source's events wait").await;

    server.crash_and_restart().await;
    server.reload(&source(&uri(&sink))).await;
    server.drained().await;
    assert_eq!(sink.received("/").len(), 21);
    assert_eq!(changes_until(&sink, "c20").await, added(0..21));
    server.condition("apiserversource/s", "OutboxAccepting", "True").await;
    server.process.logged("lost an event").await;
    server.crash_and_restart().await;
    server.condition("apiserversource/s", "NoEventLost", "False").await;
    assert_has(&server.leat("doctor").await.stdout, &["lost 1 event(s)", "can never fit"]);
    assert_eq!(server.metric("lost_records", &[]).await, 1.0);
    server.leat("doctor --acknowledge").await.ok();
    server.condition("apiserversource/s", "NoEventLost", "True").await;
}

#[tokio::test]
async fn a_source_that_leaves_the_files_first_sends_what_waited_for_its_outbox() {
    let mut sink = Sink::down();
    let source = watcher("ConfigMap", "mode: Resource", &uri(&sink));
    let server = Server::start_with(&source, &["--disk-quota=32KB"]).await;
    server.apply(&config_maps(0..40, 3000)).await.ok();
    server.reload("").await;
    server.apply(&config_maps(40..41, 0)).await.ok();
    sink.accept();
    server.gone("apiserversource/s").await;
    assert_eq!(changes_until(&sink, "c39").await, added(0..40));
}

#[tokio::test]
async fn no_change_is_missed_or_told_twice_through_edits_starts_and_kills() {
    let mut sink = Sink::down();
    let source = |round: u32, sink: &str| {
        watcher("ConfigMap", &format!("ceOverrides: {{extensions: {{round: '{round}'}}}}"), sink)
    };
    let mut server = Server::start(&source(0, MISSING)).await;
    for round in 0..4 {
        let first = round * 300;
        server.reload(&(source(round, MISSING) + &config_maps(0..first + 290, 0))).await;
        server.stop(Signal::KILL).await;
        server.write_manifests(&(source(round, MISSING) + &config_maps(0..first + 300, 0)));
        server.start_again().await;
    }
    sink.accept();
    server.reload(&(source(4, &uri(&sink)) + &config_maps(0..1201, 0))).await;
    let mut changes = changes_until(&sink, "c1200").await;
    changes.sort_by_key(|change| change.split_once(" c").unwrap().1.parse::<u32>().unwrap());
    assert_eq!(changes, added(0..1201));
    for change in sink.received("/") {
        let number: u32 = change.header("ce-name")[1..].parse().unwrap();
        assert_eq!(change.header("ce-round"), (number / 300).to_string());
    }
}

#[tokio::test]
async fn a_pod_that_went_with_the_server_is_told_of_as_deleted() {
    let sink = Sink::accepting();
    let program = "template: {spec: {containers: [{command: [sleep, '600']}]}}";
    let pod =
        resource(SOURCES, "ContainerSource", "c", &format!("{program}, sink: {}", uri(&sink)));
    let mut server = Server::start(&(watcher("Pod", "", &uri(&sink)) + &pod)).await;
    let gone = format!("delete {}", sink.first("/").await.header("ce-name"));
    server.crash_and_restart().await;
    let name = &gone["delete ".len()..];
    until(&gone, async || changes_until(&sink, name).await.contains(&gone).then_some(())).await;
}

#[tokio::test]
async fn an_installation_without_kafka_fires_and_says_that_it_shares_nothing() {
    let sink = Sink::accepting();
    let server = Server::start_with(&ping(EACH_SECOND, &uri(&sink)), &["--installation=a"]).await;
    ticks_until(&sink, 0).await;
    assert_has(
        &server.leat("doctor").await.stdout,
        &["each replica fires it", "--kafka-bootstrap"],
    );
}
