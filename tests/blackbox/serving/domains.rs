use super::*;

fn mapping(domain: &str, spec: &str) -> String {
    let spec = format!("ref: {{apiVersion: {SERVING}/v1, kind: Service, name: app}}, {spec}");
    resource(SERVING, "DomainMapping", domain, &spec).replacen("/v1,", "/v1beta1,", 1)
}

#[tokio::test]
async fn a_domain_has_its_own_certificate_and_one_owner() {
    let folder = tempfile::tempdir().unwrap();
    let [own, shop] = ["127.0.0.1", "shop.test"]
        .map(|name| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap());
    let [certificate, key] = [("cert", own.cert.pem()), ("key", own.signing_key.serialize_pem())]
        .map(|(name, pem)| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).display().to_string()
        });
    let pair = secret(
        "shop",
        &format!("tls.crt: {:?}, tls.key: {:?}", shop.cert.pem(), shop.signing_key.serialize_pem()),
    );
    let manifests =
        App::default().service() + &pair + &mapping("shop.test", "tls: {secretName: shop}");
    let server =
        Server::start_with(&manifests, &["--tls-cert", &certificate, "--tls-key", &key]).await;
    server.ready("ksvc/app").await;
    server.ready("domainmapping/shop.test").await;
    let url =
        server.get("domainmapping/shop.test").await["status"]["url"].as_str().unwrap().to_owned();
    let trusted = reqwest::Certificate::from_der(shop.cert.der()).unwrap();
    let browser = || {
        client()
            .tls_certs_only([trusted.clone()])
            .resolve("shop.test", server.address("events").parse().unwrap())
            .build()
            .unwrap()
    };
    let headers = async || {
        browser().get(&url).send().await.unwrap().json::<Value>().await.unwrap()["headers"].take()
    };
    assert_eq!(
        [&headers().await["host"], &headers().await["k-original-host"]],
        ["app.default.svc.cluster.local", "shop.test"]
    );

    server
        .apply(&mapping("shop.test", "").replacen(
            "metadata: {",
            "metadata: {namespace: later, ",
            1,
        ))
        .await
        .ok();
    assert_eq!(
        server.condition("domainmapping/shop.test -n later", "Ready", "False").await["reason"],
        "DomainAlreadyClaimed"
    );
    server.leat("delete domainmapping/shop.test -n later").await.ok();
    assert_eq!(headers().await["k-original-host"], "shop.test");
    server.leat("delete domainmapping/shop.test").await.ok();
    until("the certificate to go", async || browser().get(&url).send().await.err()).await;
}

#[tokio::test]
async fn a_header_chooses_a_tag_once_that_is_turned_on() {
    let server = App::default().start().await;
    let traffic =
        "{revisionName: app-00001, tag: rev1, percent: 0}, {latestRevision: true, percent: 100}";
    App { env: &["A=1"], traffic, ..App::default() }.deploy(&server).await;
    let ask = async |tag: &str| {
        server
            .request("app", "/")
            .header("knative-serving-tag", tag)
            .send()
            .await
            .unwrap()
            .json::<Value>()
            .await
            .unwrap()
    };
    assert_eq!(ask("rev1").await["env"]["K_REVISION"], "app-00002");
    let features = "{apiVersion: v1, kind: ConfigMap, metadata: {name: config-features, namespace: knative-serving}, data: {tag-header-based-routing: Enabled}}";
    server.apply(features).await.ok();
    until("the tag", async || {
        (ask("rev1").await["env"]["K_REVISION"] == "app-00001").then_some(())
    })
    .await;
    let other = ask("none").await;
    assert_eq!(
        [&other["env"]["K_REVISION"], &other["headers"]["knative-serving-default-route"]],
        ["app-00002", "true"]
    );
    assert_eq!(server.ask("rev1-app").await["headers"]["knative-serving-tag"], "rev1");
}
