//! Every address here is on loopback. The rule itself is tested as a pure function.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

fn outside() -> String {
    with(&broker(""), &[("external", "true")])
}

#[tokio::test]
async fn an_address_that_is_not_public_gets_nothing_until_it_is_allowed() {
    let sink = Sink::answering(|_| async {
        ([("ce-specversion", "1.0"), ("ce-id", "9"), ("ce-source", "/x"), ("ce-type", "reply")], ())
    });
    let (port, once) = (sink.url.rsplit(':').next().unwrap(), "delivery: {retry: 0}");
    let hosts =
        [("name", "localhost"), ("decimal", "2130706433"), ("mapped", "[::ffff:127.0.0.1]")];
    let mut manifests = outside()
        + &with(
            &trigger("own", &sink.at("/own"), ""),
            &[("external", "false"), ("replies", "ignore")],
        );
    manifests += &(trigger_to("LogSink", "log", "") + &resource("leat.dev", "LogSink", "log", ""));
    manifests.extend(
        hosts.map(|(name, host)| trigger(name, &format!("http://{host}:{port}/{name}"), once)),
    );
    let mut server = Server::start(&manifests).await;
    let headers = [
        ("baggage", "user=1"),
        ("x-request-id", "r"),
        ("knative-x", "k"),
        ("ce-knativekafkaoffset", "5"),
        ("ce-mine", "m"),
    ];
    status_of(
        headers
            .iter()
            .fold(server.event(1, "t"), |request, (name, value)| request.header(*name, *value)),
    )
    .await;
    assert_eq!(sink.first("/own").await.header("baggage"), "user=1");
    for (name, _) in hosts {
        assert_has(
            &server.traced_as(1, &format!("trigger/{name}"), "waiting").await.to_string(),
            &["is not a public address"],
        );
    }
    assert_has(
        &server.diagnosed("is in Leat, where an outside endpoint cannot be").await,
        &["--external-allow"],
    );

    server.flags.push("--external-allow=127.0.0.0/8".into());
    server.crash_and_restart().await;
    let received = sink.first("/name").await;
    let names = Vec::from_iter(received.headers.keys().map(|name| name.as_str()));
    assert!(
        names.contains(&"ce-mine")
            && !names.iter().any(|name| name.contains("knative")
                || ["baggage", "x-request-id", "kn-namespace", "prefer"].contains(name)),
        "{names:?}"
    );
    server.traced_as(1, "trigger/name", "delivered").await;
    assert_eq!(server.metric("events_stored_total", &[]).await, 0.0);

    server
        .apply(&trigger("admin", &format!("http://{}/", server.address("admin")), once))
        .await
        .ok();
    server.diagnosed("is Leat itself").await;
    assert!(server.dead_letters().await.is_empty() && server.process.stdout().is_empty());
}

#[tokio::test]
async fn a_410_pauses_the_subscriber_until_it_is_resumed() {
    let is_gone = Arc::new(AtomicBool::new(true));
    let shared = is_gone.clone();
    let sink = Sink::answering(move |_| {
        std::future::ready(if shared.load(Ordering::SeqCst) {
            StatusCode::GONE
        } else {
            StatusCode::OK
        })
    });
    let mut server = Server::start_with(
        &(outside() + &trigger("t", &sink.at("/"), "")),
        &["--external-allow=127.0.0.1"],
    )
    .await;
    server.post([1], "t").await;
    sink.first("/").await;
    until("the pause", async || {
        (server.get("trigger/t").await["metadata"]["annotations"]["leat.dev/paused"] == "true")
            .then_some(())
    })
    .await;
    assert_has(&server.leat("status t").await.ok(), &["410 Gone"]);
    server.post([2], "t").await;
    server.crash_and_restart().await;
    server.diagnosed("it is paused, and 2 event(s) wait").await;
    assert_eq!(sink.received("/").len(), 1);
    is_gone.store(false, Ordering::SeqCst);
    server.leat("resume t").await.ok();
    server.drained().await;
    assert_eq!((sink.received("/").len(), server.dead_letters().await.len()), (3, 0));
}
