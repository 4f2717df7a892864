//! The compose stack, with local processes in place of its containers.

use serde_json::Value;
use tokio::process::Command;

use super::*;

fn words(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect()
}

#[tokio::test]
#[ignore = "needs Kafka and Docker Compose"]
async fn the_stack_is_valid_and_its_manifests_deliver_to_both_sinks() {
    let mut compose = Command::new(std::env::var("COMPOSE").unwrap_or("docker-compose".into()));
    compose
        .args(["--profile", "*", "config", "--format", "json"])
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    let config: Value = serde_json::from_str(&run(&mut compose, "").await.ok()).unwrap();
    let services = config["services"].as_object().unwrap();
    for service in services.values() {
        assert!(service["healthcheck"]["test"].is_array());
        assert!(
            service["ports"]
                .as_array()
                .into_iter()
                .flatten()
                .all(|port| port["host_ip"] == "127.0.0.1")
        );
    }

    let (mut kafka, mut sinks) = (OwnKafka::new(), Vec::new());
    kafka.start().await;
    let mut resolve =
        services["leat-1"]["environment"]["LEAT_RESOLVE"].as_str().unwrap().to_owned();
    for name in ["healthy", "flaky"] {
        let command = words(&services[name]["command"]);
        assert_eq!(command[..3], ["listen", "--host", "0.0.0.0"]);
        let (sink, url) = Process::listen(&[&command[3..], &["-o", "json"]].concat()).await;
        resolve = resolve.replace(&format!("http://{name}:9000"), &url);
        sinks.push(sink);
    }
    let folder = services["leat-1"]["volumes"][0]["source"].as_str().unwrap();
    let manifests = std::fs::read_to_string(format!("{folder}/stack.yaml")).unwrap();
    let channel = services["leat-1"]["environment"]["LEAT_DEFAULT_CHANNEL"].as_str().unwrap();
    let flags = [
        "--default-channel",
        channel,
        "--kafka-bootstrap",
        &kafka.client().bootstrap,
        "--resolve",
        &resolve,
    ];
    let replicas = tokio::join!(
        Server::start_with(&manifests, &flags),
        Server::start_with(&manifests, &flags)
    );
    replicas.0.post(0..10, "t").await;
    replicas.1.post(10..20, "t").await;
    for sink in &sinks {
        sink.printed("Leat is running").await;
        for id in 0..20 {
            sink.printed(&format!(r#""id":"{id}""#)).await;
        }
    }
}
