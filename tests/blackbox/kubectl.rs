//! The real kubectl, with no flag that a cluster would not need.

use tokio::process::Command;

use crate::harness::*;

fn kubectl(server: &Server, words: &str) -> Command {
    let mut command = Command::new(std::env::var("KUBECTL").unwrap_or("kubectl".into()));
    command.args(words.split(' ')).env("KUBECONFIG", server.path("leat-data/kubeconfig"));
    command.env("HOME", server.path("")).env("KUBE_EDITOR", "sed -i s/retry:.2/retry:\\\\x209/");
    command
}

/// Runs a command that must succeed without a word on standard error.
pub async fn check(server: &Server, words: &str, stdin: &str, expected: &[&str]) -> String {
    let output = run(&mut kubectl(server, words), stdin).await;
    assert_eq!(output.stderr, "", "kubectl {words}");
    let printed = output.ok();
    assert_has(&printed, expected);
    printed
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn apply_in_each_of_its_forms() {
    let (server, sink) = (Server::start("").await, Sink::accepting());
    let declared = |spec: &str| broker("") + &trigger("t", &sink.at("/"), spec);
    let (first, second) =
        (declared("filter: {attributes: {type: a}}"), declared("delivery: {retry: 2}"));
    check(
        &server,
        "apply --dry-run=server -f -",
        &first,
        &["trigger.eventing.knative.dev/t created (server dry run)"],
    )
    .await;
    assert_eq!(server.leat("get all -o name").await.ok(), "");
    check(&server, "apply -f -", &first, &["broker.eventing.knative.dev/default created"]).await;
    check(&server, "wait --for=condition=Ready broker/default trigger/t", "", &["condition met"])
        .await;
    check(&server, "apply -f -", &first, &["default unchanged", "t unchanged"]).await;
    assert_eq!(check(&server, "diff -f -", &first, &[]).await, "");
    let diff = run(&mut kubectl(&server, "diff -f -"), &second).await;
    assert_has(&diff.stdout, &["+    retry: 2", "-      type: a"]);
    check(&server, "apply -f -", &second, &["t configured"]).await;
    check(&server, "wait --for=condition=Ready trigger/t", "", &[]).await;
    server.post([1], "b").await;
    sink.gets("/", [1]).await;

    check(
        &server,
        "apply --server-side -f -",
        &(first + &trigger("new", "http://x", "")),
        &["new serverside-applied"],
    )
    .await;
    assert_eq!(server.get("trigger/t").await["spec"].get("delivery"), None);
    let list = r#"{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "leat.dev/v1", "kind": "LogSink", "metadata": {"name": "l"}}]}"#;
    check(&server, "apply -f -", list, &["logsink.leat.dev/l created"]).await;
    let typo =
        run(&mut kubectl(&server, "apply -f -"), &trigger("bad", "http://x", "filtre: {}")).await;
    assert_has(&typo.refused(), &["spec.filtre", "did you mean \"filter\""]);
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn reading_and_changing() {
    let channel = resource("messaging.knative.dev", "Channel", "c", "");
    let server =
        Server::start(&(broker("") + &channel + &trigger("t", "http://x", "delivery: {retry: 1}")))
            .await;
    let watch = Process::spawn(&mut kubectl(&server, "get triggers -w --show-labels"));
    watch.printed("SUBSCRIBER_URI").await;
    let retry = "get trigger t -o jsonpath={.spec.delivery.retry}";
    for (words, expected) in [
        (
            "get brokers -A -o wide",
            &["NAMESPACE", "URL", "READY", "REASON", "MTChannelBasedBroker"][..],
        ),
        ("get ch,imc,sub", &["/sledchannels/default/c"]),
        ("get all", &["broker.eventing.knative.dev/default", "channel.messaging.knative.dev/c"]),
        ("get broker default -o yaml", &["observedGeneration: 1", "type: IngressReady"]),
        ("describe broker default", &["Triggers:", "Broker default/default is ready"]),
        ("get events", &["LAST SEEN", "trigger/t"]),
        ("events --for trigger/t", &["Trigger default/t is ready"]),
        ("explain trigger.spec.delivery", &["backoffPolicy", "enum: linear, exponential"]),
        ("explain pingsource --recursive", &["dataBase64"]),
        ("explain trigger --recursive", &["cesql"]),
        ("label trigger t team=a", &["labeled"]),
        ("get triggers -l team=a -o name", &["/t"]),
        (r#"patch trigger t --type=merge -p {"spec":{"delivery":{"retry":3}}}"#, &["patched"]),
        (retry, &["3"]),
        (
            r#"patch trigger t --type=json -p [{"op":"replace","path":"/spec/delivery/retry","value":4}]"#,
            &["patched"],
        ),
        (retry, &["4"]),
        (r#"patch trigger t -p {"spec":{"delivery":{"retry":2}}}"#, &["patched"]),
        ("edit trigger t", &["edited"]),
        (retry, &["9"]),
        ("delete trigger t", &["deleted"]),
        ("delete channels --all", &["deleted"]),
    ] {
        check(&server, words, "", expected).await;
    }
    watch.printed("team=a").await;
    assert_has(
        &run(&mut kubectl(&server, "get trigger t"), "").await.refused(),
        &["(NotFound)", "triggers.eventing.knative.dev \"t\" not found"],
    );
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn the_core_kinds() {
    let server = Server::start("").await;
    let service = |port: u16| {
        format!(
            "{{apiVersion: v1, kind: Service, metadata: {{name: s}}, spec: {{type: ExternalName, externalName: localhost, ports: [{{port: {port}}}]}}}}"
        )
    };
    for (words, stdin, expected) in [
        ("create namespace shop", String::new(), "namespace/shop created"),
        ("create configmap c -n shop --from-literal=a=b", String::new(), "configmap/c created"),
        ("create secret generic s -n shop --from-literal=a=b", String::new(), "secret/s created"),
        ("get secret s -n shop -o jsonpath={.data.a}", String::new(), "Yg=="),
        (r#"patch cm c -n shop -p {"data":{"c":"d"}}"#, String::new(), "patched"),
        ("get cm c -n shop -o jsonpath={.data}", String::new(), r#"{"a":"b","c":"d"}"#),
        ("describe ns,cm,secret -n shop", String::new(), "a:  1 bytes"),
        ("apply -f -", format!("---\n{}", service(81)), "created"),
        ("apply -f -", format!("---\n{}", service(82)), "configured"),
        ("get svc s -o jsonpath={.spec.ports}", String::new(), r#"[{"port":82}]"#),
        ("describe svc s", String::new(), "localhost"),
        ("delete namespace shop", String::new(), "deleted"),
    ] {
        check(&server, words, &stdin, &[expected]).await;
    }
    assert_eq!(server.leat("get cm,secrets -A -o name").await.ok(), "");
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn applying_the_same_again_takes_back_what_drains() {
    let down = Sink::down();
    let declared = trigger("t", &down.at("/"), "");
    let server = Server::start(&(broker("") + &declared)).await;
    run(&mut kubectl(&server, "apply -f -"), &declared).await.ok();
    server.post([1], "t").await;
    server.reload(&broker("")).await;
    server.condition("trigger/t", "Ready", "False").await;
    run(&mut kubectl(&server, "apply -f -"), &declared).await.ok();
    server.ready("trigger/t").await;
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn a_key_that_string_data_no_longer_has_is_removed() {
    let server = Server::start("").await;
    for (name, apply) in [("client", "apply -f -"), ("server", "apply --server-side -f -")] {
        check(&server, apply, &secret(name, "old: a, new: b"), &[]).await;
        check(&server, apply, &secret(name, "new: b"), &[]).await;
        let get = format!("get secret {name} -o jsonpath={{.data}}");
        assert_eq!(check(&server, &get, "", &[]).await.trim(), r#"{"new":"Yg=="}"#);
    }
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn a_manifest_means_to_leat_what_it_means_to_kubectl() {
    let server = Server::start("").await;
    let delivery = |text: &str| broker(&format!("delivery: {{{text}}}"));
    let config_map = |text: &str| {
        format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: default\n{text}\n")
    };
    let retries = ["010", "0x1F", "0o17", "0b11", "1_000", "+3", "3.0", "1e2"];
    let retries = retries.map(|retry| ("broker/default", delivery(&format!("retry: {retry}"))));
    let config_maps = [
        "immutable: no",
        "immutable: Off",
        "data: {day: 2030-01-31, time: 12:30:45, tilde: '~', tagged: !!str 010}",
        "data: {a: &x text, b: *x, 7: seven}",
        "data: {<<: {a: merged, b: merged}, b: own}",
        "data:\n  kept: |+\n    a\n\n  folded: >-\n    b\n    c\n  escaped: \"\\x41\\u00e9\\t\"",
        "data:\n  empty:\n  also: ~",
        "  creationTimestamp: null\n  labels:\ndata: {a: b}\n--- # the end",
    ];
    for (name, manifest) in
        retries.into_iter().chain(config_maps.map(|text| ("configmap/default", config_map(text))))
    {
        let mut stored = Vec::new();
        for by_kubectl in [true, false] {
            let output = match by_kubectl {
                true => run(&mut kubectl(&server, "create -f -"), &manifest).await,
                false => server.apply(&manifest).await,
            };
            assert!(output.status.success(), "{manifest}\n{output:?}");
            let object = server.get(name).await;
            stored.push(["spec", "data", "immutable"].map(|field| object[field].clone()));
            server.leat(&format!("delete {name}")).await.ok();
            server.gone(name).await;
        }
        assert_eq!(stored[0], stored[1], "{manifest}");
    }
}
