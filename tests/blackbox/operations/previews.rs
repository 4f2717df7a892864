//! The commands that say what would happen, and change nothing.

use super::*;

#[tokio::test]
async fn explain_follows_flows_as_far_as_no_reply_decides() {
    let sink = Sink::accepting();
    let program = format!("{{uri: '{}'}}", sink.at("/"));
    let branches = format!(
        "branches: [{{subscriber: {}}}, {{filter: {program}, subscriber: {program}}}]",
        to("Broker", "default")
    );
    let fan = resource("flows.knative.dev", "Parallel", "fan", &branches)
        + &routing("loop", ("default", "fan"), &to("Parallel", "fan"));
    let server = Server::start(&(pipeline(&sink) + &fan)).await;
    for source in ["", " -f manifests.yaml"] {
        server
            .leat(&format!("explain -b default -t order --expect orders,invoices{source}"))
            .await
            .ok();
        let refusal = server
            .leat(&format!("explain -b default -t order --expect orders{source}"))
            .await
            .refused();
        assert_has(&refusal, &["invoices matches, and was not expected to"]);
        let items = server.items(&format!("explain -b default -t fan{source}")).await;
        let matches = |name: &str| {
            items.iter().find(|item| item["subscriber"] == name).map(|item| item["matches"].clone())
        };
        assert_eq!(
            [matches("branch 1"), matches("branch 2")],
            [Some(json!(true)), Some(Value::Null)]
        );
    }
    assert_has(
        &server.leat("explain -b default -t order").await.ok(),
        &["\n  step 1 ", "\n    trigger/invoices "],
    );
}

on_every_backend!(diff_shows_the_fields_and_the_events_that_would_change);
async fn diff_shows_the_fields_and_the_events_that_would_change(
    start: impl AsyncFn(&str) -> Server,
) {
    let of =
        |name: &str, kind: &str| routing(name, ("default", kind), "{uri: 'http://127.0.0.1:1'}");
    let server = start(
        &[
            broker(""),
            of("edited", "a"),
            of("same", "a"),
            of("old", "b"),
            secret("s", "key: first"),
        ]
        .concat(),
    )
    .await;
    server.post(1..4, "a").await;
    server.post(4..6, "b").await;
    assert_eq!(server.leat("diff -f manifests.yaml --prune").await.ok(), "Nothing would change.\n");

    let changed = [
        broker(""),
        of("edited", "b"),
        of("same", "a"),
        of("new", "b"),
        secret("s", "key: second"),
    ]
    .concat();
    let diff = async |words: &str| run(&mut server.client_command(words), &changed).await.ok();
    let text = diff("diff -f - --prune").await;
    assert_has(
        &text,
        &[
            "- spec.filters.0.exact.type: \"a\"",
            "+ spec.filters.0.exact.type: \"b\"",
            "+ data.key: \"***\"",
            "would gain 2 (2 b)",
            "would lose 3 (3 a)",
        ],
    );
    let all: Value = serde_json::from_str(&diff("diff -f - --prune -o json").await).unwrap();
    let changes = all["resources"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| json!([one["resource"], one["change"]]));
    let effects = all["triggers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| json!([one["subscriber"], one["gains"]["count"], one["loses"]["count"]]));
    assert_eq!(
        Value::from_iter(changes.chain(effects)),
        json!([
            ["secret/s", "configured"],
            ["trigger/edited", "configured"],
            ["trigger/new", "created"],
            ["trigger/old", "removed"],
            ["trigger/edited", 2, 3],
            ["trigger/new", 2, 0],
            ["trigger/old", 0, 2],
        ])
    );
    assert!(!diff("diff -f -").await.contains("trigger/old"));
    server.leat("get trigger/new").await.refused();
}
