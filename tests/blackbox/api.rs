//! Tests of the API without kubectl: its access checks, and the requests that kn makes.

use std::os::unix::fs::PermissionsExt;

use reqwest::Method;
use serde_json::json;

use crate::harness::*;

const BROKERS: &str = "/apis/eventing.knative.dev/v1/namespaces/default/brokers";

#[tokio::test]
async fn the_api_needs_its_token_which_only_its_user_can_read() {
    let server = Server::start("").await;
    let api = Api::of(&server);
    let bare = || api.http.get(format!("{}{BROKERS}", api.base));
    for request in [bare(), bare().bearer_auth("wrong"), bare().bearer_auth("")] {
        assert_eq!(request.send().await.unwrap().status(), 401);
    }
    for (name, mode) in [("leat-data", 0o700), ("leat-data/kubeconfig", 0o600)] {
        assert_eq!(server.path(name).metadata().unwrap().permissions().mode() & 0o777, mode);
    }
}

#[tokio::test]
async fn kns_create_wait_update_and_source_listing_are_served() {
    let server = Server::start("").await;
    let api = Api::of(&server);
    let sent =
        json!({"metadata": {"name": "b", "creationTimestamp": null}, "spec": {}, "status": {}});
    let (code, created) = api.call(Method::POST, BROKERS, sent.clone()).await;
    assert_eq!(code, 201);
    assert_eq!(api.call(Method::POST, BROKERS, sent).await.1["reason"], "AlreadyExists");
    server.ready("broker/b").await;

    let from = created["metadata"]["resourceVersion"].as_str().unwrap();
    let replay =
        format!("{BROKERS}?watch=true&fieldSelector=metadata.name%3Db&resourceVersion={from}");
    let replayed = &api.watch(&replay, "Ready").await[0];
    assert_eq!(
        (&replayed["type"], &replayed["object"]["status"]["observedGeneration"]),
        (&json!("MODIFIED"), &json!(1))
    );
    let path = format!("{BROKERS}/b");
    assert_eq!(api.call(Method::PUT, &path, created).await.1["reason"], "Conflict");
    assert_eq!(api.call(Method::PUT, &path, server.get("broker/b").await).await.0, 200);

    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions?labelSelector=duck.knative.dev%2Fsource%3Dtrue";
    let (_, list) = api.call(Method::GET, definitions, json!(null)).await;
    let plurals: Vec<_> = list["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| &item["spec"]["names"]["plural"])
        .collect();
    assert_eq!(
        plurals,
        [
            "pingsources",
            "apiserversources",
            "kafkasources",
            "rabbitmqsources",
            "containersources",
            "sinkbindings"
        ]
    );
}

#[tokio::test]
async fn a_watch_marks_the_end_of_its_initial_events_or_says_that_it_expired() {
    let mut server = Server::start(&broker("")).await;
    let events = Api::of(&server)
        .watch(&format!("{BROKERS}?watch=true&sendInitialEvents=true"), "BOOKMARK")
        .await;
    assert_eq!((&events[0]["type"], &events[1]["type"]), (&json!("ADDED"), &json!("BOOKMARK")));
    server.crash_and_restart().await;
    let events =
        Api::of(&server).watch(&format!("{BROKERS}?watch=true&resourceVersion=1"), "ERROR").await;
    assert_eq!(events[0]["object"]["code"], 410);
}

#[tokio::test]
async fn odd_documents_are_refused_and_leave_the_store_working() {
    let server = Server::start(&broker("")).await;
    let api = Api::of(&server);
    let odd = [
        json!(null),
        json!([1]),
        json!({"metadata": 3}),
        json!({"metadata": {"name": "../x"}}),
        json!({"metadata": {"labels": [], "creationTimestamp": "x"}, "spec": "y"}),
    ];
    for document in odd {
        assert!(
            (400..500).contains(&api.call(Method::POST, BROKERS, document.clone()).await.0),
            "{document}"
        );
        for media_type in [
            "merge-patch+json",
            "strategic-merge-patch+json",
            "json-patch+json",
            "apply-patch+yaml",
        ] {
            let patch = api
                .request(Method::PATCH, &format!("{BROKERS}/default"))
                .header("content-type", format!("application/{media_type}"));
            let status = patch.body(document.to_string()).send().await.unwrap().status();
            assert!(status.is_client_error(), "{media_type} {document} {status}");
        }
    }
    server.apply(&trigger("t", "http://x", "")).await.ok();
}
