//! The fault model: seeded scripts of edits, failures and kills, and an oracle for their outcome.
//! CONTRIBUTING.md says how to run it for longer.

mod cases;
mod cluster;
mod consumer;
mod generator;
pub mod history;
pub mod oracle;
mod reports;
mod runner;
mod script;
mod shrink;
pub mod topology;

use self::runner::{Backend, Counts, play};
use self::script::Step;
use crate::harness::{Streams, on_streams, setting};

const SHOWN_VIOLATIONS: usize = 8;

/// Plays the script, and fails with the shortest one that it finds for the same fault.
async fn check(script: Vec<Step>, backend: &Backend, origin: &str) -> Counts {
    let violations = match play(&script, backend).await {
        Ok(counts) => return counts,
        Err(violations) => violations,
    };
    println!("{origin} on {backend:?} has {} violation(s):", violations.len());
    violations
        .iter()
        .take(SHOWN_VIOLATIONS)
        .for_each(|(fault, what)| println!("{fault:?}: {what}"));
    let (fault, steps) = (violations[0].0, script.len());
    let short = shrink::shrink(script, fault, backend, setting("SHRINK_RUNS", 40)).await;
    let text = script::to_text(&short);
    panic!(
        "{fault:?} in {origin}; SCRIPT=FILE plays these {} of its {steps} steps:\n{text}",
        short.len()
    );
}

async fn explore(backend: Backend, usual_steps: u64) {
    if let Ok(path) = std::env::var("SCRIPT") {
        check(script::from_text(&std::fs::read_to_string(&path).unwrap()), &backend, &path).await;
        return;
    }
    let (first, steps) = (setting("SEED", 1), setting("STEPS", usual_steps) as usize);
    let mut total = Counts::default();
    for seed in first..first + setting("SEEDS", 1) {
        let mut script = generator::generate(seed, steps, setting("KILL_PERCENT", 10) as u8);
        match backend {
            Backend::Cluster(_) => script = cluster::adapted(script),
            Backend::Memory | Backend::Sled => {
                generator::add_erasures(&mut script, seed, matches!(backend, Backend::Sled))
            }
            Backend::Kafka(_) | Backend::Streams(_) | Backend::Forgetful(_) => {}
        }
        let counts = check(script, &backend, &format!("SEED={seed}")).await;
        total = Counts {
            edits: total.edits + counts.edits,
            kills: total.kills + counts.kills,
            accepted: total.accepted + counts.accepted,
            requests: total.requests + counts.requests,
        };
        println!("up to SEED={seed}: {total:?}");
    }
    assert!(total.edits > 0 && total.requests > 0, "nothing was tried");
}

#[tokio::test]
async fn generated_on_sled() {
    explore(Backend::Sled, 60).await;
}

#[tokio::test]
async fn generated_in_memory() {
    explore(Backend::Memory, 60).await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn generated_on_kafka() {
    explore(kafka(), 30).await;
}

on_streams!(generated);
async fn generated(on: Streams) {
    explore(Backend::Streams(on.shared().flags()), 40).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn generated_while_streams_rotate() {
    explore(Backend::Forgetful(Streams::Rabbitmq.shared().flags()), 40).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes and NATS"]
async fn generated_in_a_cluster() {
    let flags = match std::env::var("CLUSTER_CHANNEL").as_deref() {
        Ok("kafka") => [
            "--default-channel=kafka".into(),
            format!("--kafka-bootstrap={}", std::env::var("KAFKA_BOOTSTRAP").unwrap()),
        ],
        Ok("rabbitmq") => Streams::Rabbitmq.shared().flags(),
        _ => Streams::Nats.shared().flags(),
    };
    explore(Backend::Cluster(flags), 40).await;
}

fn kafka() -> Backend {
    Backend::Kafka(std::env::var("KAFKA_BOOTSTRAP").expect("see CONTRIBUTING.md"))
}
