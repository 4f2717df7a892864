//! The state machine under generated operations.

use jiff::Timestamp;
use serde::Deserialize;
use uuid::Uuid;

use crate::backends::streams::operation::{Batch, Change, LetterKey, Operation};
use crate::backends::streams::rotation::Step;
use crate::backends::streams::state::{Slot, State};
use crate::{Offset, Partition, Progress, SubscriberId};

const MEMBERS: [&str; 4] = ["a/1", "a/2", "b/1", "c/1"];
const PARTITIONS: u32 = 3;

fn operation(random: &mut fastrand::Rng, state: &State) -> Operation {
    let id = SubscriberId::from(["x", "y"][random.usize(..2)]);
    let (partition, offset) =
        (Partition::new(random.u32(..=PARTITIONS)), Offset::new(random.u64(..20)));
    let current =
        state.slot(&id, partition).and_then(|slot| slot.grant.as_ref()).map_or(0, |grant| grant.1);
    let epoch = current.saturating_sub(random.u64(..4) / 3);
    let change = match random.u8(..5) {
        0 => Change::Release,
        1 => Change::Park { offset, parked: crate::tests::parked(random.u32(..3)) },
        2 => Change::Trimmed(Offset::ZERO..offset),
        3 => Change::FilterHistory(offset.to_string()),
        _ => Change::Progress {
            progress: Progress { next: offset, in_flight: Vec::new() },
            released: vec![offset],
        },
    };
    let other = MEMBERS[random.usize(..MEMBERS.len())].to_owned();
    match random.u8(..20) {
        0 => Operation::Join,
        1 => Operation::Leave,
        2 => Operation::Expire {
            sequence: state.members.get(&other).copied().unwrap_or(0),
            member: other,
        },
        3 => Operation::Withdraw { id, deletes: random.bool() },
        4 => Operation::AddLetter {
            number: random.u64(..20),
            key: LetterKey(id, partition, offset, 0),
        },
        5 => Operation::LoseLetters { numbers: offset.get()..random.u64(..20) },
        6 => Operation::DropLetters { below: random.u64(..3) },
        11 | 12 => Operation::Rotate {
            partition,
            generation: random.u64(..2),
            step: [Step::Announce, Step::Seal, Step::Switch(offset), Step::ForgetPrevious]
                [random.usize(..4)],
        },
        7..=10 => {
            Operation::Serve { id, starts: vec![offset; PARTITIONS as usize], filter_history: None }
        }
        _ => Operation::AsOwner { id, partition, epoch, change },
    }
}

/// One replica reads every batch, and the other starts anew from a snapshot before each.
#[test]
fn replicas_agree_and_only_an_owner_changes_its_partition() {
    for seed in 0..20 {
        let (mut random, id) =
            (fastrand::Rng::with_seed(seed), Uuid::from_u128(u128::from(seed) << 120));
        let mut state = State { id: Some(id), partitions: PARTITIONS, ..State::default() };
        for sequence in 0..200 {
            let (member, operation) =
                (MEMBERS[random.usize(..MEMBERS.len())].to_owned(), operation(&mut random, &state));
            let is_owner = match &operation {
                Operation::AsOwner { id, partition, epoch, .. } => Some(
                    state
                        .slot(id, *partition)
                        .is_some_and(|slot| slot.grant == Some((member.clone(), *epoch))),
                ),
                _ => None,
            };
            let batch = Batch {
                version: 1,
                state: id,
                member,
                sequence,
                time: Timestamp::UNIX_EPOCH,
                operations: vec![operation],
            };
            let (before, message) = (serde_json::json!(state), serde_json::json!(batch));
            let mut restarted = State::deserialize(&before).unwrap();
            let counted = state.apply(batch).unwrap();
            assert_eq!(
                restarted.apply(Batch::deserialize(&message).unwrap()),
                Some(counted.clone())
            );
            assert_eq!(serde_json::json!(restarted), serde_json::json!(state), "seed {seed}");
            assert_eq!(restarted.letters.counts, state.letters.counts);
            assert!(
                is_owner.is_none_or(|is_owner| counted == [is_owner]),
                "seed {seed}: {message}"
            );
            if is_owner == Some(false) {
                assert_eq!(serde_json::json!(state.subscribers), before["subscribers"]);
            }
            for subscriber in state.subscribers.values() {
                assert!(subscriber.members.iter().all(|member| state.members.contains_key(member)));
                let is_placed = |slot: &Slot| match &slot.grant {
                    Some((owner, _)) => subscriber.members.contains(owner),
                    None => subscriber.members.is_empty(),
                };
                assert!(subscriber.slots.iter().all(is_placed), "seed {seed}");
            }
        }
    }
}
