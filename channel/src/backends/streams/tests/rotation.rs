//! Rotations with replicas that lag and messages that come late, in simulated time. A seed
//! fixes the delays, but not the order of the tasks.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::slow_server::SlowServer;
use crate::backends::streams::log::StreamLog;
use crate::backends::streams::upkeep::Settings;
use crate::backends::streams::{Identities, Layout};
use crate::tests::{at, channel, checkpoint, event, numbers, rounds};
use crate::{EventStore, Log, Origin, Ownership, Partition, SubscriberStore};

const WRITERS: u64 = 12;
const BATCHES: u64 = 300;
const PAUSE: Duration = Duration::from_millis(100);

async fn replica(server: &Arc<SlowServer>, folder: &tempfile::TempDir) -> StreamLog {
    let identities = Identities::new(folder.path());
    let settings = Settings {
        streams: Arc::new(server.clone()),
        layout: Layout::new("test", 1),
        replica: identities.replica().await.unwrap(),
        origin: identities.origin_of(&channel("log")),
        rotations: identities.rotations_of(&channel("log")),
        retention: Duration::ZERO,
    };
    let log = StreamLog::open(settings).await;
    while log.health().into_result().is_err() {
        sleep(PAUSE).await;
    }
    log
}

/// Returns how many messages came too late for their stream.
async fn play(seed: u64) -> usize {
    let (server, folders) = (SlowServer::new(seed), [(); 3].map(|()| tempfile::tempdir().unwrap()));
    let logs = join_all(folders.iter().map(|folder| replica(&server, folder))).await;
    let mut ownership = loop {
        if let Ok(ownership) = logs[0].subscribe(&"a".into()).await {
            break ownership;
        }
        sleep(PAUSE).await;
    };
    while !matches!(ownership.recv().await, Some(Ownership::Gained(..))) {}
    drop(ownership);

    // A batch that was refused may have been stored all the same, so it may come twice.
    let (read, refused) =
        ([(); 3].map(|()| RefCell::new(Vec::new())), RefCell::new(BTreeSet::new()));
    let write = async |writer: u64| {
        for batch in 0..BATCHES {
            sleep(PAUSE * 8).await;
            let ids = [0, 1].map(|place| (batch * 2 + place) * WRITERS + writer);
            let (log, events) =
                (&logs[(batch + writer) as usize % 3], ids.map(|id| event(id).with_data("")));
            while log.append(events.to_vec(), Origin::Producer).await.is_err() {
                refused.borrow_mut().extend(ids);
                sleep(PAUSE).await;
            }
        }
    };
    let follow = async |(log, read): (&StreamLog, &RefCell<Vec<u64>>)| loop {
        let from = at(read.borrow().len() as u64);
        log.wait_for(from).await;
        match log.read(from, 100).await {
            Ok(page) => {
                assert_eq!(page.next - from.offset, page.records.len() as u64, "seed {seed}");
                read.borrow_mut().extend(numbers(&page.records));
            }
            Err(_) => sleep(PAUSE).await,
        }
    };
    let least_read = || read.iter().map(|read| read.borrow().len() as u64).min().unwrap();
    // The subscriber trails the readers, so that a late writer still finds the end of its stream.
    let trim = async |log: &StreamLog| loop {
        let settled = least_read();
        sleep(Duration::from_secs(20)).await;
        log.checkpoint(Partition::FIRST, vec![checkpoint("a", settled, &[], &[])]).await.unwrap();
        let _ = log.trim().await;
    };
    let run = async {
        join_all((0..WRITERS).map(write)).await;
        while !logs[0].end(Partition::FIRST).await.is_ok_and(|end| end.get() == least_read()) {
            sleep(PAUSE).await;
        }
    };
    tokio::select! {
        biased;
        () = run => {}
        _ = join_all(logs.iter().zip(&read).map(follow)) => {}
        _ = join_all(logs.iter().map(trim)) => {}
        () = sleep(Duration::from_secs(3600)) => panic!("seed {seed} stands still"),
    }

    let [first, second, third] = read.map(RefCell::into_inner);
    assert!(first == second && first == third, "with seed {seed} the replicas disagree");
    let mut next = Vec::from_iter(0..WRITERS);
    for number in &first {
        let expected = &mut next[(number % WRITERS) as usize];
        if number >= expected || !refused.borrow().contains(number) {
            assert_eq!(number, expected, "seed {seed}");
            *expected += WRITERS;
        }
    }
    assert!(next.iter().all(|next| *next >= 2 * BATCHES * WRITERS), "seed {seed}");
    let names = Vec::from_iter(server.streams.lock().keys().cloned());
    assert!(names.len() <= 3 && !names.contains(&"0".into()), "seed {seed} leaves {names:?}");
    assert_eq!(logs[0].losses().await, []);
    *server.taken.lock() - first.len()
}

#[tokio::test(start_paused = true)]
async fn every_replica_reads_each_event_once_and_in_order_though_some_come_late() {
    let (mut seed, mut late) = (0, 0);
    while seed < rounds(3) || late == 0 {
        assert!(seed < 50 || late > 0, "no message came late");
        late += play(seed).await;
        seed += 1;
    }
}
