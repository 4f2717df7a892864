//! Measures the time from post to arrival at a fixed rate. This process is both the load and the
//! sink, so both times come from one clock.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::load::{EXACT, ROUNDS, TYPE, manifests, median};
use crate::rig::{Process, Rig};

/// Five events are posted each millisecond, which is the timer's resolution.
const EVENTS_A_TICK: usize = 5;
const TICKS: usize = 2000;

pub async fn run(rig: &Rig) -> Result<()> {
    let (epoch, arrivals) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let (listener, shared) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await?, arrivals.clone());
    let port = listener.local_addr()?.port();
    let sink = async move |headers: HeaderMap, _: axum::body::Bytes| {
        let posted = headers.get("ce-id").and_then(|id| id.to_str().ok()?.parse::<f64>().ok());
        shared.lock().extend(posted.map(|posted| epoch.elapsed().as_secs_f64() - posted));
        StatusCode::ACCEPTED
    };
    tokio::spawn(leat_platform::http_server::serve(
        listener,
        axum::Router::new().fallback(sink),
        None,
        Default::default(),
    ));
    let (folder, manifests) =
        (Rig::folder()?, manifests(1, EXACT, &format!("http://127.0.0.1:{port}")));
    let subjects = [
        ("nginx", rig.proxy_to(port).await?),
        ("sled", rig.leat(&folder, &manifests, &[]).await?.0),
    ];
    let (mut samples, mut syncs) = ([const { Vec::new() }; 2], Vec::new());
    // The first round opens the connections.
    for round in 0..=ROUNDS {
        for ((_, subject), samples) in subjects.iter().zip(&mut samples) {
            offer(rig, subject, epoch).await?;
            tokio::time::sleep(Duration::from_millis(300)).await;
            let arrived = std::mem::take(&mut *arrivals.lock());
            ensure!(
                arrived.len() == TICKS * EVENTS_A_TICK,
                "only {} events arrived",
                arrived.len()
            );
            samples.extend(arrived.into_iter().filter(|_| round > 0));
        }
        let mut file = std::fs::File::create(folder.path().join("probe"))?;
        for _ in 0..200 {
            let started = Instant::now();
            file.write_all(&[0; 1200]).and_then(|()| file.sync_data())?;
            syncs.push(started.elapsed().as_secs_f64());
        }
    }
    for ((name, _), mut samples) in subjects.iter().zip(samples) {
        samples.sort_by(f64::total_cmp);
        let [p50, p99, p999] =
            [0.5, 0.99, 0.999].map(|share| 1e3 * samples[(samples.len() as f64 * share) as usize]);
        println!(
            "| Latency at 5,000 events/s: {name} | p50 {p50:.2} ms, p99 {p99:.2} ms, p99.9 {p999:.2} ms |"
        );
    }
    println!("| One append and sync on this disk | {:.2} ms |", 1e3 * median(syncs));
    Ok(())
}

/// Posts events at a fixed rate, whether or not earlier ones have been answered. Each event's id is
/// the time at which it was posted.
async fn offer(rig: &Rig, subject: &Process, epoch: Instant) -> Result<()> {
    let (mut ticks, mut posts, url) =
        (tokio::time::interval(Duration::from_millis(1)), JoinSet::new(), subject.url());
    for _ in 0..TICKS {
        ticks.tick().await;
        for _ in 0..EVENTS_A_TICK {
            let request = rig
                .http
                .post(&url)
                .header("ce-specversion", "1.0")
                .header("ce-source", "/bench")
                .header("ce-type", TYPE);
            posts.spawn(
                request
                    .header("ce-id", epoch.elapsed().as_secs_f64().to_string())
                    .body(&[b'x'; 1024][..])
                    .send(),
            );
        }
        while let Some(answer) = posts.try_join_next() {
            answer??.error_for_status()?;
        }
    }
    posts
        .join_all()
        .await
        .into_iter()
        .try_for_each(|answer| Ok(answer?.error_for_status().map(drop)?))
}
