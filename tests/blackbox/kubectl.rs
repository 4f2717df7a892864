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

fn deployment(container: &str) -> String {
    let app = std::path::Path::new(env!("CARGO_BIN_EXE_leat")).with_file_name("examples/test-app");
    format!(
        "---\n{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: web, labels: {{set: a}}}}, spec: {{selector: {{matchLabels: {{app: web}}}}, \
         template: {{metadata: {{labels: {{app: web}}}}, spec: {{containers: [{{name: c, command: [{app:?}], {container}}}]}}}}}}}}\n\
         ---\n{{apiVersion: v1, kind: Service, metadata: {{name: web, labels: {{set: a}}}}, spec: {{selector: {{app: web}}, ports: [{{port: 80, targetPort: http}}]}}}}\n"
    )
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn a_deployment_is_edited_scaled_restarted_forwarded_and_pruned() {
    let server = Server::start("").await;
    let first = deployment(
        "ports: [{name: http, containerPort: 7000}], env: [{name: URL, value: $(ORIGIN)/new}]",
    );
    let second =
        first.replace("7000", "7001").replace("env: [", "env: [{name: ORIGIN, value: here}, ");
    check(&server, "apply -f -", &first, &[]).await;
    check(&server, "apply -f -", &second, &["web configured"]).await;
    check(
        &server,
        "get deploy/web -o jsonpath={..containerPort},{..env[*].name}",
        "",
        &["7001,ORIGIN URL"],
    )
    .await;
    check(&server, "scale deploy/web --replicas=2", "", &["scaled"]).await;
    check(&server, "scale deploy/web --current-replicas=2 --replicas=3", "", &["scaled"]).await;
    check(&server, "rollout status deploy/web", "", &["successfully rolled out"]).await;
    let before = check(&server, "get pods -o name", "", &[]).await;
    check(&server, "rollout restart deploy/web", "", &[]).await;
    check(&server, "rollout status deploy/web", "", &["successfully rolled out"]).await;
    let after = check(&server, "get pods -o name", "", &[]).await;
    assert!(
        after.lines().count() == 3 && after.lines().all(|pod| !before.contains(pod)),
        "{before}{after}"
    );

    let forwarding =
        Process::spawn(&mut kubectl(&server, "port-forward --address=127.0.0.1 svc/web :80"));
    forwarding.printed("-> 7001").await;
    let url = format!("http://{}", forwarding.stdout().split(' ').nth(2).unwrap());
    for _ in 0..3 {
        let (client, body) = (client().build().unwrap(), vec![7; 1 << 20]);
        assert_has(&client.get(&url).send().await.unwrap().text().await.unwrap(), &["here/new"]);
        assert!(
            client
                .post(format!("{url}/echo"))
                .body(body.clone())
                .send()
                .await
                .unwrap()
                .bytes()
                .await
                .unwrap()
                == body
        );
    }
    assert_has(
        &run(&mut kubectl(&server, "exec deploy/web -- true"), "").await.refused(),
        &["runs no commands"],
    );

    let kept = "{apiVersion: v1, kind: ServiceAccount, metadata: {name: web, labels: {set: a}}}";
    let pruned = run(&mut kubectl(&server, "apply --prune -l set=a -f -"), kept).await.ok();
    assert_has(
        &pruned,
        &["serviceaccount/web created", "deployment.apps/web pruned", "service/web pruned"],
    );
}

#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn commands_that_send_protobuf_or_look_around() {
    let server = Server::start("").await;
    for (words, expected) in [
        ("create deployment web --image=a --port=81 --replicas=0", "created"),
        ("get deploy/web -o jsonpath={.spec.replicas},{..containerPort},{..image}", "0,81,a"),
        ("create service clusterip web --tcp=80:http", "created"),
        ("get svc/web -o jsonpath={..targetPort}", "http"),
        ("create role app:Reader --verb=get --resource=pods", "created"),
        ("auth can-i delete brokers", "yes"),
        ("get crd", "brokers.eventing.knative.dev"),
        ("get crd jobsinks.sinks.knative.dev -o jsonpath={.spec.names.kind}", "JobSink"),
        (
            r#"patch cm config-features -n knative-serving -p {"data":{"tag-header-based-routing":"enabled"}}"#,
            "patched",
        ),
        ("get cm config-features -n knative-serving -o jsonpath={.data}", "enabled"),
    ] {
        check(&server, words, "", &[expected]).await;
    }
    let refused =
        run(&mut kubectl(&server, "apply -f -"), &resource("apps", "StatefulSet", "db", ""))
            .await
            .refused();
    assert_has(&refused, &["Leat has no StatefulSet"]);
}

/// `kubectl patch --local` merges with the code that Kubernetes' API server has.
#[tokio::test]
#[ignore = "needs kubectl, on the PATH or named by KUBECTL"]
async fn generated_strategic_patches_merge_as_in_kubernetes() {
    use serde_json::{Value, json};
    let (server, mut rng) = (Server::start("").await, fastrand::Rng::with_seed(setting("SEED", 1)));
    let path = "/apis/apps/v1/namespaces/default/deployments/web";
    let pod = json!({"containers": [{"name": "c", "image": "a"}]});
    let start = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"template": {"spec": pod}}});
    check(&server, "create -f -", &start.to_string(), &[]).await;
    for round in 0..setting("PATCHES", 60) {
        let mut container = json!({"name": "c"});
        for (list, key, other) in [
            ("env", "name", "value"),
            ("ports", "containerPort", "name"),
            ("volumeMounts", "mountPath", "name"),
        ] {
            let mut ids = Vec::from_iter(
                (1..8).map(|id| if list == "ports" { json!(id) } else { json!(format!("n{id}")) }),
            );
            rng.shuffle(&mut ids);
            let (named, rest) = ids.split_at(rng.usize(1..6));
            let changed = named.iter().enumerate().filter(|(index, _)| *index == 0 || rng.bool());
            let mut items =
                Vec::from_iter(changed.map(|(_, id)| json!({key: id, other: format!("v{round}")})));
            items.extend(
                rest.iter().take(rng.usize(..3)).map(|id| json!({key: id, "$patch": "delete"})),
            );
            match rng.u8(..8) {
                0 => items.push(json!({"$patch": "replace"})),
                1..5 => {
                    container[format!("$setElementOrder/{list}")] =
                        named.iter().map(|id| json!({key: id})).collect()
                }
                _ => {}
            }
            container[list] = items.into();
        }
        let source = ["emptyDir", "secret", "configMap"][rng.usize(..3)];
        let volume = json!({"name": "v", "$retainKeys": ["name", source], source: {}});
        let plain = json!({"name": "c", "env": [{"name": "n1"}], "ports": [{"containerPort": 1}], "volumeMounts": [{"mountPath": "n1"}]});
        let pod = match round {
            0 => json!({"containers": [plain], "volumes": [{"name": "v"}]}),
            _ => json!({"containers": [container], "volumes": [volume]}),
        };
        let patch = json!({"spec": {"template": {"spec": pod}}});
        let before =
            Api::of(&server).call(reqwest::Method::GET, path, Value::Null).await.1.to_string();
        let local =
            check(&server, &format!("patch --local -f - -o json -p {patch}"), &before, &[]).await;
        let served = check(&server, &format!("patch deploy/web -o json -p {patch}"), "", &[]).await;
        let [local, served] = [local, served]
            .map(|json| serde_json::from_str::<Value>(&json).unwrap()["spec"].take());
        assert_eq!(served, local, "{patch} on {before}");
    }
}
