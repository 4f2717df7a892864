//! Fuzzes the recovery of a sled log.

use std::fs;

use super::contract::{Backend, Sled};
use super::*;

#[tokio::test]
async fn whatever_becomes_of_a_segment_only_true_records_come_out_in_order() {
    for seed in 0..rounds(25) {
        let (mut random, mut backend) =
            (fastrand::Rng::with_seed(seed), Sled::new(Limits { quota: 320_000, ..ROOMY }).await);
        resume(&*backend.log(), "a").await;
        for first in (0..30).step_by(5) {
            backend
                .log()
                .append((first..first + 5).map(event).collect(), Origin::Producer)
                .await
                .unwrap();
        }
        backend.stop().await;
        let mut segments: Vec<_> = fs::read_dir(backend.path("events"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        segments.sort();
        let (path, other) = (
            &segments[random.usize(..segments.len())],
            fs::read(&segments[random.usize(..segments.len())]).unwrap(),
        );
        let mut bytes = fs::read(path).unwrap();
        let start = random.usize(..bytes.len());
        let end = random.usize(start..=bytes.len().min(start + 2500));
        match random.u8(..6) {
            0 => bytes[start] ^= 1 << random.u8(..8),
            1 => bytes.truncate(start),
            2 => bytes[start..end].fill(0),
            3 => random.fill(&mut bytes[start..end]),
            4 => drop(bytes.drain(start..end)),
            // This imitates a block that is written to the wrong place.
            _ => bytes[start..end].copy_from_slice(
                &other[random.usize(..=other.len() - (end - start))..][..end - start],
            ),
        }
        fs::write(path, bytes).unwrap();
        backend.verify();
        backend.restart().await;
        append(&*backend.log(), 30..31).await;
        let records = read_all(&*backend.log(), Offset::ZERO).await;
        let found = numbers(&records);
        let reported: u64 = backend.log().losses().await.iter().map(|loss| loss.records).sum();
        let lost = 31 - found.len() as u64;
        assert!(reported >= lost && (lost > 0 || reported == 0), "with the seed {seed}: {found:?}");
        assert!(
            records.iter().zip(&found).all(|(record, number)| record.event == event(*number)),
            "with the seed {seed}"
        );
        assert!(
            found.is_sorted_by(|one, next| one < next)
                && found.len() >= 21
                && found.ends_with(&[30]),
            "with the seed {seed}: {found:?}"
        );
    }
}

/// Three records go into each segment.
const SMALL: Limits = Limits { quota: 96_000, dead_letter_quota: 96_000, ..ROOMY };

/// Nine events that wait for a subscriber, and nine dead letters.
async fn filled() -> Sled {
    let backend = Sled::new(SMALL).await;
    resume(&*backend.log(), "a").await;
    append(&*backend.log(), 0..9).await;
    for number in 0..9 {
        backend.log().dead_letter(letter(number)).await.unwrap();
    }
    backend
}

fn segment(backend: &Sled, kind: &str, base: u64) -> std::path::PathBuf {
    backend.path(&format!("{kind}/{base:020}.log"))
}

fn problems(backend: &Sled) -> Vec<String> {
    backend.verify().problems
}

async fn lost_records(backend: &Sled) -> Vec<u64> {
    backend.log().losses().await.iter().map(|loss| loss.records).collect()
}

async fn purge(log: &dyn Log, is_chosen: impl Fn(u64) -> bool) {
    let letters = log.dead_letters(None, 100).await.unwrap().into_iter();
    let fates = letters.filter(|(number, _)| is_chosen(*number)).map(|(number, letter)| {
        (Some(number), Fate::new(FateKind::Purged, letter.failed_delivery))
    });
    log.record_fates(fates.collect()).await.unwrap();
}

/// Returns how many dead letters there are, after checking that the list and the counts agree.
async fn letter_count(log: &dyn Log) -> u64 {
    let listed = log.dead_letters(None, 100).await.unwrap().len() as u64;
    assert_eq!(log.dead_letter_counts().await.unwrap().values().sum::<u64>(), listed);
    listed
}

#[tokio::test]
async fn a_segment_that_is_missing_or_cut_is_reported_until_that_is_acknowledged() {
    for kind in ["events", "dead-letters"] {
        for (base, is_cut) in [0, 3, 6].into_iter().flat_map(|base| [(base, false), (base, true)]) {
            let mut backend = filled().await;
            backend.stop().await;
            let (path, lost) = (segment(&backend, kind, base), if is_cut { 1 } else { 3 });
            let bytes = fs::read(&path).unwrap();
            match is_cut {
                true => fs::write(path, &bytes[..bytes.len() / 3 * 2]).unwrap(),
                false => fs::remove_file(path).unwrap(),
            }
            for _ in 0..3 {
                let found = problems(&backend);
                let name = format!("{kind}/{base:020}.log");
                assert!(found.len() == 1 && found[0].contains(&name), "{found:?}");
                backend.restart().await;
                assert_eq!(lost_records(&backend).await, [lost]);
                let log = backend.log();
                let left =
                    read_all(&*log, Offset::ZERO).await.len() as u64 + letter_count(&*log).await;
                assert_eq!(
                    (left, log.end(Partition::FIRST).await.unwrap()),
                    (18 - lost, Offset::new(9))
                );
                backend.stop().await;
            }
            backend.restart().await;
            assert_eq!(backend.log().acknowledge_losses().await.unwrap().len(), 1);
            backend.restart().await;
            assert_eq!(backend.log().losses().await, []);
            backend.stop().await;
            assert_eq!(problems(&backend), [""; 0]);
        }
    }
}

#[tokio::test]
async fn segments_that_go_while_the_log_is_open_are_noticed_at_the_next_trim() {
    let mut backend = filled().await;
    for (kind, base) in [("events", 6), ("dead-letters", 3)] {
        fs::remove_file(segment(&backend, kind, base)).unwrap();
    }
    backend.log().trim().await.unwrap();
    assert_eq!(
        (lost_records(&backend).await, letter_count(&*backend.log()).await),
        (vec![3, 3], 6)
    );
    append(&*backend.log(), 9..10).await;
    backend.restart().await;
    assert_eq!(numbers(&read_all(&*backend.log(), Offset::ZERO).await), [0, 1, 2, 3, 4, 5, 9]);
    assert_eq!(lost_records(&backend).await, [3, 3]);
}

#[tokio::test]
async fn without_an_inventory_gaps_raise_no_alarm_and_lost_letters_are_no_longer_counted() {
    for is_lost in [false, true] {
        let mut backend = filled().await;
        purge(&*backend.log(), |number| !is_lost && (3..6).contains(&number)).await;
        backend.stop().await;
        for kind in ["events", "dead-letters"] {
            let _ = fs::remove_file(segment(&backend, kind, 3));
            fs::remove_file(backend.path(&format!("{kind}.inventory"))).unwrap();
        }
        backend.restart().await;
        assert_eq!(letter_count(&*backend.log()).await, 6);
        assert_eq!(lost_records(&backend).await, Vec::from_iter(is_lost.then_some(3)));
    }
}

#[tokio::test]
async fn a_purged_letter_leaves_its_file_and_the_others_keep_their_numbers() {
    let mut backend = filled().await;
    let before = backend.log().usage().unwrap().dead_letters;
    purge(&*backend.log(), |number| number % 3 != 1).await;
    backend.log().trim().await.unwrap();
    for _ in 0..2 {
        let files =
            [0, 3, 6].map(|base| fs::read(segment(&backend, "dead-letters", base)).unwrap());
        assert_eq!(files.concat().len() as u64, before / 3);
        assert_eq!(backend.log().usage().unwrap().dead_letters, before / 3);
        let letters = backend.log().dead_letters(None, 100).await.unwrap();
        assert_eq!(letters, [1, 4, 7].map(|number| (number, letter(number))));
        backend.restart().await;
    }
    backend.log().dead_letter(letter(9)).await.unwrap();
    assert_eq!(backend.log().dead_letters(Some(7), 100).await.unwrap(), [(9, letter(9))]);
    assert_eq!(backend.log().losses().await, []);
}
