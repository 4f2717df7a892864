use std::sync::Arc;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;

use super::*;

const AUDIENCE: &str = "eventing.knative.dev/broker/default/default";

fn policy(name: &str, to: &str, spec: &str) -> String {
    alpha("EventPolicy", name, &format!("to: [{to}], {spec}"))
}

fn default_broker() -> String {
    format!("{{ref: {}}}", reference("Broker", "default"))
}

on_each_backend!(each_sender_is_held_to_the_filters_of_any_policy_that_names_it);
async fn each_sender_is_held_to_the_filters_of_any_policy_that_names_it(on: On) {
    let open = with(&on.broker(), &[("token-secret", "tokens")])
        + &secret("tokens", "shop-eu: eu, shop-us: us, intern: i");
    let policies = policy(
        "orders",
        &default_broker(),
        &format!("from: [{{sub: 'shop-*'}}], {}", of_type("order")),
    ) + &policy(
        "refunds",
        "{selector: {kind: Broker}}",
        &format!("from: [{{sub: shop-eu}}], {}", of_type("refund")),
    );
    let mut server = on.start(&open).await;
    server.reload(&(open.clone() + &policies)).await;
    server.ready("eventpolicy/orders").await;
    server.ready("eventpolicy/refunds").await;
    for _ in 0..2 {
        for (token, kind, status) in [
            ("eu", "order", 202),
            ("eu", "refund", 202),
            ("us", "order", 202),
            ("us", "refund", 403),
            ("i", "order", 403),
            ("x", "order", 401),
        ] {
            assert_eq!(
                status_of(server.event(1, kind).bearer_auth(token)).await,
                status,
                "{token} {kind}"
            );
        }
        on.crash(&mut server).await;
    }
    assert_has(
        &server.leat("explain -t refund").await.ok(),
        &["eventpolicy/orders", "but type is"],
    );
    assert_eq!(server.get("broker/default").await["status"]["policies"][1]["name"], "refunds");
    server.reload(&open).await;
    until("the policies to end", async || {
        (status_of(server.event(1, "t").bearer_auth("i")).await == 202).then_some(())
    })
    .await;
}

#[tokio::test]
async fn leats_own_senders_are_named_by_ref_and_a_flow_is_covered_whole() {
    let sink = Sink::accepting();
    let step = format!("{{ref: {}}}", reference("EventTransform", "same"));
    let flow = resource(
        "flows.knative.dev",
        "Sequence",
        "named",
        &format!("steps: [{step}, {{uri: '{}'}}]", sink.url),
    );
    let from = format!("from: [{{ref: {}}}]", reference("Trigger", "named"));
    let manifests = broker("")
        + &flow
        + &alpha("EventTransform", "same", "jsonata: {expression: $}")
        + &trigger_to("Sequence", "named", "")
        + &trigger_to("Sequence", "named", "").replacen("name: named", "name: other", 1)
        + &policy("p", &format!("{{ref: {}}}", reference("Sequence", "named")), &from);
    let server = Server::start(&manifests).await;
    server.post([1], "t").await;
    let letter = server.dead_lettered(1).await.remove(0);
    assert_eq!((&letter["subscriber"], &letter["status"]), (&json!("trigger/other"), &json!(403)));
    server.drained().await;
    assert_eq!(sink.received("/").len(), 1);
    for channel in ["named-kn-sequence-0", "named-kn-sequence-1"] {
        assert_eq!(
            status_of(event(&server.http, &server.url_of("sledchannels", channel), 2, "t")).await,
            401
        );
    }
}

#[tokio::test]
async fn an_open_transform_lends_its_name_to_no_other_namespace() {
    let sink = Sink::accepting();
    let spec =
        format!("jsonata: {{expression: $}}, sink: {{ref: {}}}", reference("Broker", "inner"));
    let from = format!("from: [{{ref: {}}}]", reference("EventTransform", "gate"));
    let own = trigger_to("EventTransform", "gate", "");
    let foreign = (broker("") + &own.replace("name: gate}}", "name: gate, namespace: default}}"))
        .replace("metadata: {", "metadata: {namespace: other, ");
    let manifests = broker("")
        + &own
        + &foreign
        + &resource("eventing.knative.dev", "Broker", "inner", "")
        + &trigger("t", &sink.at("/"), "").replace("broker: default", "broker: inner")
        + &alpha("EventTransform", "gate", &spec)
        + &policy("p", &format!("{{ref: {}}}", reference("Broker", "inner")), &from);
    let server = Server::start(&manifests).await;
    server.post([1], "t").await;
    let url = server.broker_url().replace("/default/default", "/other/default");
    assert_eq!(status_of(event(&server.http, &url, 2, "t")).await, 202);
    until("the refusal", async || {
        (server.json("dlq show -n other").await["items"][0]["status"] == 403).then_some(())
    })
    .await;
    sink.gets("/", [1]).await;
    assert_eq!(sink.received("/").len(), 1);
}

#[tokio::test]
async fn a_draining_sender_is_admitted_by_its_draining_policy_or_waits() {
    let sink = Sink::accepting();
    let admitting = |name: &str, sender: &str| {
        let from = format!("from: [{{ref: {}}}]", reference("Trigger", sender));
        policy(name, &format!("{{ref: {}}}", reference("Broker", "inner")), &from)
    };
    let sender = |name: &str| {
        let named =
            trigger_to("Broker", "inner", "").replacen("name: inner", &format!("name: {name}"), 1);
        with(&named, &[("delay", "PT5S")])
    };
    let kept = broker("")
        + &resource("eventing.knative.dev", "Broker", "inner", "")
        + &trigger("t", &sink.at("/"), "").replace("broker: default", "broker: inner");
    let before = kept.clone()
        + &sender("gone")
        + &admitting("p", "gone")
        + &sender("old")
        + &admitting("q", "old");
    let server = Server::start(&before).await;
    server.post([1], "t").await;
    let after = kept + &sender("new") + &admitting("q", "new");
    server.reload(&after).await;
    server.diagnosed("no EventPolicy admits").await;
    assert_eq!(sink.requests("/", 1).await.len(), 1);
    server.reload(&(after + &admitting("r", "old"))).await;
    server.drained().await;
    assert_eq!((sink.received("/").len(), server.dead_letters().await.len()), (2, 0));
}

#[tokio::test]
async fn validate_warns_of_what_cannot_work() {
    let manifests = broker("")
        + &policy(
            "p",
            &format!("{{ref: {}}}", reference("Broker", "defalt")),
            &format!("from: [{{ref: {}}}]", reference("Trigger", "nobody")),
        )
        + &with(&trigger("t", "http://127.0.0.1:1", ""), &[("oauth2-secret", "absent")]);
    let said = validated(&manifests).await;
    assert_has(
        &(said.stdout + &said.stderr),
        &["default/defalt does not exist", "default/nobody does not exist", "default/absent"],
    );
}

#[tokio::test]
async fn a_policy_that_cannot_be_enforced_closes_its_target_and_says_why() {
    let server = Server::start(&broker("")).await;
    let program = "{ref: {apiVersion: sources.knative.dev/v1, kind: ContainerSource, name: c}}";
    for (from, cause) in [("{sub: shop}", "--oidc-issuer"), (program, "does not deliver for")] {
        server.apply(&policy("p", "", &format!("from: [{from}]"))).await.ok();
        assert_has(
            &server.condition("eventpolicy/p", "Ready", "False").await.to_string(),
            &[cause],
        );
        server.diagnosed("admits nobody").await;
        assert_eq!(status_of(server.event(1, "t")).await, 503);
    }
    server.apply(&policy("p", &default_broker().replace("default", "defualt"), "")).await.ok();
    server.diagnosed("defualt does not exist").await;
    let service = "{ref: {apiVersion: serving.knative.dev/v1, kind: Service, name: s}}";
    assert_has(
        &validated(&policy("p", service, "from: [{sub: 'a*b'}]")).await.refused(),
        &["nothing that a policy can cover", "only at its end"],
    );
}

#[tokio::test]
async fn a_jwt_is_checked_against_the_keys_that_its_issuer_has_now() {
    let keys = [0, 1].map(|_| {
        EncodingKey::from_ec_der(
            EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING)
                .unwrap()
                .to_pkcs8v1()
                .unwrap()
                .as_ref(),
        )
    });
    let (mut issuer, published) = (Sink::down(), Arc::new(Mutex::new(json!([]))));
    let publish = |index: usize| {
        let mut jwk = Jwk::from_encoding_key(&keys[index], Algorithm::ES256).unwrap();
        jwk.common.key_id = Some(index.to_string());
        *published.lock() =
            json!([{"kty": "unknown"}, {"kty": "oct", "kid": "0", "k": "c2VjcmV0"}, jwk]);
    };
    let (url, now) = (issuer.url.clone(), jiff::Timestamp::now().as_second());
    let sign = |index: usize, kid: usize, change: Value| {
        let mut claims = json!({"iss": url, "sub": "shop", "aud": [AUDIENCE], "exp": now + 3600});
        claims.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let header = Header { kid: Some(kid.to_string()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &claims, &keys[index]).unwrap()
    };
    let server = Server::start_with(
        &(broker("") + &policy("p", "", "from: [{sub: shop}]")),
        &["--oidc-issuer", &url],
    )
    .await;
    let post = async |token: String| status_of(server.event(1, "t").bearer_auth(token)).await;
    assert_eq!(post(sign(0, 0, json!({}))).await, 503);
    server.diagnosed("cannot fetch the keys").await;

    publish(0);
    let (own_url, served) = (url.clone(), published.clone());
    issuer.answer(move |received| {
        std::future::ready(axum::Json(match &*received.path {
            "/.well-known/openid-configuration" => {
                json!({"issuer": own_url, "jwks_uri": format!("{own_url}/keys")})
            }
            _ => json!({"keys": *served.lock()}),
        }))
    });
    for (change, status) in [
        (json!({}), 202),
        (json!({"aud": AUDIENCE}), 202),
        (json!({"sub": "other"}), 403),
        (json!({"aud": "other"}), 401),
        (json!({"aud": null}), 401),
        (json!({"exp": now - 600}), 401),
        (json!({"exp": null}), 401),
        (json!({"nbf": now + 600}), 401),
        (json!({"iss": "https://other.invalid"}), 401),
    ] {
        assert_eq!(post(sign(0, 0, change.clone())).await, status, "{change}");
    }
    let claims = json!({"iss": url, "sub": "shop", "aud": AUDIENCE, "exp": now + 3600});
    let symmetric = jsonwebtoken::encode(
        &Header::default(),
        &claims,
        &EncodingKey::from_secret(b"secret").unwrap(),
    );
    assert_eq!([post(symmetric.unwrap()).await, post(sign(1, 0, json!({}))).await], [401, 401]);
    publish(1);
    assert_eq!([post(sign(1, 1, json!({}))).await, post(sign(0, 0, json!({}))).await], [202, 401]);
    server.ready("eventpolicy/p").await;
    assert_eq!(server.get("broker/default").await["status"]["address"]["audience"], AUDIENCE);
}
