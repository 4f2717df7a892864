//! Scripts for faults that are known, so that no seed has to find them again.

use super::runner::Backend;
use super::script::Change::{
    Add, AddHolder, Move, Readdress, Refilter, Remove, Rename, RenameBack,
};
use super::script::Step::{self, Fail, Kill, Mend, Post, Reload};
use super::topology::{Controls, Id, Kind, Part};
use super::{check, kafka};
use crate::harness::{Streams, on_streams};

const HOLDER: Id = 1;

fn holder(kind: Kind, parts: Vec<Part>) -> Step {
    Reload(vec![AddHolder { id: HOLDER, kind, controls: Controls::default(), parts }])
}

fn branch(id: Id) -> Part {
    Part { id, has_filter: true, ..Part::default() }
}

fn step(id: Id) -> Part {
    Part { id, replies: true, ..Part::default() }
}

fn trigger(id: Id, types: u8) -> Part {
    Part { id, types, ..Part::default() }
}

fn removing_a_branch() -> Vec<Step> {
    let parallel = holder(Kind::Parallel, vec![branch(2), branch(3)]);
    vec![parallel, Fail(2), Post(HOLDER, 20), Reload(vec![Remove(2)])]
}

fn inserting_a_step() -> Vec<Step> {
    let sequence = holder(Kind::Sequence, vec![step(2), step(3)]);
    vec![sequence, Fail(3), Post(HOLDER, 3), Reload(vec![Add(HOLDER, 0, step(4))])]
}

fn adding_and_removing_a_branch() -> Vec<Step> {
    let round = |id| [Reload(vec![Add(HOLDER, 0, branch(id))]), Reload(vec![Remove(id)])];
    [holder(Kind::Parallel, vec![branch(2)])].into_iter().chain((3..13).flat_map(round)).collect()
}

fn renaming_a_trigger() -> Vec<Step> {
    [vec![holder(Kind::Broker, vec![trigger(2, 0b111)])], vec![Reload(vec![Rename(2)]); 40]]
        .concat()
}

fn swapping_filters() -> Vec<Step> {
    let swap = |round: usize| {
        let [first, second] = [[0b110, 0b001], [0b001, 0b110]][round % 2];
        Reload(vec![Refilter(2, first), Refilter(3, second)])
    };
    let broker = holder(Kind::Broker, vec![trigger(2, 0b001), trigger(3, 0b110)]);
    [broker].into_iter().chain((0..40).map(swap)).collect()
}

fn reordering_an_ordered_sequence() -> Vec<Step> {
    let (controls, parts) = (Controls { ordered: true, ..Controls::default() }, (2..6).map(step));
    vec![
        Reload(vec![AddHolder {
            id: HOLDER,
            kind: Kind::Sequence,
            controls,
            parts: parts.collect(),
        }]),
        Fail(4),
        Post(HOLDER, 20),
        Reload(vec![Move(4, 1)]),
        Post(HOLDER, 20),
        Kill(vec![Remove(2)], 5_000),
        Reload(vec![Readdress(4)]),
        Mend(4),
    ]
}

fn taking_back_a_rename() -> Vec<Step> {
    let controls = Controls { ordered: true, ..Controls::default() };
    let mut script =
        vec![holder(Kind::Broker, vec![Part { controls, ..trigger(2, 0b111) }]), Fail(2)];
    for change in [Rename(2), RenameBack(2), Rename(2), Rename(2)] {
        script.extend([Post(HOLDER, 15), Reload(vec![change])]);
    }
    script
}

fn taking_back_a_rename_at_another_address() -> Vec<Step> {
    let controls = Controls { ordered: true, paused: true, ..Controls::default() };
    let mut script = vec![holder(Kind::Broker, vec![Part { controls, ..trigger(2, 0b111) }])];
    for change in [Rename(2), Readdress(2), RenameBack(2)] {
        script.extend([Post(HOLDER, 15), Reload(vec![change])]);
    }
    script
}

fn moving_a_step_in_two_edits() -> Vec<Step> {
    let sequence = holder(Kind::Sequence, vec![step(2), step(3), step(4)]);
    let edits = [Remove(3), Add(HOLDER, 2, step(3))].map(|change| Reload(vec![change]));
    [sequence, Fail(4), Post(HOLDER, 10)].into_iter().chain(edits).collect()
}

#[tokio::test]
async fn a_rename_that_is_taken_back_keeps_the_order() {
    check(taking_back_a_rename(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn a_rename_that_is_taken_back_at_another_address_loses_nothing() {
    check(taking_back_a_rename_at_another_address(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn a_step_that_returns_further_on_is_not_repeated() {
    check(moving_a_step_in_two_edits(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn a_removed_branch_keeps_its_backlog() {
    check(removing_a_branch(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn an_inserted_step_repeats_no_other() {
    check(inserting_a_step(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn a_branch_misses_nothing_while_another_comes_and_goes() {
    check(adding_and_removing_a_branch(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn a_renamed_trigger_misses_nothing() {
    check(renaming_a_trigger(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn no_event_falls_between_swapped_filters() {
    check(swapping_filters(), &Backend::Sled, "the case").await;
}

#[tokio::test]
async fn a_reordered_sequence_keeps_its_order() {
    check(reordering_an_ordered_sequence(), &Backend::Sled, "the case").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn all_hold_on_kafka() {
    all_hold(kafka()).await;
}

on_streams!(all_hold_on_streams);
async fn all_hold_on_streams(on: Streams) {
    all_hold(Backend::Streams(on.shared().flags())).await;
}

async fn all_hold(backend: Backend) {
    for (name, script) in [
        ("removing a branch", removing_a_branch()),
        ("inserting a step", inserting_a_step()),
        ("adding and removing a branch", adding_and_removing_a_branch()),
        ("renaming a Trigger", renaming_a_trigger()),
        ("taking back a rename", taking_back_a_rename()),
        ("moving a step in two edits", moving_a_step_in_two_edits()),
        ("swapping filters", swapping_filters()),
        ("reordering a Sequence", reordering_an_ordered_sequence()),
    ] {
        check(script, &backend, name).await;
    }
}
