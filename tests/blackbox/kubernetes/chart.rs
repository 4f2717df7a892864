//! The chart itself.

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{in_namespace, leat_broker};
use crate::harness::*;

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn several_replicas_on_sled_are_refused_by_the_chart_and_by_the_server() {
    let cluster = Kubernetes::start(&[]).await;
    assert_has(
        &cluster.install("template", &["replicas=2"]).await.refused(),
        &["several replicas cannot share events on sled"],
    );
    let rendered = cluster
        .install("template", &["replicas=2", "channel=nats", "serviceMonitor.enabled=true"])
        .await
        .ok();
    assert_has(
        &rendered,
        &["kind: ServiceMonitor", "kind: PodDisruptionBudget", "runAsNonRoot: true"],
    );
    assert!(!rendered.contains("PersistentVolumeClaim") && !rendered.contains('*'), "{rendered}");

    let mut first = cluster.replica(&[]).await;
    let (dir, flags, env) =
        cluster.pod(&["--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]).await;
    let second = run(leat(&["serve"]).args(flags).envs(env).current_dir(dir.path()), "").await;
    assert_has(&second.refused(), &["several replicas cannot share events on sled"]);

    // A replica that was killed is no rival of the one that replaces it.
    first.stop(Signal::KILL).await;
    let _next = cluster.replica(&[]).await;
    cluster.apply(&leat_broker()).await;
    cluster.ready("broker/default").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_replica_gives_notice_and_uninstalling_leaves_no_finalizer() {
    let cluster = Kubernetes::start(&[]).await;
    cluster.kubectl("create namespace shop").await.ok();
    cluster.install("upgrade", &["shutdownDelay=600", "namespaces={shop}"]).await.ok();
    cluster.apply(&leat_broker()).await;
    cluster.apply(&in_namespace(&(leat_broker() + &trigger("t", "http://a", "")), "shop")).await;
    let mut replica = cluster.replica_for("shop", &[]).await;
    assert_eq!(
        cluster.ready("trigger/t -n shop").await["metadata"]["finalizers"],
        json!(["leat.dev/clean-up"])
    );
    assert_eq!(cluster.get("broker/default").await["status"], Value::Null);
    assert_eq!(
        cluster.kubectl("auth can-i get secrets --as=system:serviceaccount:leat:leat").await.stdout,
        "no\n"
    );
    cluster.route_operations(&replica).await;

    replica.process.signal(Signal::TERM);
    let readiness = format!("http://{}/readyz", replica.address("admin"));
    until("the probe to fail", async || {
        (replica.http.get(&readiness).send().await.unwrap().status() == 503).then_some(())
    })
    .await;
    replica.post([1], "t").await;

    let mut helm = Process::spawn(&mut cluster.helm("uninstall leat"));
    let pod = cluster.field("pods -n leat -l job-name=leat-uninstall", "/items/0").await;
    replica.stop(Signal::TERM).await.ok();
    let arguments: Vec<String> =
        serde_json::from_value(pod["spec"]["containers"][0]["args"].clone()).unwrap();
    let kubeconfig =
        cluster.kubeconfig("leat", pod["spec"]["serviceAccountName"].as_str().unwrap()).await;
    assert_has(
        &run(leat(&[]).args(arguments).env("KUBECONFIG", kubeconfig), "").await.ok(),
        &["from 2 resource(s)"],
    );
    let path = format!(
        "/api/v1/namespaces/leat/pods/{}/status",
        pod["metadata"]["name"].as_str().unwrap()
    );
    cluster.merge(&path, json!({"status": {"phase": "Succeeded"}})).await;
    helm.wait().await.ok();

    cluster.kubectl("delete namespace shop --timeout=80s").await.ok();
    let roles = cluster
        .api
        .request(Method::GET, "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings")
        .send()
        .await
        .unwrap();
    assert!(!roles.text().await.unwrap().contains("leat"));
}
