//! The sled backend over a disk that loses power, against a model of what it has promised.
//!
//! sled's own files are outside this layer, and count as durable once committed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use leat_platform::files::{Disk, Entry, Files, WritableFile};
use parking_lot::Mutex;

use super::*;

const LIMITS: Limits =
    Limits { quota: 100_000, dead_letter_quota: 100_000, retention: Duration::ZERO };

#[derive(Debug, Clone)]
struct Fragile(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    /// The power goes when this many more changes have been made.
    changes_left: u32,
    synced: BTreeMap<PathBuf, Vec<u8>>,
    /// Syncs in a folder of this name do nothing, as if they had been taken out of the code.
    skipped: &'static str,
}

#[derive(Debug)]
struct FragileFile(Box<dyn WritableFile>, PathBuf, Fragile);

impl Fragile {
    fn change(&self) -> io::Result<()> {
        let left = &mut self.0.lock().changes_left;
        *left = left.checked_sub(1).ok_or(io::Error::other("the power is off"))?;
        Ok(())
    }

    /// Leaves what was synced and some of the rest, with holes. A removal may not have happened.
    fn lose_power(&self, random: &mut fastrand::Rng) {
        for (path, synced) in &self.0.lock().synced {
            let mut bytes = match fs::read(path) {
                Ok(written) if written.starts_with(synced) => written,
                Err(_) if random.bool() => continue,
                _ => synced.clone(),
            };
            bytes.truncate(random.usize(synced.len()..=bytes.len()));
            bytes[synced.len()..]
                .chunks_mut(512)
                .filter(|_| random.u8(..4) == 0)
                .for_each(|sector| sector.fill(0));
            fs::write(path, bytes).unwrap();
        }
    }
}

impl Files for Fragile {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        Disk.list(folder)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn WritableFile>> {
        self.change()?;
        self.0.lock().synced.entry(path.into()).or_insert(fs::read(path).unwrap_or_default());
        Ok(Box::new(FragileFile(Disk.open(path)?, path.into(), self.clone())))
    }

    fn read(&self, path: &Path, position: u64, len: usize) -> io::Result<Vec<u8>> {
        Disk.read(path, position, len)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change().and_then(|()| Disk.remove(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change().and_then(|()| Disk.rename(from, to))?;
        let synced = &mut self.0.lock().synced;
        let bytes = synced.remove(from).unwrap_or_default();
        synced.insert(to.into(), bytes);
        Ok(())
    }

    fn free_space(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }
}

impl WritableFile for FragileFile {
    fn write(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.2.change().and_then(|()| self.0.write(position, bytes))
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        self.2.change().and_then(|()| self.0.truncate(len))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.2.change()?;
        let mut state = self.2.0.lock();
        if self.1.parent().and_then(Path::file_name) != Some(state.skipped.as_ref()) {
            state.synced.insert(self.1.clone(), fs::read(&self.1)?);
        }
        Ok(())
    }
}

/// The model of what the log has promised to keep. Events are identified by their numbers.
#[derive(Default)]
struct Promised {
    offered: u64,
    unsettled: BTreeSet<u64>,
    dead_lettered: BTreeSet<u64>,
}

impl Promised {
    /// Acts as a producer, a subscriber and an operator would. `None` once the power is off.
    async fn step(&mut self, log: &SledLog, random: &mut fastrand::Rng) -> Option<()> {
        let batch = self.offered..self.offered + random.u64(1..4);
        self.offered = batch.end;
        log.append(batch.clone().map(event).collect(), Origin::Internal).await.ok()?;
        self.unsettled.extend(batch);
        let page = log
            .read(at(resume(log, "a").await.progress.next.get()), random.usize(1..5))
            .await
            .ok()?;
        let taken = numbers(&page.records);
        for &number in taken.iter().filter(|_| random.u8(..4) == 0) {
            log.dead_letter(letter(number)).await.ok()?;
            self.dead_lettered.insert(number);
        }
        self.unsettled.retain(|number| !taken.contains(number));
        log.checkpoint(Partition::FIRST, vec![checkpoint("a", page.next.get(), &[], &[])])
            .await
            .ok()?;
        let mut letters = log.dead_letters(None, 100).await.ok()?;
        random.shuffle(&mut letters);
        for (number, letter) in letters.into_iter().skip(3) {
            self.dead_lettered.remove(&letter.failed_delivery.position.offset.get());
            log.record_fates(vec![(
                Some(number),
                Fate::new(FateKind::Purged, letter.failed_delivery),
            )])
            .await
            .ok()?;
        }
        log.trim().await.ok()
    }

    async fn is_kept_by(&self, log: &SledLog) -> bool {
        let records = read_all(log, resume(log, "a").await.progress.next).await;
        let letters =
            log.dead_letters(None, 1000).await.unwrap().into_iter().map(|(_, letter)| letter.event);
        let [events, letters] =
            [records.into_iter().map(|record| record.event).collect::<Vec<_>>(), letters.collect()]
                .map(|all| {
                    let numbers: BTreeSet<u64> =
                        all.iter().map(|stored| stored.id().parse().unwrap()).collect();
                    assert!(
                        all.iter().all(|stored| *stored == event(stored.id().parse().unwrap()))
                            && numbers.last() < Some(&self.offered.max(1))
                    );
                    numbers
                });
        self.unsettled.is_subset(&events) && self.dead_lettered.is_subset(&letters)
    }
}

/// Whether everything that was promised survives three power cuts, some of which fall within
/// recovery.
async fn survives(seed: u64, skipped: &'static str) -> bool {
    let (dir, mut random, mut promised) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed), Promised::default());
    let open = async || SledLog::open(dir.path().into(), LIMITS, Disk).await.unwrap();
    let first = open().await;
    resume(&first, "a").await;
    first.close().await;
    for changes_left in [random.u32(..300), random.u32(..20), random.u32(..300)] {
        let disk =
            Fragile(Arc::new(State { changes_left, synced: BTreeMap::new(), skipped }.into()));
        if let Ok(log) = SledLog::open(dir.path().into(), LIMITS, disk.clone()).await {
            while promised.step(&log, &mut random).await.is_some() {}
            log.close().await;
        }
        disk.lose_power(&mut random);
    }
    let log = open().await;
    let is_kept = promised.is_kept_by(&log).await;
    if skipped == "none" {
        assert_eq!(log.losses().await, [], "a false alarm, with the seed {seed}");
        log.trim().await.unwrap();
        let listed = log.dead_letters(None, 1000).await.unwrap().len() as u64;
        log.close().await;
        assert_eq!(SledLog::verify(dir.path()).unwrap().dead_letters, listed, "the seed {seed}");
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
    for skipped in ["events", "dead-letters"] {
        let mut seeds = 0..20;
        while survives(seeds.next().expect("no loss was noticed"), skipped).await {}
    }
}
