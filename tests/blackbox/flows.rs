use crate::harness::*;

const MESSAGING: &str = "messaging.knative.dev";

/// Replies with the event's own id, and its path added to the type.
fn stamping() -> impl Fn(Received) -> std::future::Ready<[(&'static str, String); 4]> + Clone {
    |received| {
        let (id, kind) = (
            received.header("ce-id").to_owned(),
            format!("{}{}", received.header("ce-type"), received.path),
        );
        std::future::ready([
            ("ce-specversion", "1.0".into()),
            ("ce-source", "/s".into()),
            ("ce-id", id),
            ("ce-type", kind),
        ])
    }
}

#[tokio::test]
async fn the_sequence_example_runs() {
    let (_check, check) = Process::listen(&["--reply", "order.checked"]).await;
    let (pricing, price) = Process::listen(&["--reply", "order.priced", "--fail-first", "1"]).await;
    let flags = [format!("--resolve=check={check}"), format!("--resolve=price={price}")];
    let server = Server::start_with(
        include_str!("../../examples/sequence/sequence.yaml"),
        &[&flags[0], &flags[1]],
    )
    .await;
    server.leat(&format!("send {} --type order.placed --data tea", server.broker_url())).await.ok();
    server.process.printed("    tea").await;
    assert_has(&server.process.stdout(), &["type: order.priced"]);
    pricing.printed("type: order.checked").await;
}

#[tokio::test]
async fn the_parallel_example_runs() {
    let (_screen, screen) = Process::listen(&["--reply", "order.flagged"]).await;
    let manifests = include_str!("../../examples/parallel/parallel.yaml");
    let server = Server::start_with(manifests, &[&format!("--resolve=screen={screen}")]).await;
    server.ready("parallel/fan-out").await;
    server.post([1], "order.placed").await;
    server.process.printed("type: order.placed").await;
    server.process.printed("type: order.flagged").await;
    let printed = server.process.stdout();
    assert!(
        printed
            .split("\n\n")
            .any(|event| event.contains("default/review") && event.contains("order.flagged"))
    );
}

#[tokio::test]
async fn every_kind_of_channel_fans_out_and_forwards_replies() {
    let sink = Sink::answering(stamping());
    for (group, kind) in
        [(MESSAGING, "Channel"), (MESSAGING, "InMemoryChannel"), ("leat.dev", "SledChannel")]
    {
        let subscription = |name: &str, rest: String| {
            let channel = format!("channel: {{apiVersion: {group}/v1, kind: {kind}, name: c}}");
            resource(
                MESSAGING,
                "Subscription",
                name,
                &format!("{channel}, subscriber: {{uri: '{}/{kind}/{name}'}}, {rest}", sink.url),
            )
        };
        let subscriptions =
            subscription("a", format!("reply: {{uri: '{}/{kind}/reply'}}", sink.url))
                + &subscription("b", String::new());
        let by_cluster_name = trigger("t", "http://c-kn-channel.default.svc.cluster.local", "");
        let server = Server::start(
            &(resource(group, kind, "c", "") + &subscriptions + &broker("") + &by_cluster_name),
        )
        .await;
        let url = server.address_of(&format!("{kind}/c")).await;
        assert_eq!(event(&server.http, &url, 1, "t").send().await.unwrap().status(), 202);
        server.post([2], "t").await;
        for path in ["a", "b", "reply"] {
            sink.gets(&format!("/{kind}/{path}"), [1, 2]).await;
        }
        assert_eq!(
            sink.first(&format!("/{kind}/reply")).await.header("ce-type"),
            format!("t/{kind}/a")
        );
    }
}

#[tokio::test]
async fn a_step_that_is_removed_drains_and_deleting_the_sequence_takes_its_parts() {
    let (sink, mut last) = (Sink::answering(stamping()), Sink::down());
    let sequence = |steps: &[String]| {
        let step = |uri: &String| {
            format!("{{uri: '{uri}', delivery: {{retry: 10000, backoffMax: PT0.2S}}}}")
        };
        let steps = steps.iter().map(step).collect::<Vec<_>>().join(", ");
        resource(
            "flows.knative.dev",
            "Sequence",
            "s",
            &format!("steps: [{steps}], reply: {{uri: '{}'}}", sink.at("/end")),
        )
    };
    let server = Server::start(&sequence(&[sink.at("/a"), last.at("/b")])).await;
    let url = server.address_of("sequence/s").await;
    event(&server.http, &url, 1, "t").send().await.unwrap();
    server.condition("sub/s-kn-sequence-1", "SubscriberReachable", "False").await;

    server.apply(&sequence(&[sink.at("/a")])).await.ok();
    server.ready("sequence/s").await;
    event(&server.http, &url, 2, "t").send().await.unwrap();
    assert_eq!(sink.first("/end").await.header("ce-type"), "t/a");
    last.answer(stamping());
    assert_eq!(sink.requests("/end", 2).await[1].header("ce-type"), "t/a/b");
    server.gone("sledchannel/s-kn-sequence-1").await;

    server.leat("delete sequence s").await.ok();
    assert_eq!(server.leat("get all -o name").await.ok(), "");
    let folder = server.path("leat-data/channels/sledchannels/default");
    until("the folders to go", async || folder.read_dir().unwrap().next().is_none().then_some(()))
        .await;
}

#[tokio::test]
async fn making_growing_and_shrinking_a_sequence_under_load_loses_nothing() {
    let (sink, steps) = (Sink::accepting(), Sink::answering(stamping()));
    let server = Server::start(&(broker("") + &trigger("t", &sink.at("/end"), ""))).await;
    let changes = async {
        let to_sequence = "broker: default, subscriber: {ref: {apiVersion: flows.knative.dev/v1, kind: Sequence, name: s}}";
        for length in [1, 5, 2, 4] {
            let steps = vec![format!("{{uri: '{}'}}", steps.at("/step")); length].join(", ");
            let spec = format!("steps: [{steps}], reply: {{uri: '{}'}}", sink.at("/end"));
            let sequence = resource("flows.knative.dev", "Sequence", "s", &spec);
            server
                .apply(&(sequence + &resource("eventing.knative.dev", "Trigger", "t", to_sequence)))
                .await
                .ok();
            server.ready("sequence/s").await;
        }
    };
    let posted = server.post_during(changes).await;
    sink.gets("/end", 0..posted).await;
}

fn sequence(uris: &[String], rest: &str) -> String {
    let step = |uri| format!("{{uri: '{uri}', delivery: {{retry: 10000, backoffMax: PT0.2S}}}}");
    let steps = uris.iter().map(step).collect::<Vec<_>>().join(", ");
    resource("flows.knative.dev", "Sequence", "s", &format!("steps: [{steps}], {rest}"))
}

fn feeding_the_sequence(spec: &str) -> String {
    let to = "subscriber: {ref: {apiVersion: flows.knative.dev/v1, kind: Sequence, name: s}}";
    resource("eventing.knative.dev", "Trigger", "t", &format!("broker: default, {to}, {spec}"))
}

#[tokio::test]
async fn a_mended_address_gets_the_backlog_also_after_its_step_has_moved() {
    let (sink, down) = (Sink::answering(stamping()), Sink::down());
    let end = format!("reply: {{uri: '{}'}}", sink.at("/end"));
    let server =
        Server::start(&sequence(&[sink.at("/a"), down.at("/b"), sink.at("/c")], &end)).await;
    let url = server.address_of("sequence/s").await;
    event(&server.http, &url, 1, "t").send().await.unwrap();
    server.condition("sub/s-kn-sequence-1", "SubscriberReachable", "False").await;
    for b in [down.at("/b"), sink.at("/b")] {
        server.apply(&sequence(&[sink.at("/a"), sink.at("/c"), b], &end)).await.ok();
        server.ready("sequence/s").await;
    }
    assert_eq!(sink.first("/end").await.header("ce-type"), "t/a/b/c");
    event(&server.http, &url, 2, "t").send().await.unwrap();
    assert_eq!(sink.requests("/end", 2).await[1].header("ce-type"), "t/a/c/b");
    server.gone("sub/s-kn-sequence-2").await;
    let names =
        [0, 3, 4].map(|n| format!("subscription.messaging.knative.dev/s-kn-sequence-{n}\n"));
    assert_eq!(server.leat("get subscriptions -o name").await.ok(), names.concat());
}

#[tokio::test]
async fn what_a_dropped_step_needs_stays_until_it_has_drained() {
    let (sink, mut down) = (Sink::answering(stamping()), Sink::down());
    let to_broker =
        "deadLetterSink: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";
    let first = format!("{{uri: '{}'}}", sink.at("/a"));
    let second = format!(
        "{{uri: '{}', delivery: {{retry: 10000, backoffMax: PT0.2S, {to_broker}}}}}",
        down.url
    );
    let flow =
        |steps: &str| resource("flows.knative.dev", "Sequence", "s", &format!("steps: [{steps}]"));
    let rest = broker("") + &trigger("t", &sink.at("/dead"), "filter: {attributes: {type: t/a}}");
    let server = Server::start(&(flow(&format!("{first}, {second}")) + &rest)).await;
    event(&server.http, &server.address_of("sequence/s").await, 1, "t").send().await.unwrap();
    server.condition("sub/s-kn-sequence-1", "SubscriberReachable", "False").await;
    // Once this unneeded Secret is gone, the server has also considered the other removed
    // resources.
    server.reload(&(flow(&first) + &secret("later", "a: b"))).await;
    server.reload(&flow(&first)).await;
    server.gone("secret/later").await;
    down.answer(|_| async { axum::http::StatusCode::BAD_REQUEST });
    sink.gets("/dead", [1]).await;
    server.gone("broker/default").await;
}

#[tokio::test]
async fn a_flow_is_paused_and_ordered_as_a_whole() {
    let sink = Sink::answering(|received| {
        let fails = received.index == 0;
        let reply = stamping()(received);
        async move { if fails { Err(axum::http::StatusCode::BAD_GATEWAY) } else { Ok(reply.await) } }
    });
    let (flow, feeder) = (sequence(&[sink.at("/a"), sink.at("/b")], ""), feeding_the_sequence(""));
    let ordered = |manifest: &str| annotated(manifest, "leat.dev/order", "key");
    let server = Server::start(&(broker("") + &ordered(&feeder) + &flow)).await;
    for told in
        [server.leat("validate -f manifests.yaml").await.stderr, server.leat("doctor").await.stdout]
    {
        assert_has(&told, &["Sequence default/s does not keep this order"]);
    }

    server.reload(&(broker("") + &ordered(&feeder) + &ordered(&flow))).await;
    server.leat("pause sequence/s").await.ok();
    for (number, kind) in [(0, "created"), (1, "cancelled")] {
        server.event(number, kind).header("ce-partitionkey", "k").send().await.unwrap();
    }
    server.leat("status t --wait-drained").await.ok();
    assert_has(
        &server.leat("status sequence/s").await.ok(),
        &["s-kn-sequence-1", "paused; ordered by key"],
    );
    assert!(sink.received("/a").is_empty());
    let part = server.leat("resume subscription/s-kn-sequence-0").await.refused();
    for told in [part, server.leat("doctor").await.stdout] {
        assert_has(&told, &["leat resume sequence/s"]);
    }
    server.leat("resume sequence/s").await.ok();
    let last = sink.requests("/b", 2).await;
    assert_eq!(Vec::from_iter(sink.received("/a").iter().map(Received::number)), [0, 0, 1]);
    assert_eq!((last[0].number(), last[0].header("ce-partitionkey")), (0, "k"));
}

#[tokio::test]
async fn only_brokers_spend_the_time_to_live_and_a_loop_of_channels_ends_too() {
    let rounds = Sink::answering(|received| async move {
        let (id, is_last) = (received.number(), received.path == "/c");
        let kind = if is_last && id == 100 { "done" } else { "t" };
        let id = (id + u32::from(is_last)).to_string();
        [
            ("ce-specversion", "1.0".into()),
            ("ce-source", "/s".into()),
            ("ce-type", kind.into()),
            ("ce-id", id),
        ]
    });
    let steps = ["/a", "/b", "/c"].map(|path| rounds.at(path));
    let back = "reply: {ref: {apiVersion: eventing.knative.dev/v1, kind: Broker, name: default}}";
    let done = Sink::accepting();
    let manifests = broker("")
        + &sequence(&steps, back)
        + &feeding_the_sequence("filter: {attributes: {type: t}}")
        + &trigger("done", &done.at("/"), "filter: {attributes: {type: done}}");
    let server = Server::start_with(&manifests, &["--default-channel=memory"]).await;
    server.post([1], "t").await;
    done.gets("/", [101]).await;

    let again = "reply: {ref: {apiVersion: flows.knative.dev/v1, kind: Sequence, name: s}}";
    server.apply(&sequence(&steps, again)).await.ok();
    server.ready("sequence/s").await;
    server.post([200], "t").await;
    let letters = until("a dead letter", async || server.dead_letters().await.pop()).await;
    assert_has(&letters["error"].to_string(), &["1000 channels without a Broker"]);
}

#[tokio::test]
async fn the_dead_letters_of_a_step_that_has_moved_can_be_redriven() {
    let (sink, mut down) = (Sink::answering(stamping()), Sink::down());
    let (once, next) = (
        format!("{{uri: '{}', delivery: {{retry: 0}}}}", down.at("/a")),
        format!("{{uri: '{}'}}", sink.at("/b")),
    );
    let flow =
        |steps: &str| resource("flows.knative.dev", "Sequence", "s", &format!("steps: [{steps}]"));
    let server = Server::start(&flow(&format!("{once}, {next}"))).await;
    event(&server.http, &server.address_of("sequence/s").await, 1, "t").send().await.unwrap();
    server.drained().await;
    server.reload(&flow(&format!("{next}, {once}"))).await;
    let part = "subscription/s-kn-sequence-0";
    until("it to be kept", async || {
        server.get(part).await.to_string().contains("/drained").then_some(())
    })
    .await;
    assert_has(&server.leat("dlq list sequence/s").await.ok(), &[part]);
    down.answer(stamping());
    server.leat(&format!("dlq redrive {part}")).await.ok();
    assert_eq!(sink.first("/b").await.header("ce-type"), "t/a");
    server.gone(part).await;
}

/// Both branches lead to the same endpoint, each with a different customer's credentials.
async fn a_removed_branch_keeps_its_own_credentials_and_reply(
    start: impl AsyncFnOnce(String) -> Server,
) {
    let (mut shared, replies) = (Sink::down(), Sink::accepting());
    let branch = |user: &str, rest: &str| {
        let uri = shared.at("/").replace("//", &format!("//{user}:{user}@"));
        format!(
            "{{subscriber: {{uri: '{uri}'}}, delivery: {{retry: 10000, backoffMax: PT0.2S}}, {rest}}}"
        )
    };
    let flow = |branches: &[String]| {
        resource(
            "flows.knative.dev",
            "Parallel",
            "p",
            &format!("branches: [{}]", branches.join(", ")),
        )
    };
    let server = start(flow(&[branch("eu", ""), branch("us", "")])).await;
    event(&server.http, &server.address_of("parallel/p").await, 1, "t").send().await.unwrap();
    server.reload(&flow(&[branch("us", &format!("reply: {{uri: '{}'}}", replies.url))])).await;
    server.ready("parallel/p").await;
    shared.answer(stamping());
    server.gone("subscription/p-kn-parallel-0").await;
    server.drained().await;
    let mut users = Vec::from_iter(
        shared.received("/").iter().map(|received| received.header("authorization").to_owned()),
    );
    users.sort();
    assert_eq!(
        (users, replies.received("/").len()),
        (vec!["Basic ZXU6ZXU=".into(), "Basic dXM6dXM=".into()], 1)
    );
}

#[tokio::test]
async fn a_removed_branch_keeps_its_own_credentials_and_reply_on_sled() {
    a_removed_branch_keeps_its_own_credentials_and_reply(async |manifests| {
        Server::start(&manifests).await
    })
    .await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_removed_branch_keeps_its_own_credentials_and_reply_on_kafka() {
    let start = async |manifests: String| {
        let mut server = Kafka::shared().replica("").await;
        server.flags.push("--default-channel=kafka".into());
        server.write_manifests(&manifests);
        server.crash_and_restart().await;
        server
    };
    a_removed_branch_keeps_its_own_credentials_and_reply(start).await;
}

on_streams!(a_removed_branch_on_streams);
async fn a_removed_branch_on_streams(on: Streams) {
    let start = async |manifests: String| on.shared().replica(&manifests).await;
    a_removed_branch_keeps_its_own_credentials_and_reply(start).await;
}
