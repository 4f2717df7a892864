//! The sled backend over a disk that loses power, against a model of what it has promised. Two
//! channels share the journal and the state database, which lose power too.

use std::collections::BTreeSet;
use std::path::Path;

use leat_platform::files::{Disk, Files};

use super::contract::Every;
use super::faulty_disk::FaultyDisk;
use super::*;

const LIMITS: Limits =
    Limits { quota: 200_000, dead_letter_quota: 100_000, retention: Duration::ZERO };

/// The model of what one log has promised to keep. Events are identified by their numbers.
#[derive(Default)]
struct Promised {
    offered: u64,
    next: Offset,
    unsettled: BTreeSet<u64>,
    parked: BTreeSet<(Offset, u64)>,
    dead_lettered: BTreeSet<u64>,
}

impl Promised {
    /// Acts as a producer, a subscriber and an operator would. `None` once the power is off.
    async fn step(&mut self, log: &dyn Log, random: &mut fastrand::Rng) -> Option<()> {
        let batch = self.offered..self.offered + random.u64(1..6);
        self.offered = batch.end;
        log.append(batch.clone().map(event).collect(), Origin::Internal).await.ok()?;
        self.unsettled.extend(batch);
        let next = log.subscriber_states(&"a".into()).await.ok()?[0].1.progress.next;
        let page = log.read(at(next.get()), random.usize(1..9)).await.ok()?;
        for (record, number) in page.records.iter().zip(numbers(&page.records)) {
            match random.u8(..8) {
                0 | 1 => {
                    log.dead_letter(letter(number)).await.ok()?;
                    self.dead_lettered.insert(number);
                }
                2 => {
                    log.park(&"a".into(), at(record.offset.get()), parked(1)).await.ok()?;
                    self.parked.insert((record.offset, number));
                }
                _ => {}
            }
            self.unsettled.remove(&number);
        }
        let released = (self.parked.len() > 4).then(|| self.parked.pop_first()).flatten();
        let released = Vec::from_iter(released.map(|(offset, _)| offset.get()));
        log.checkpoint(Partition::FIRST, vec![checkpoint("a", page.next.get(), &[], &released)])
            .await
            .ok()?;
        self.next = page.next;
        let mut letters = log.dead_letters(None, 100).await.ok()?;
        random.shuffle(&mut letters);
        for (number, letter) in letters.into_iter().skip(3) {
            self.dead_lettered.remove(&letter.failed_delivery.position.offset.get());
            let fate = Fate::new(FateKind::Purged, letter.failed_delivery);
            log.record_fates(vec![(Some(number), fate)]).await.ok()?;
        }
        match random.u8(..3) {
            0 => log.trim().await.ok(),
            _ => log.thin(&Every(1)).await.ok().map(drop),
        }
    }

    async fn is_kept_by(&self, log: &dyn Log) -> bool {
        let (records, next) =
            (read_all(log, Offset::ZERO).await, resume(log, "a").await.progress.next);
        let letters = log.dead_letters(None, 1000).await.unwrap();
        let number = |stored: &Event| {
            let number = stored.id().parse().unwrap();
            assert!(*stored == event(number) && number < self.offered);
            number
        };
        let unread = records.iter().filter(|record| record.offset >= next);
        let retries = log
            .parked(&"a".into(), Partition::FIRST, ParkedFrom::Offset(Offset::ZERO), 1000)
            .await
            .unwrap();
        let is_parked =
            |record: &&Record| retries.iter().any(|(offset, _)| *offset == record.offset);
        let parked =
            records.iter().filter(is_parked).map(|record| (record.offset, number(&record.event)));
        next >= self.next
            && self.unsettled.is_subset(&unread.map(|record| number(&record.event)).collect())
            && self.parked.is_subset(&parked.collect())
            && self
                .dead_lettered
                .is_subset(&letters.iter().map(|(_, letter)| number(&letter.event)).collect())
    }
}

/// Returns the logs that can be opened.
async fn open(root: &Path, files: impl Files) -> (SledProvider, Vec<Arc<dyn Log>>) {
    let (provider, mut logs) = (SledProvider::new(root, LIMITS, None, files), Vec::new());
    for name in ["one", "other"] {
        logs.extend(provider.open(&channel(name), &()).await);
    }
    (provider, logs)
}

async fn close(provider: SledProvider, logs: Vec<Arc<dyn Log>>) {
    for log in logs {
        log.close().await;
    }
    provider.close().await;
}

/// Whether everything that was promised survives three power cuts, some of which fall within
/// recovery.
async fn survives(seed: u64, skipped_syncs: &'static str) -> bool {
    let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
    let mut promised = [Promised::default(), Promised::default()];
    let (provider, logs) = open(dir.path(), Disk).await;
    for log in &logs {
        resume(&**log, "a").await;
    }
    close(provider, logs).await;
    for changes_left in [random.u32(..1500), random.u32(..60), random.u32(..1500)] {
        let disk = FaultyDisk::default();
        disk.faults().changes_left = Some(changes_left);
        disk.faults().skipped_syncs = skipped_syncs;
        let (provider, logs) = open(dir.path(), disk.clone()).await;
        let mut is_on = logs.len() == 2;
        for log in &logs {
            is_on &= log.subscriber_states(&"a".into()).await.unwrap().len() == 1;
        }
        while is_on {
            let which = random.usize(..2);
            is_on = promised[which].step(&*logs[which], &mut random).await.is_some();
        }
        disk.faults().changes_left = Some(0);
        close(provider, logs).await;
        disk.lose_power(&mut random);
    }
    let (provider, logs) = open(dir.path(), Disk).await;
    let (mut is_kept, mut letters) = (logs.len() == 2, 0);
    for (log, promised) in logs.iter().zip(&promised) {
        is_kept &= promised.is_kept_by(&**log).await;
        if skipped_syncs == "none" {
            assert_eq!(log.losses().await, [], "a false alarm, with the seed {seed}");
            log.trim().await.unwrap();
            letters += log.dead_letters(None, 1000).await.unwrap().len() as u64;
        }
    }
    close(provider, logs).await;
    if skipped_syncs == "none" {
        let inspections = ChannelFolders::new(dir.path()).verify().unwrap().into_iter();
        let stored: u64 = inspections.map(|(_, found)| found.unwrap().dead_letters).sum();
        assert_eq!(stored, letters, "the seed {seed}");
    }
    is_kept
}

#[tokio::test]
async fn what_was_acknowledged_outlasts_it() {
    for seed in 0..rounds(12) {
        assert!(survives(seed, "none").await, "with the seed {seed}");
    }
}

#[tokio::test]
async fn the_model_notices_a_sync_that_is_taken_out() {
    for skipped in ["journal", "events", "dead-letters", "state"] {
        let mut seeds = 0..30;
        while survives(seeds.next().unwrap_or_else(|| panic!("no loss in {skipped}")), skipped)
            .await
        {}
    }
}
