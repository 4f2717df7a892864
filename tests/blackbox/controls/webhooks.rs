use aws_lc_rs::hmac;

use super::*;

fn hex_mac(secret: &str, text: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), text.as_bytes()))
}

fn source(name: &str, sink: &Sink, spec: &str) -> String {
    resource(
        "leat.dev",
        "WebhookSource",
        name,
        &format!("sink: {{uri: '{}'}}, {spec}", sink.at(&format!("/{name}"))),
    )
}

impl Server {
    async fn hook(&self, name: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
        let request = self
            .http
            .post(format!("http://{}/webhooksources/default/{name}", self.address("events")));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = request
            .header("content-type", "application/json")
            .body(body.to_owned())
            .send()
            .await
            .unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }
}

#[tokio::test]
async fn the_example_drops_repeats_and_outlasts_its_api_and_a_crash() {
    let mut api = Sink::down();
    let mut server = Server::start(
        &include_str!("../../../examples/webhook/webhook.yaml")
            .replace("http://127.0.0.1:9000", &api.url),
    )
    .await;
    let body = |additions: u32| {
        format!("{{\"number\": 7,\n \"pull_request\": {{\"additions\": {additions}}}}}")
    };
    for (id, additions, key, status) in [
        ("1", 250, "change-me", 202),
        ("1", 250, "change-me", 202),
        ("2", 3, "change-me", 202),
        ("3", 999, "guess", 401),
        ("4", 101, "change-me", 202),
    ] {
        let signature = format!("sha256={}", hex_mac(key, &body(additions)));
        let headers = [
            ("X-GitHub-Event", "pull_request"),
            ("X-GitHub-Delivery", id),
            ("X-Hub-Signature-256", &signature),
        ];
        assert_eq!(server.hook("github", &headers, &body(additions)).await.0, status);
    }
    server.crash_and_restart().await;
    server.condition("trigger/tracker", "SubscriberReachable", "False").await;
    api.accept();
    server.drained().await;
    let received = api.received("/reviews");
    assert_eq!(received.iter().map(Received::number).collect::<Vec<_>>(), [1, 4]);
    let headers = ["ce-type", "ce-partitionkey", "authorization", "content-type"]
        .map(|name| received[0].header(name));
    assert_eq!(
        (headers, &received[0].body[..]),
        (
            ["com.github.pull_request", "7", "Bearer change-me-too", "application/json"],
            body(250).as_bytes()
        )
    );
}

#[tokio::test]
async fn each_scheme_takes_its_own_signature_and_no_other() {
    let (sink, key) = (Sink::accepting(), "whsec_c2VjcmV0LXNlY3JldC1zZWNyZXQtc2Vj");
    let signed = |scheme: &str| {
        source(scheme, &sink, &format!("signature: {{scheme: {scheme}, secret: s}}"))
    };
    let server = Server::start(&["github", "stripe", "standard"].map(signed).concat()).await;
    let (body, now) =
        (r#"{"id": "evt_1", "type": "invoice.paid"}"#, jiff::Timestamp::now().as_second());
    assert_eq!(server.hook("stripe", &[], body).await.0, 503);
    server.apply(&secret("s", &format!("a: whsec_b3RoZXI=, b: {key}"))).await.ok();
    for scheme in ["github", "stripe", "standard"] {
        server.ready(&format!("webhooksource/{scheme}")).await;
        let event =
            [("ce-specversion", "1.0"), ("ce-id", "1"), ("ce-source", "/"), ("ce-type", "t")];
        assert_eq!(server.hook(scheme, &event, body).await.0, 401);
    }
    for (time, sent, status) in
        [(now, body, 202), (now - 600, body, 401), (now + 600, body, 401), (now, "{}", 401)]
    {
        let stripe = format!("t={time},v1=00,v1={},v0=ff", hex_mac(key, &format!("{time}.{body}")));
        assert_eq!(server.hook("stripe", &[("stripe-signature", &stripe)], sent).await.0, status);
        let signature = standardwebhooks::Webhook::new(key)
            .unwrap()
            .sign("msg_1", time, body.as_bytes())
            .unwrap();
        let headers = [
            ("webhook-id", "msg_1"),
            ("webhook-timestamp", &time.to_string()),
            ("webhook-signature", &format!("v1a,xx {signature}")),
        ];
        assert_eq!(server.hook("standard", &headers, sent).await.0, status);
    }
    server.drained().await;
    let identities = ["/stripe", "/standard"].map(|path| {
        sink.received(path)
            .iter()
            .map(|received| format!("{} {}", received.header("ce-id"), received.header("ce-type")))
            .collect::<String>()
    });
    assert_eq!(identities, ["evt_1 invoice.paid", "msg_1 invoice.paid"]);
}

#[tokio::test]
async fn attributes_come_from_headers_and_pointers_or_their_absence_is_named() {
    let sink = Sink::accepting();
    let spec = "source: /shop, id: {pointer: /order/id}, type: {header: X-Topic, value: unknown}, subject: {pointer: /who}, ceOverrides: {extensions: {a: b}}";
    let server = Server::start(&(source("shop", &sink, spec) + &source("any", &sink, ""))).await;
    assert_has(
        server.get("webhooksource/shop").await["status"]["address"]["url"].as_str().unwrap(),
        &["/webhooksources/default/shop"],
    );
    let (status, said) = server.hook("shop", &[], "not json").await;
    assert_eq!((status, said.contains("/order/id")), (400, true));
    server.hook("shop", &[], r#"{"order": {"id": 9007199254740993}}"#).await;
    let received = sink.first("/shop").await;
    assert_eq!(
        ["ce-id", "ce-type", "ce-source", "ce-subject", "ce-a"].map(|name| received.header(name)),
        ["9007199254740993", "unknown", "/shop", "", "b"]
    );
    assert_eq!(server.hook("any", &[], "").await.0, 202);
    assert_eq!(sink.first("/any").await.header("ce-type"), "dev.leat.webhook");
}

#[tokio::test]
async fn a_source_whose_outbox_cannot_open_has_the_sender_try_again_and_does_not_say_why() {
    let mut server = Server::start(&source("any", &Sink::accepting(), "")).await;
    server.stop(rustix::process::Signal::TERM).await.ok();
    let marker = server.path("leat-data/channels/webhooksources/default/any/format.json");
    std::fs::create_dir_all(marker.parent().unwrap()).unwrap();
    std::fs::write(marker, r#"{"version": 99}"#).unwrap();
    server.start_again().await;
    let (status, said) = server.hook("any", &[], "{}").await;
    assert!(status == 503 && !said.contains("leat-data"), "{status} {said}");
    assert_has(&server.leat("doctor").await.stdout, &["leat-data", "format version 99"]);
}

#[tokio::test]
async fn a_repeat_is_dropped_after_a_restart_although_the_retention_is_shorter_than_the_window() {
    let sink = Sink::accepting();
    let source = |name: &str| source(name, &sink, "id: {pointer: /id}");
    let manifests = annotated(&source("kept"), "leat.dev/dedup-window", "P7D") + &source("plain");
    let mut server = Server::start_with(&manifests, &["--retention=1s"]).await;
    server.hook("kept", &[], r#"{"id": 1}"#).await;
    // Once the plain channel has been trimmed twice, a trim has surely also run on the other
    // channel since its event expired.
    for id in 1..3 {
        server.hook("plain", &[], &format!(r#"{{"id": {id}}}"#)).await;
        let bytes = async || server.metric("channel_bytes", &["webhooksource/plain"]).await;
        until("a trim", async || (bytes().await == 0.0).then_some(())).await;
    }
    server.stop(rustix::process::Signal::TERM).await.ok();
    server.start_again().await;
    assert_eq!(server.hook("kept", &[], r#"{"id": 1}"#).await.0, 202);
    server.drained().await;
    assert_eq!(sink.received("/kept").len(), 1);
}

#[tokio::test]
async fn each_sender_works_as_it_is_configured_by_default() {
    use base64::prelude::{BASE64_STANDARD, Engine};

    let (sink, key) = (Sink::accepting(), "whsec_c2VjcmV0LXNlY3JldC1zZWNyZXQtcw");
    let signed = |name: &str, more: &str| {
        source(name, &sink, &format!("signature: {{secret: s, scheme: {name}{more}"))
    };
    let manifests = [
        secret("s", &format!("a: {key}")),
        signed("github", "}, partitionKey: {pointer: /number}"),
        signed("gitlab", "}"),
        signed("shopify", "}, extensions: {shop: {header: X-Shopify-Shop-Domain}}"),
        signed("slack", "}"),
        signed("svix", "}"),
        signed("hmac", ", header: X-Signature, digest: sha512, prefix: 'v='}"),
        source("unsigned", &sink, ""),
    ];
    let server = Server::start(&manifests.concat()).await;
    let mac = |algorithm, text: &str| {
        hmac::sign(&hmac::Key::new(algorithm, key.as_bytes()), text.as_bytes())
    };
    let now = jiff::Timestamp::now().as_second();
    let slack = |body: &str| {
        vec![
            ("X-Slack-Request-Timestamp", now.to_string()),
            ("X-Slack-Signature", format!("v0={}", hex_mac(key, &format!("v0:{now}:{body}")))),
        ]
    };
    let send = async |name: &str, headers: &[(&str, String)], body: &str| {
        let url = format!("http://{}/webhooksources/default/{name}", server.address("events"));
        let media_type = if body.starts_with('{') { "json" } else { "x-www-form-urlencoded" };
        let request =
            server.http.post(url).header("content-type", format!("application/{media_type}"));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let response = request.body(body.to_owned()).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };

    let (form, command) = ("payload=%7B%22number%22%3A+7%7D", "command=%2Fship&trigger_id=5");
    let mention =
        r#"{"type": "event_callback", "event_id": "4", "event": {"type": "app_mention"}}"#;
    let svix =
        standardwebhooks::Webhook::new(&format!("{key}==")).unwrap().sign("6", now, b"{}").unwrap();
    for (name, headers, body, status, expected) in [
        (
            "github",
            vec![
                ("X-GitHub-Delivery", "1".into()),
                ("X-GitHub-Event", "push".into()),
                ("X-Hub-Signature-256", format!("sha256={}", hex_mac(key, form))),
            ],
            form,
            202,
            &[("ce-partitionkey", "7"), ("content-type", "application/json")][..],
        ),
        (
            "gitlab",
            vec![
                ("Idempotency-Key", "2".into()),
                ("X-Gitlab-Event", "Push Hook".into()),
                ("X-Gitlab-Token", key.into()),
            ],
            "{}",
            202,
            &[("ce-id", "2"), ("ce-type", "Push Hook")],
        ),
        (
            "shopify",
            vec![
                ("X-Shopify-Webhook-Id", "3".into()),
                ("X-Shopify-Topic", "orders/create".into()),
                ("X-Shopify-Shop-Domain", "shop.example".into()),
                ("X-Shopify-Hmac-Sha256", BASE64_STANDARD.encode(mac(hmac::HMAC_SHA256, "{}"))),
            ],
            "{}",
            202,
            &[("ce-id", "3"), ("ce-type", "orders/create"), ("ce-shop", "shop.example")],
        ),
        ("slack", slack(mention), mention, 200, &[("ce-id", "4"), ("ce-type", "app_mention")]),
        ("slack", slack(command), command, 200, &[("ce-id", "5"), ("ce-type", "/ship")]),
        (
            "svix",
            vec![
                ("svix-id", "6".into()),
                ("svix-timestamp", now.to_string()),
                ("svix-signature", svix),
            ],
            "{}",
            202,
            &[("ce-id", "6")],
        ),
        (
            "hmac",
            vec![("X-Signature", format!("v={}", hex::encode(mac(hmac::HMAC_SHA512, "{}"))))],
            "{}",
            202,
            &[("ce-type", "dev.leat.webhook")],
        ),
    ] {
        let mut forged = headers.clone();
        forged.last_mut().unwrap().1.insert(3, '0');
        assert_eq!(send(name, &forged, body).await.0, 401, "{name}");
        assert_eq!(send(name, &headers, body).await, (status, String::new()), "{name}");
        if name == "svix" {
            let mut replayed: Vec<_> = ["webhook-id", "webhook-timestamp", "webhook-signature"]
                .into_iter()
                .zip(headers.iter().map(|(_, value)| value.clone()))
                .collect();
            replayed.push(("svix-id", "another".into()));
            assert_eq!(send(name, &replayed, body).await.0, 401);
        }
        server.drained().await;
        let received = sink.received(&format!("/{name}")).pop().unwrap();
        expected.iter().for_each(|(header, value)| assert_eq!(received.header(header), *value));
    }
    assert_eq!(sink.first("/github").await.json(), json!({"number": 7}));

    let challenge = r#"{"token": "t", "challenge": "3eZ", "type": "url_verification"}"#;
    assert_eq!(send("slack", &[], challenge).await.0, 401);
    for name in ["slack", "unsigned"] {
        assert_eq!(send(name, &slack(challenge), challenge).await, (200, "3eZ".into()));
    }
}
