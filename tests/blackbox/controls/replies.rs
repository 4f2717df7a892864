use super::*;

/// Answers an order with an event that another customer's Trigger takes.
fn answering() -> Sink {
    Sink::answering(|received| async move {
        let id = received.header("ce-id").to_owned();
        [
            ("ce-specversion", "1.0".into()),
            ("ce-source", "/s".into()),
            ("ce-type", "theirs".into()),
            ("ce-id", id),
        ]
    })
}

#[tokio::test]
async fn a_signed_subscribers_reply_is_ignored_unless_it_is_asked_for() {
    let (first, other) = (answering(), Sink::accepting());
    let of_type = |name: &str, uri: &str| {
        trigger(name, uri, &format!("filter: {{attributes: {{type: {name}}}}}"))
    };
    let keys = secret("keys", "key: whsec_b2xkLWtleS1vbGQta2V5LW9sZC1rZXkh");
    let signed = ("signing-secret", "keys");
    let cases = [
        ("signed", &[signed][..]),
        ("routed", &[signed, ("replies", "route")]),
        ("ignored", &[("replies", "ignore")]),
        ("plain", &[]),
    ];
    let triggers = cases
        .map(|(name, settings)| with(&of_type(name, &first.at(&format!("/{name}"))), settings));
    let theirs = with(&of_type("theirs", &other.at("/")), &[signed]);
    let server = Server::start(&(broker("") + &keys + &theirs + &triggers.concat())).await;
    for ((name, _), number) in cases.into_iter().zip(0..) {
        server.post([number], name).await;
    }
    server.drained().await;
    assert_eq!(other.numbers("/"), [1, 3].into());
    assert_eq!(first.first("/signed").await.header("prefer"), "");
    assert_eq!(first.first("/routed").await.header("prefer"), "reply");
    assert_has(&server.status_row("signed").await["controls"].to_string(), &["ignores replies"]);
}

#[tokio::test]
async fn a_signed_subscription_with_a_reply_is_told_that_it_is_ignored() {
    let sink = answering();
    let spec = format!(
        "channel: {{apiVersion: messaging.knative.dev/v1, kind: Channel, name: c}}, \
         subscriber: {{uri: '{0}'}}, reply: {{uri: '{0}'}}",
        sink.url
    );
    let manifests = resource("messaging.knative.dev", "Channel", "c", "")
        + &with(
            &resource("messaging.knative.dev", "Subscription", "s", &spec),
            &[("signing-secret", "keys")],
        )
        + &secret("keys", "key: whsec_b2xkLWtleS1vbGQta2V5LW9sZC1rZXkh");
    let server = Server::start(&manifests).await;
    for told in
        [server.leat("validate -f manifests.yaml").await.stderr, server.leat("doctor").await.stdout]
    {
        assert_has(&told, &["replies are ignored; set leat.dev/replies: route"]);
    }
}
