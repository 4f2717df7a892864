//! Makes a script from a seed.

use fastrand::Rng;

use super::script::{Change, Step};
use super::topology::{Controls, Id, Kind, Part, REPLY, Topology, Way};

const MAX_HOLDERS: usize = 6;
const MAX_PARTS: usize = 5;

struct Generator {
    random: Rng,
    topology: Topology,
    last_id: Id,
    /// The steps and branches that were removed, each with its flow.
    removed: Vec<(Id, Part)>,
}

/// Generates a script. `kills` is the percentage of its steps that kill the server.
pub fn generate(seed: u64, length: usize, kills: u8) -> Vec<Step> {
    let mut generator = Generator {
        random: Rng::with_seed(seed),
        topology: Topology::default(),
        last_id: 0,
        removed: Vec::new(),
    };
    let kinds = [Kind::Broker, Kind::Channel, Kind::Sequence, Kind::Parallel];
    let first = kinds.into_iter().flat_map(|kind| generator.add_holder(kind)).collect();
    let rest = std::iter::repeat_with(|| generator.step(kills)).take(length);
    [Step::Reload(first)].into_iter().chain(rest).collect()
}

impl Generator {
    fn step(&mut self, kills: u8) -> Step {
        if self.by_chance(kills, 100) {
            // An edit takes a few milliseconds, and a start a few hundred.
            return match self.random.u8(..4) {
                0 => Step::KillTwice(self.changes(), self.random.u64(..300_000)),
                1 => Step::Kill(Vec::new(), self.random.u64(..200_000)),
                _ => Step::Kill(self.changes(), self.random.u64(..60_000)),
            };
        }
        let (holder, part) = (self.any_holder(), self.any_part());
        match self.random.u8(..100) {
            0..8 => Step::Post(holder, self.random.u32(1..40)),
            8..16 => Step::Fail(part),
            16..20 => Step::Mend(part),
            20..21 => Step::Redrive(part),
            21..25 => Step::Settle,
            25..35 => Step::Apply(self.changes()),
            _ => Step::Reload(self.changes()),
        }
    }

    /// Generates the changes of one edit. Each flow gets at most one, since Leat takes a step that
    /// replaces another in place for the same step with a new address, and the oracle does not
    /// model that.
    fn changes(&mut self) -> Vec<Change> {
        let (mut changes, mut edited) = (Vec::new(), Vec::new());
        for _ in 0..self.random.u8(1..=3) {
            let id = self.any_holder();
            let kind = self.topology.holders[&id].kind;
            if !(kind.is_flow() && edited.contains(&id)) {
                changes.extend(self.change(id, kind));
                edited.push(id);
            }
        }
        changes
    }

    fn change(&mut self, id: Id, kind: Kind) -> Vec<Change> {
        let holder = self.topology.holders[&id].clone();
        let [part, other] = [(); 2].map(|()| self.random.choice(&holder.parts));
        let (position, is_full) =
            (self.random.usize(..=holder.parts.len()), holder.parts.len() >= MAX_PARTS);
        let changes = match (self.random.u8(..24), part.zip(other)) {
            (0, _) if self.topology.holders.len() < MAX_HOLDERS => {
                let kinds = [Kind::Broker, Kind::Channel, Kind::Sequence, Kind::Parallel];
                let kind = self.random.choice(kinds).unwrap();
                return self.add_holder(kind);
            }
            (0, _) if Some(&id) != self.topology.holders.keys().next() => {
                vec![Change::RemoveHolder(id)]
            }
            (..3, _) if !is_full && self.removed.iter().any(|(flow, _)| *flow == id) => {
                let index = self.removed.iter().rposition(|(flow, _)| *flow == id).unwrap();
                vec![Change::Add(id, position, self.removed.remove(index).1)]
            }
            (..6, _) | (_, None) if !is_full => vec![Change::Add(id, position, self.part(kind))],
            (_, None) => Vec::new(),
            (..10, Some((part, _))) => {
                self.removed.extend(kind.is_flow().then(|| (id, part.clone())));
                vec![Change::Remove(part.id)]
            }
            (10..13, Some((part, _))) => vec![Change::Readdress(part.id)],
            (13..15, _) if kind.is_flow() => vec![Change::Pause(id, !holder.controls.paused)],
            (13..15, Some((part, _))) => vec![Change::Pause(part.id, !part.controls.paused)],
            (_, Some((part, _))) if kind.is_flow() => vec![Change::Move(part.id, position)],
            (15..18, Some((part, other))) if kind == Kind::Broker => {
                vec![Change::Refilter(part.id, other.types), Change::Refilter(other.id, part.types)]
            }
            (18..20, Some((part, _))) if kind == Kind::Broker => {
                vec![Change::Refilter(part.id, self.random.u8(..2 << REPLY))]
            }
            (22.., Some((part, _))) if part.name > 0 => vec![Change::RenameBack(part.id)],
            (_, Some((part, _))) => vec![Change::Rename(part.id)],
        };
        self.topology = self.topology.after(&changes);
        changes
    }

    fn add_holder(&mut self, kind: Kind) -> Vec<Change> {
        let (id, count) = (self.new_id(), self.random.usize(1..=3));
        let controls = if kind.is_flow() { self.controls() } else { Controls::default() };
        let controls = Controls { guarded: self.by_chance(1, 4), delayed: false, ..controls };
        let parts = std::iter::repeat_with(|| self.part(kind)).take(count).collect();
        let mut changes = vec![Change::AddHolder { id, kind, controls, parts }];
        let feeders = self.topology.holders.iter().filter(|(_, holder)| !holder.kind.is_flow());
        let feeder = self.random.choice(Vec::from_iter(feeders.map(|(id, _)| *id)));
        if let Some(feeder) = feeder.filter(|_| kind != Kind::Broker) {
            let (types, controls) = (self.random.u8(1..2 << REPLY), self.controls());
            let part =
                Part { id: self.new_id(), feeds: Some(id), types, controls, ..Part::default() };
            changes.push(Change::Add(feeder, 0, part));
        }
        self.topology = self.topology.after(&changes);
        changes
    }

    fn part(&mut self, kind: Kind) -> Part {
        let replies = kind == Kind::Sequence || self.by_chance(1, 3);
        let types = self.random.u8(1..if replies { 1 << REPLY } else { 2 << REPLY });
        Part {
            id: self.new_id(),
            types: if kind == Kind::Broker { types } else { 0 },
            replies,
            ignores_replies: replies && !kind.is_flow() && self.by_chance(1, 4),
            way: match self.random.u8(..10) {
                _ if kind.is_flow() => Way::Direct,
                0 | 1 => Way::Batched,
                2 | 3 => Way::Transformed,
                4 | 5 if !replies => Way::Pulled,
                6 if !replies => Way::Outside,
                _ => Way::Direct,
            },
            has_filter: kind == Kind::Parallel && self.by_chance(1, 2),
            has_dead_letter_sink: self.by_chance(1, 2),
            controls: if kind.is_flow() { Controls::default() } else { self.controls() },
            ..Part::default()
        }
    }

    fn controls(&mut self) -> Controls {
        let (ordered, limited, holds) =
            (self.by_chance(1, 3), self.by_chance(1, 8), self.by_chance(1, 12));
        Controls { ordered, limited, holds, delayed: self.by_chance(1, 5), ..Controls::default() }
    }

    fn any_holder(&mut self) -> Id {
        // The first is the Broker that most events pass through.
        let ids = Vec::from_iter(self.topology.holders.keys().copied());
        if self.by_chance(1, 4) { ids[0] } else { self.random.choice(ids).unwrap() }
    }

    fn any_part(&mut self) -> Id {
        self.random
            .choice(Vec::from_iter(self.topology.parts().map(|(_, part)| part.id)))
            .unwrap_or(0)
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    fn by_chance(&mut self, share: u8, whole: u8) -> bool {
        self.random.u8(..whole) < share
    }
}

/// Inserts the steps that only a local channel can take.
pub fn add_erasures(script: &mut Vec<Step>, seed: u64, with_restores: bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    for turn in 0..script.len() / 10 {
        let step = if with_restores && turn % 3 == 0 {
            Step::Restore
        } else {
            Step::Erase(random.usize(..20))
        };
        script.insert(random.usize(1..script.len()), step);
    }
}
