use crate::harness::*;

const MESSAGING: &str = "messaging.knative.dev";

async fn address_of(server: &Server, resource: &str) -> String {
    server.ready(resource).await;
    server.get(resource).await["status"]["address"]["url"].as_str().unwrap().to_owned()
}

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
        let url = address_of(&server, &format!("{kind}/c")).await;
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
    let url = address_of(&server, "sequence/s").await;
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
