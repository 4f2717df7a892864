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

/// A sink that notes how long each event took. An event's id is the time at which it was posted.
pub struct Arrivals {
    epoch: Instant,
    port: u16,
    seconds: Mutex<Vec<f64>>,
}

impl Arrivals {
    pub async fn start() -> Result<Arc<Self>> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let arrivals = Arc::new(Self { epoch: Instant::now(), port, seconds: Mutex::default() });
        let shared = arrivals.clone();
        let sink = async move |headers: HeaderMap, _: axum::body::Bytes| {
            let posted = headers.get("ce-id").and_then(|id| id.to_str().ok()?.parse::<f64>().ok());
            let delay = posted.map(|posted| shared.epoch.elapsed().as_secs_f64() - posted);
            shared.seconds.lock().extend(delay);
            StatusCode::ACCEPTED
        };
        let router = axum::Router::new().fallback(sink);
        tokio::spawn(leat_platform::http_server::serve(listener, router, None, Default::default()));
        Ok(arrivals)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn id_at(&self, time: Instant) -> String {
        (time - self.epoch).as_secs_f64().to_string()
    }

    pub fn count(&self) -> usize {
        self.seconds.lock().len()
    }

    /// Waits until that many events have arrived, and takes their delays.
    pub async fn take(&self, count: usize) -> Result<Vec<f64>> {
        let started = Instant::now();
        while self.count() < count {
            ensure!(started.elapsed().as_secs() < 60, "only {} events arrived", self.count());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(std::mem::take(&mut *self.seconds.lock()))
    }
}

pub fn percentiles(mut seconds: Vec<f64>) -> String {
    seconds.sort_by(f64::total_cmp);
    let [p50, p99, p999] =
        [0.5, 0.99, 0.999].map(|share| 1e3 * seconds[(seconds.len() as f64 * share) as usize]);
    format!("p50 {p50:.2} ms, p99 {p99:.2} ms, p99.9 {p999:.2} ms")
}

pub async fn run(rig: &Rig) -> Result<()> {
    let arrivals = Arrivals::start().await?;
    let (folder, manifests) = (Rig::folder()?, manifests(1, EXACT, &arrivals.url()));
    let subjects = [
        ("nginx", rig.proxy_to(arrivals.port).await?),
        ("sled", rig.leat(&folder, &manifests, &[]).await?.0),
    ];
    let (mut samples, mut syncs) = ([const { Vec::new() }; 2], Vec::new());
    // The first round opens the connections.
    for round in 0..=ROUNDS {
        for ((_, subject), samples) in subjects.iter().zip(&mut samples) {
            offer(rig, subject, &arrivals).await?;
            let arrived = arrivals.take(TICKS * EVENTS_A_TICK).await?;
            samples.extend(arrived.into_iter().filter(|_| round > 0));
        }
        let mut file = std::fs::File::create(folder.path().join("probe"))?;
        for _ in 0..200 {
            let started = Instant::now();
            file.write_all(&[0; 1200]).and_then(|()| file.sync_data())?;
            syncs.push(started.elapsed().as_secs_f64());
        }
    }
    for ((name, _), samples) in subjects.iter().zip(samples) {
        println!("| Latency at 5,000 events/s: {name} | {} |", percentiles(samples));
    }
    println!("| One append and sync on this disk | {:.2} ms |", 1e3 * median(syncs));
    Ok(())
}

/// Posts events at a fixed rate, whether or not earlier ones have been answered.
async fn offer(rig: &Rig, subject: &Process, arrivals: &Arrivals) -> Result<()> {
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
                    .header("ce-id", arrivals.id_at(Instant::now()))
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
