//! What the channels of one data folder share, and what they must not.

use futures_util::future::join_all;
use leat_platform::files::Disk;

use super::faulty_disk::FaultyDisk;
use super::*;

async fn open(provider: &SledProvider, name: &str) -> Arc<dyn Log> {
    provider.open(&channel(name), &()).await.unwrap()
}

#[tokio::test]
async fn many_channels_share_their_syncs() {
    let (dir, disk) = (tempfile::tempdir().unwrap(), FaultyDisk::default());
    let provider = SledProvider::new(dir.path(), ROOMY, None, disk.clone());
    let logs =
        join_all((0..50).map(async |number| open(&provider, &format!("c{number}")).await)).await;
    assert!(!dir.path().join("channels").exists());
    join_all(logs.iter().map(|log| append(&**log, 0..1))).await;
    let before = disk.faults().syncs;
    join_all(logs.iter().map(|log| append(&**log, 1..2))).await;
    assert!(disk.faults().syncs - before < 10);
}

#[tokio::test]
async fn a_channel_whose_files_fail_costs_no_other_and_loses_nothing() {
    let (dir, disk) = (tempfile::tempdir().unwrap(), FaultyDisk::default());
    let provider = SledProvider::new(dir.path(), ROOMY, None, disk.clone());
    let [sick, sound, idle] = [
        open(&provider, "sick").await,
        open(&provider, "sound").await,
        open(&provider, "idle").await,
    ];
    for log in [&sick, &sound, &idle] {
        append(&**log, 0..2).await;
    }
    disk.faults().failing_syncs = Some("/sick/".into());
    // Closing a log empties the journal.
    idle.close().await;
    let refusal = sick.append(vec![event(2)], Origin::Producer).await.unwrap_err();
    assert!(refusal.to_string().contains("bad sector"), "{refusal}");
    append(&*sound, 2..3).await;

    disk.faults().changes_left = Some(0);
    provider.close().await;
    disk.lose_power(&mut fastrand::Rng::with_seed(1));
    let provider = SledProvider::new(dir.path(), ROOMY, None, Disk);
    for (name, end) in [("sick", 2), ("sound", 3)] {
        let log = open(&provider, name).await;
        assert_eq!(numbers(&read_all(&*log, Offset::ZERO).await), Vec::from_iter(0..end));
    }
}

#[tokio::test]
async fn the_total_quota_takes_any_channels_settled_events_before_it_refuses() {
    let dir = tempfile::tempdir().unwrap();
    let provider =
        SledProvider::new(dir.path(), Limits { quota: 200_000, ..ROOMY }, Some(100_000), Disk);
    let [settled, waiting] = [open(&provider, "settled").await, open(&provider, "waiting").await];
    resume(&*waiting, "a").await;
    append(&*settled, 0..60).await;
    append(&*waiting, 0..60).await;
    assert!(settled.usage().unwrap().events < 20_000);
    let refusal = waiting.append((0..20).map(event).collect(), Origin::Producer).await.unwrap_err();
    assert!(refusal.to_string().contains("the data folder's quota"), "{refusal}");
    assert_eq!(read_all(&*waiting, Offset::ZERO).await.len(), 60);
}
