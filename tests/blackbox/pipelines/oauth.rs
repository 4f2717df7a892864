use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::server::WebPkiClientVerifier;

use super::*;

#[tokio::test]
async fn one_token_serves_all_deliveries_and_a_401_renews_it_for_free() {
    let (mut issuer, oldest_valid) = (Sink::down(), Arc::new(AtomicUsize::new(0)));
    let shared = oldest_valid.clone();
    let sink = Sink::answering(move |received| {
        let header = received.header("authorization").to_owned();
        let serial: usize = header.strip_prefix("Bearer long-token-").unwrap().parse().unwrap();
        let is_valid = serial >= shared.load(Ordering::SeqCst) && received.number() != 999;
        std::future::ready((
            if is_valid { StatusCode::OK } else { StatusCode::UNAUTHORIZED },
            header,
        ))
    });
    let client = format!(
        "token_url: '{}', client_id: 'a b', client_secret: hunter2, scope: write, audience: api",
        issuer.at("/token")
    );
    let sender = |name: &str| {
        with(
            &trigger(name, &sink.at(&format!("/{name}")), "delivery: {retry: 0}"),
            &[("oauth2-secret", "client")],
        )
    };
    let server =
        Server::start(&(broker("") + &sender("a") + &sender("b") + &secret("client", &client)))
            .await;
    server.post_batch(0..100, "t").await;
    server.diagnosed("cannot get a token").await;
    issuer.answer(|received| {
        std::future::ready(axum::Json(
            json!({"access_token": format!("long-token-{}", received.index), "expires_in": 3600}),
        ))
    });
    server.drained().await;
    let [request] = &issuer.received("/token")[..] else {
        panic!("more than one token was fetched")
    };
    assert_eq!(
        (request.header("authorization"), &request.body[..]),
        ("Basic YStiOmh1bnRlcjI=", &b"grant_type=client_credentials&scope=write&audience=api"[..])
    );

    oldest_valid.store(1, Ordering::SeqCst);
    server.post_batch(100..200, "t").await;
    server.drained().await;
    assert_eq!(
        (issuer.received("/token").len(), server.metric("deliveries_total", &["failed"]).await),
        (2, 0.0)
    );
    server.post([999], "t").await;
    let letters = json!(server.dead_lettered(2).await).to_string();
    assert!(
        letters.contains("401")
            && !letters.contains("long-token")
            && !server.process.stderr().contains("hunter2")
    );

    server.apply(&secret("client", &client.replace("scope", "scopes"))).await.ok();
    server.diagnosed("did you mean").await;
}

#[tokio::test]
async fn a_client_certificate_is_presented_and_can_be_replaced() {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let (key, params) =
        (KeyPair::generate().unwrap(), CertificateParams::new(["127.0.0.1".into()]).unwrap());
    let (signed, stranger) =
        (params.signed_by(&key, &authority).unwrap(), params.self_signed(&key).unwrap());
    let entries = |certificate: &rcgen::Certificate| {
        format!(
            "tls.crt: {}, tls.key: {}, ca.crt: {}",
            json!(certificate.pem()),
            json!(key.serialize_pem()),
            json!(authority.pem())
        )
    };

    let (provider, mut roots) =
        (Arc::new(rustls::crypto::aws_lc_rs::default_provider()), rustls::RootCertStore::empty());
    roots.add(authority.der().clone()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .build()
        .unwrap();
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = config
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![signed.der().clone()], key.serialize_der().try_into().unwrap());
    let mut sink = Sink::down();
    sink.tls = Some(Arc::new(config.unwrap()));
    sink.accept();

    let sender = with(
        &trigger(
            "t",
            &sink.url.replace("http", "https"),
            "delivery: {retry: 1000, backoffMax: PT0.2S}",
        ),
        &[("tls-secret", "client")],
    );
    let server =
        Server::start(&(broker("") + &sender + &secret("client", &entries(&stranger)))).await;
    server.post([1], "t").await;
    server.traced_as(1, "trigger/t", "retrying").await;
    server.apply(&secret("client", &entries(&signed))).await.ok();
    sink.gets("/", [1]).await;
}
