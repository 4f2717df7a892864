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
        backend.log().close().await;
        let mut segments: Vec<_> = fs::read_dir(backend.dir.path().join("log/events"))
            .unwrap()
            .map(|own| own.unwrap().path())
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
            // As when a block is written to the wrong place.
            _ => bytes[start..end].copy_from_slice(
                &other[random.usize(..=other.len() - (end - start))..][..end - start],
            ),
        }
        fs::write(path, bytes).unwrap();
        SledLog::verify(&backend.dir.path().join("log")).unwrap();
        backend.restart().await;
        append(&*backend.log(), 30..31).await;
        let records = read_all(&*backend.log(), 0).await;
        let found = numbers(&records);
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
