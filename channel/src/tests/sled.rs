//! What the sled backend does about damage and failing disks.

use std::fs;
use std::path::PathBuf;

use leat_platform::files::{Disk, Files};

use super::contract::{Backend, Sled};
use super::faulty_disk::FaultyDisk;
use super::*;

fn first_segment(backend: &Sled) -> PathBuf {
    backend.path("events/00000000000000000000.log")
}

async fn damage(backend: &mut Sled, harm: impl FnOnce(&mut Vec<u8>)) {
    backend.stop().await;
    let mut bytes = fs::read(first_segment(backend)).unwrap();
    harm(&mut bytes);
    fs::write(first_segment(backend), bytes).unwrap();
    backend.restart().await;
}

#[tokio::test]
async fn a_torn_tail_is_dropped_and_the_log_goes_on() {
    for lost_bytes in [1, 500, 1070] {
        let mut backend = Sled::new(ROOMY).await;
        append(&*backend.log(), 0..3).await;
        damage(&mut backend, |bytes| bytes.truncate(bytes.len() - lost_bytes)).await;
        append(&*backend.log(), 3..4).await;
        backend.restart().await;
        assert_eq!(numbers(&read_all(&*backend.log(), Offset::ZERO).await), [0, 1, 3]);
    }
}

#[tokio::test]
async fn a_flipped_byte_costs_one_record_which_is_set_aside() {
    for place_in_record in [0, 5, 9, 27, 28, 600] {
        let mut backend = Sled::new(ROOMY).await;
        append(&*backend.log(), 0..3).await;
        let record_len = fs::metadata(first_segment(&backend)).unwrap().len() / 3;
        damage(&mut backend, |bytes| bytes[record_len as usize + place_in_record] ^= 1).await;
        assert_eq!(numbers(&read_all(&*backend.log(), Offset::ZERO).await), [0, 2]);
        assert_eq!(
            backend.log().losses().await.iter().map(|loss| loss.records).collect::<Vec<_>>(),
            [1]
        );
        let copies = Disk.list(&backend.path("damaged")).unwrap();
        assert_eq!(copies.iter().map(|copy| copy.len).collect::<Vec<_>>(), [record_len]);
    }
}

#[tokio::test]
async fn an_offset_that_progress_has_passed_is_not_used_again() {
    let mut backend = Sled::new(ROOMY).await;
    resume(&*backend.log(), "a").await;
    append(&*backend.log(), 0..5).await;
    backend.log().checkpoint(Partition::FIRST, vec![checkpoint("a", 5, &[], &[])]).await.unwrap();
    damage(&mut backend, |bytes| bytes.truncate(1500)).await;
    append(&*backend.log(), 5..6).await;
    assert_eq!(numbers(&read_all(&*backend.log(), Offset::new(5)).await), [5]);
    assert_eq!(numbers(&read_all(&*backend.log(), Offset::ZERO).await), [0, 5]);
}

#[tokio::test]
async fn with_its_state_lost_a_subscriber_gets_every_kept_event() {
    let mut backend = Sled::new(ROOMY).await;
    resume(&*backend.log(), "a").await;
    append(&*backend.log(), 0..3).await;
    backend.stop().await;
    fs::remove_dir_all(backend.dir.path().join("state")).unwrap();
    backend.restart().await;
    assert_eq!(resume(&*backend.log(), "a").await.progress.next, Offset::ZERO);
    backend.log().checkpoint(Partition::FIRST, vec![checkpoint("a", 0, &[], &[])]).await.unwrap();
    backend.restart().await;
    assert_eq!(resume(&*backend.log(), "new").await.progress.next, Offset::new(3));
}

#[tokio::test]
async fn a_state_that_has_slipped_back_counts_as_lost() {
    let mut backend = Sled::new(ROOMY).await;
    let (folder, early) = (backend.dir.path().to_owned(), backend.dir.path().join("early"));
    backend.stop().await;
    fs::copy(folder.join("state/data.redb"), &early).unwrap();
    backend.restart().await;
    resume(&*backend.log(), "a").await;
    append(&*backend.log(), 0..3).await;
    backend.log().dead_letter(letter(1)).await.unwrap();
    backend.stop().await;
    fs::copy(early, folder.join("state/data.redb")).unwrap();
    assert!(backend.verify().problems[0].contains("progress is lost"));
    backend.restart().await;
    assert_eq!(resume(&*backend.log(), "a").await.progress.next, Offset::ZERO);
    assert_eq!(backend.log().dead_letter_counts().await.unwrap().values().sum::<u64>(), 1);
}

#[tokio::test]
async fn letters_that_were_cut_off_are_reported_and_no_longer_counted() {
    let mut backend = Sled::new(ROOMY).await;
    let folder = backend.path("");
    backend.log().dead_letter(letter(1)).await.unwrap();
    backend.stop().await;
    fs::write(folder.join(format!("dead-letters/{:020}.log", 0)), "").unwrap();
    assert!(backend.verify().problems[0].contains("up to 1 dead letter(s)"));
    backend.restart().await;
    assert_eq!(backend.log().losses().await.len(), 1);
    assert!(backend.log().dead_letter_counts().await.unwrap().is_empty());
}

#[tokio::test]
async fn without_its_format_file_a_log_is_refused_untouched() {
    let mut backend = Sled::new(ROOMY).await;
    append(&*backend.log(), 0..1).await;
    backend.stop().await;
    fs::remove_file(backend.path("format.json")).unwrap();
    let error = backend.try_restart().await.unwrap_err();
    assert!(error.to_string().contains("format.json"), "{error}");
    assert!(fs::metadata(first_segment(&backend)).unwrap().len() > 0);
}

#[tokio::test]
async fn a_second_opener_is_refused() {
    let backend = Sled::new(ROOMY).await;
    assert!(backend.provider.open(&channel("log"), &()).await.is_err());
    let other = SledProvider::new(backend.dir.path(), ROOMY, None, Disk);
    let error = other.open(&channel("log"), &()).await.unwrap_err();
    assert!(error.to_string().contains("in use by another Leat"), "{error}");
}

#[tokio::test]
async fn letters_give_their_space_back_in_whatever_order_they_leave() {
    let mut backend = Sled::new(Limits { dead_letter_quota: 32_000, ..ROOMY }).await;
    for number in 0..9 {
        backend.log().dead_letter(letter(number)).await.unwrap();
    }
    for leaving in [3..6, 0..3, 6..9] {
        let letters = backend.log().dead_letters(None, 100).await.unwrap().into_iter();
        let fates =
            letters.filter(|(number, _)| leaving.contains(number)).map(|(number, letter)| {
                (Some(number), Fate::new(FateKind::Purged, letter.failed_delivery))
            });
        backend.log().record_fates(fates.collect()).await.unwrap();
        backend.restart().await;
    }
    assert_eq!(backend.log().usage().unwrap().dead_letters, 0);
}

#[tokio::test]
async fn destroying_keeps_only_dead_letters() {
    let mut backend = Sled::new(ROOMY).await;
    append(&*backend.log(), 0..1).await;
    backend.provider.stop_expecting(&channel("log")).await.unwrap();
    backend.log().destroy().await.unwrap();
    assert!(!backend.provider.knows(&channel("log")).await);

    backend.restart().await;
    resume(&*backend.log(), "a").await;
    append(&*backend.log(), 0..2).await;
    backend.log().dead_letter(letter(0)).await.unwrap();
    backend.log().destroy().await.unwrap();
    backend.restart().await;
    assert_eq!(read_all(&*backend.log(), Offset::ZERO).await, []);
    assert_eq!(backend.log().dead_letters(None, 10).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_failed_sync_refuses_events_until_the_disk_is_mended() {
    for batch in [2, 200] {
        let disk = FaultyDisk::default();
        let mut backend = Sled::on(ROOMY, disk.clone()).await;
        let log = backend.log();
        append(&*log, 0..2).await;
        disk.faults().failing_syncs = Some("/".into());
        for _ in 0..2 {
            let refusal = log.append(vec![event(9); batch], Origin::Producer).await.unwrap_err();
            assert!(refusal.to_string().contains("bad sector"), "{refusal}");
        }
        assert_eq!(numbers(&read_all(&*log, Offset::ZERO).await), [0, 1]);
        disk.faults().failing_syncs = None;
        append(&*log, 2..3).await;
        backend.restart().await;
        assert_eq!(numbers(&read_all(&*backend.log(), Offset::ZERO).await), [0, 1, 2]);
    }
}

#[tokio::test]
async fn a_nearly_full_disk_refuses_producers_but_not_replies() {
    let disk = FaultyDisk::default();
    disk.faults().is_nearly_full = true;
    let backend = Sled::on(ROOMY, disk.clone()).await;
    let log = backend.log();
    resume(&*log, "a").await;
    let refusal = log.append(vec![event(0)], Origin::Producer).await.unwrap_err();
    assert!(refusal.to_string().contains("under 256 MiB"), "{refusal}");
    log.append(vec![event(1)], Origin::Internal).await.unwrap();
    disk.faults().is_nearly_full = false;
    while log.append(vec![event(2)], Origin::Producer).await.is_err() {}
    assert_eq!(numbers(&read_all(&*log, Offset::ZERO).await), [1, 2]);
}

#[tokio::test]
async fn a_letter_that_a_crash_left_unindexed_is_counted_and_not_stored_again() {
    let mut backend = Sled::new(ROOMY).await;
    let (state, earlier) = (backend.dir.path().join("state"), backend.dir.path().join("earlier"));
    backend.log().dead_letter(letter(0)).await.unwrap();
    backend.stop().await;
    fs::copy(state.join("data.redb"), &earlier).unwrap();
    backend.restart().await;
    backend.log().dead_letter(letter(1)).await.unwrap();
    backend.stop().await;
    fs::rename(earlier, state.join("data.redb"))
        .and(fs::remove_file(state.join("commits")))
        .unwrap();
    backend.restart().await;
    let log = backend.log();
    log.dead_letter(letter(1)).await.unwrap();
    assert_eq!(log.dead_letters(None, 10).await.unwrap().len(), 2);
    assert_eq!(log.dead_letter_counts().await.unwrap()["a"], 2);
}
