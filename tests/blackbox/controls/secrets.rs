use standardwebhooks::Webhook;

use super::*;

const KEYS: [&str; 2] =
    ["whsec_b2xkLWtleS1vbGQta2V5LW9sZC1rZXkh", "whsec_bmV3LWtleS1uZXcta2V5LW5ldy1rZXkh"];

#[tokio::test]
async fn the_standard_webhooks_library_verifies_each_key_of_a_rotation() {
    let sink = Sink::answering(|received| async move {
        if received.index == 0 { StatusCode::BAD_GATEWAY } else { StatusCode::OK }
    });
    let signed = with(
        &trigger("t", &sink.at("/"), "delivery: {retry: 1, format: json}"),
        &[("signing-secret", "keys")],
    );
    let server =
        Server::start(&(broker("") + &signed + &secret("keys", &format!("old: {}", KEYS[0]))))
            .await;
    let verified = |received: &Received| {
        KEYS.map(|key| Webhook::new(key).unwrap().verify(&received.body, &received.headers).is_ok())
    };
    server.event("a.1", "t").json(&json!({"a": "é"})).send().await.unwrap();
    let attempts = sink.requests("/", 2).await;
    assert_eq!(
        (verified(&attempts[1]), attempts[0].header("webhook-id")),
        ([true, false], attempts[1].header("webhook-id"))
    );

    server.apply(&secret("keys", &format!("old: {}, new: \"{}\\n\"", KEYS[0], KEYS[1]))).await.ok();
    until("both signatures", async || {
        server.post([2], "t").await;
        (verified(sink.received("/").last()?) == [true, true]).then_some(())
    })
    .await;
}

#[tokio::test]
async fn secret_headers_reach_the_subscriber_and_nothing_else() {
    let sink = Sink::answering(|received| async move {
        let status = if received.path == "/dead" && received.number() == 1 {
            StatusCode::OK
        } else {
            StatusCode::FORBIDDEN
        };
        (
            status,
            format!(
                "the token {} has expired",
                received.header("authorization").replace("Bearer", "")
            ),
        )
    });
    let spec = format!("delivery: {{deadLetterSink: {{uri: '{}'}}}}", sink.at("/dead"));
    let manifests =
        broker("") + &with(&trigger("t", &sink.at("/"), &spec), &[("headers-secret", "token")]);
    let server = Server::start_with(&manifests, &["--log-level=debug"]).await;
    server.post([1, 2], "t").await;
    assert_has(
        &server.condition("trigger/t", "Ready", "False").await.to_string(),
        &["Secret default/token does not exist"],
    );
    server.apply(&secret("token", "Host: hunter2hunter2")).await.ok();
    until("the refusal", async || {
        server.get("trigger/t").await.to_string().contains("cannot be the name").then_some(())
    })
    .await;
    assert!(sink.received("/").is_empty());

    server.apply(&secret("token", "Authorization: \"Bearer hunter2hunter2\\n\"")).await.ok();
    assert_eq!(sink.first("/").await.header("authorization"), "Bearer hunter2hunter2");
    server.drained().await;
    let letter = sink.first("/dead").await;
    assert_eq!(letter.header("authorization"), "");
    assert_eq!(
        letter.header("ce-knativeerrordata"),
        "dGhlIHRva2VuICoqKioqKioqKioqKioqKiBoYXMgZXhwaXJlZA=="
    );
    for words in ["trace 1", "trace 2", "dlq show", "status", "doctor", "describe trigger/t"] {
        assert!(!server.leat(words).await.stdout.contains("hunter2"), "{words}");
    }
    assert!(!server.process.stderr().contains("hunter2"));
}
