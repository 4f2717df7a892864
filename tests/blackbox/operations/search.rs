use serde_json::json;

use super::{ONCE, on_every_backend, switchable};
use crate::harness::*;

impl Server {
    /// Returns the ids that a search finds, in its order.
    async fn found(&self, arguments: &[&str]) -> Vec<u32> {
        let output = run(self.client_command("search -o json").args(arguments), "").await;
        let answer: serde_json::Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
        let items = answer["items"].as_array().unwrap();
        assert_eq!(output.status.success(), !items.is_empty());
        items.iter().map(|item| item["id"].as_str().unwrap().parse().unwrap()).collect()
    }
}

#[tokio::test]
async fn it_finds_by_attributes_data_and_text_newest_first() {
    let server = Server::start(&broker("")).await;
    server
        .post_about(
            1,
            "4711",
            r#"{"name": "M\u00fcller", "url": "a\/b", "note": "x\ny \u0022z\"", "total": 10.10}"#,
        )
        .await;
    server.post_batch(10..3000, "noise").await;
    let between = jiff::Timestamp::now().to_string();
    server.post_about(2, "4711", r#"{"name": "MÜLLER", "total": 200}"#).await;
    server.post_about(3, "4712", "not json").await;

    for (arguments, ids) in [
        (&["--filter", "subject = '4711'"][..], &[2, 1][..]),
        (&["--filter", "subject = '4711'", "--since", &between], &[2]),
        (&["--filter", "subject = '4711'", "--until", &between], &[1]),
        (&["--filter", "subject = '4711'", "--limit=1"], &[2]),
        (&["--data-filter", "data.total > 100.0"], &[2]),
        (&["--text", "müller", "--in", "default"], &[2, 1]),
        (&["--text", "a/b"], &[1]),
        (&["--text", "a.b"], &[]),
        (&["--text", "x\ny \"z\""], &[1]),
        (&["--id=3", "--id=20"], &[3, 20]),
        (&["--limit=4"], &[3, 2, 2999, 2998]),
    ] {
        assert_eq!(server.found(arguments).await, ids, "{arguments:?}");
    }
    assert!(
        server.found(&["--limit=10000"]).await[2..].iter().copied().eq((10..3000).rev().chain([1]))
    );

    let newest = server.json("search --limit 4").await;
    assert!(newest["more"] == true && newest["searched"].as_u64() < Some(100), "{newest}");
    assert_has(&server.leat("search --id 1 -o json").await.ok(), &["10.10"]);
    assert_has(&server.leat("search --id 1").await.ok(), &["SUBJECT", "4711", "broker/default"]);
    assert_has(&server.leat("search --filter ==").await.refused(), &["not valid CESQL"]);
    assert_has(&server.leat("search --limit 10001").await.refused(), &["from 1 to 10000"]);
    assert_has(&server.leat("search --in typo").await.refused(), &["no open Broker"]);
}

#[tokio::test]
async fn it_finds_a_dead_letter_once_and_after_its_broker_has_gone() {
    let (server, (sink, _)) = (Server::start("").await, switchable(500));
    let triggers = trigger("a", &sink.at("/"), "") + &trigger("b", &sink.at("/"), "");
    server.apply(&(broker(ONCE) + &triggers)).await.ok();
    server.ready("trigger/a").await;
    server.ready("trigger/b").await;
    server.post_about(1, "4711", "{}").await;
    server.post_about(2, "4712", "{}").await;
    server.drained().await;
    let facts = async || {
        let found = server.json("search --text 4711").await;
        let item = &found["items"][0];
        json!([found["found"], item["retained"], item["deadLetterOf"].as_array().map(Vec::len)])
    };
    assert_eq!(facts().await, json!([1, true, 2]));
    server.leat("delete broker/default").await.ok();
    server.gone("broker/default").await;
    assert_eq!(facts().await, json!([1, false, 2]));
}

/// The partitions are merged by time, and a replay picks from all of them.
async fn finds_and_replays_across_partitions(server: &Server, sink: &Sink) {
    server.ready("trigger/t").await;
    for id in 0..40 {
        server.post([id], if id % 10 == 0 { "rare" } else { "usual" }).await;
    }
    server.drained().await;
    assert_eq!(server.found(&["--text", "rare"]).await, [30, 20, 10, 0]);
    assert_eq!(server.found(&["--text", "rare", "--limit=2"]).await, [30, 20]);
    assert_has(&server.leat("replay t --text rare").await.ok(), &["delivered 4 of 4"]);
    assert_eq!(
        sink.received("/").iter().filter(|one| one.header("leat-replay") == "true").count(),
        4
    );
}

on_every_backend!(it_works);
async fn it_works(start: impl AsyncFn(&str) -> Server) {
    let sink = Sink::accepting();
    finds_and_replays_across_partitions(
        &start(&(broker("") + &trigger("t", &sink.at("/"), ""))).await,
        &sink,
    )
    .await;
}
