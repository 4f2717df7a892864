//! The most events a second on two cores, which the load and the sink share with Leat, and the delay
//! from post to arrival at 80% of that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::body::Bytes;
use axum::http::Request;
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::latency::{Arrivals, percentiles};
use crate::load::{EXACT, Load, ROUNDS, TYPE, manifests, median};
use crate::rig::{BOTH_CORES, Process, Rig};

const CONNECTIONS: u32 = 256;
const ROUND: Duration = Duration::from_secs(3);

pub async fn run() -> Result<()> {
    let (rig, folders) =
        (&Rig::start(BOTH_CORES, BOTH_CORES).await?, [Rig::folder()?, Rig::folder()?]);
    let (leat, _) = rig.leat(&folders[0], &manifests(1, EXACT, &rig.sink.url()), &[]).await?;
    let mut rates = Vec::new();
    for _ in 0..ROUNDS {
        let (load, before) = (Load { cores: BOTH_CORES, ..Load::USUAL }, rig.count().await?);
        load.run(rig, &leat)?;
        let after = rig.count().await?;
        rates.push((after - before) as f64 / f64::from(load.seconds));
        rig.delivered_since(after).await?;
    }
    println!("| Throughput on two cores, with wrk and nginx | {:.0} events/s |", median(rates));

    // Timing each event takes a slower load and sink, so the throughput is measured with those too.
    let arrivals = Arrivals::start().await?;
    let (leat, _) = rig.leat(&folders[1], &manifests(1, EXACT, &arrivals.url()), &[]).await?;
    let mut rates = Vec::new();
    for _ in 0..ROUNDS {
        let posted = offer(&leat, &arrivals, None).await?;
        rates.push(arrivals.count() as f64 / ROUND.as_secs_f64());
        arrivals.take(posted).await?;
    }
    let (rate, mut delays) = (median(rates), Vec::new());
    for _ in 0..ROUNDS {
        delays.extend(arrivals.take(offer(&leat, &arrivals, Some(0.8 * rate)).await?).await?);
    }
    println!(
        "| The same with the timing rig; the delay at 80% of that | {rate:.0} events/s; {} |",
        percentiles(delays)
    );
    Ok(())
}

/// Posts for one round, at the rate or else as fast as answers come, and returns how many events that
/// was. At a rate, an event's time is when it was due, so that waiting for a connection counts.
async fn offer(leat: &Process, arrivals: &Arc<Arrivals>, rate: Option<f64>) -> Result<usize> {
    let (mut posters, mut senders) = (JoinSet::new(), Vec::new());
    for _ in 0..CONNECTIONS {
        let stream = TcpStream::connect(("127.0.0.1", leat.port)).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        senders.push(sender);
    }
    let started = Instant::now();
    for (first, mut sender) in (0..).zip(senders) {
        let arrivals = arrivals.clone();
        posters.spawn(async move {
            for count in 0.. {
                let number = f64::from(first + count * CONNECTIONS);
                let due =
                    rate.map_or(started.elapsed(), |rate| Duration::from_secs_f64(number / rate));
                if due >= ROUND {
                    return Ok(count as usize);
                }
                if rate.is_some() {
                    tokio::time::sleep_until((started + due).into()).await;
                }
                let request = Request::post("/default/default").header("host", "leat");
                let request = request.header("ce-specversion", "1.0").header("ce-source", "/bench");
                let request =
                    request.header("ce-type", TYPE).header("ce-id", arrivals.id_at(started + due));
                sender.ready().await?;
                let answer = sender
                    .send_request(request.body(Full::new(Bytes::from_static(&[b'x'; 1024])))?);
                ensure!(answer.await?.status().is_success(), "an event was refused");
            }
            Ok(0)
        });
    }
    posters.join_all().await.into_iter().sum()
}
