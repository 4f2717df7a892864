//! Finds the faults in a history, once every backlog has drained.
//!
//! It follows each posted event through the topology. Wherever the event arrives, one version that
//! could have been in force then must explain exactly who got it. A request that is left
//! unexplained at the end went to someone who must not get it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use axum::http::StatusCode;

use super::history::{Message, Post, Receipt, Record, SinkRole, Tick, Version};
use super::topology::{Holder, Id, Kind, Part};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Lost,
    Misdelivered,
    Repeated,
    Skipped,
    Reordered,
    Changed,
    DeliveredWhilePaused,
    /// `leat trace`, `leat status` or `leat dlq` disagrees with the sinks.
    Misreported,
    /// The server did not do in time what a step waited for.
    Stuck,
}

/// A part, its address, the holder at which events were posted, and their key.
type OrderedStream = (Id, u32, Id, u32);

pub type Violation = (Fault, String);

/// An entry of a built-in dead-letter queue: the event's number, and the part that gave up on it.
pub type Letter = (u32, Id);

/// The arrival of one message at one holder.
#[derive(Clone)]
struct Arrival {
    holder: Id,
    message: Message,
    /// The message arrived at some time between `from` and `until`.
    from: Tick,
    until: Tick,
    /// Whether the message surely arrived. A post that got no 202 may or may not have been stored.
    is_certain: bool,
    /// Whether everything on its way so far has promised to keep the order of its key.
    is_in_order: bool,
}

pub struct Oracle<'a> {
    record: &'a Record,
    letters: &'a HashSet<Letter>,
    by_message: HashMap<&'a Message, Vec<&'a Receipt>>,
    explained: HashSet<Tick>,
    given_up: HashSet<Letter>,
    /// The events' numbers and when each one's delivery first ended, for each ordered part,
    /// address, entry holder and key.
    ordered_deliveries: BTreeMap<OrderedStream, Vec<(u32, Tick)>>,
    /// The events that some sink has taken twice. They are left out of the order check.
    repeated: HashSet<u32>,
    violations: Vec<Violation>,
}

impl<'a> Oracle<'a> {
    pub fn judge(record: &'a Record, letters: &'a HashSet<Letter>) -> Vec<Violation> {
        let (mut by_message, explained, given_up, ordered_deliveries, violations): (
            HashMap<_, Vec<_>>,
            _,
            _,
            _,
            _,
        ) = Default::default();
        record
            .receipts
            .iter()
            .for_each(|receipt| by_message.entry(&receipt.message).or_default().push(receipt));
        let mut oracle = Self {
            record,
            letters,
            by_message,
            explained,
            given_up,
            ordered_deliveries,
            repeated: HashSet::new(),
            violations,
        };
        for (post, number) in record.posts.iter().zip(0..) {
            oracle.arrive(&Arrival {
                holder: post.holder,
                message: Message::posted(number),
                from: post.began,
                until: post.ended,
                is_certain: post.is_accepted,
                is_in_order: post.is_accepted,
            });
        }
        oracle.check_unexplained();
        oracle.check_order();
        oracle.violations.sort_by_key(|(fault, _)| *fault);
        oracle.violations
    }

    fn arrive(&mut self, arrival: &Arrival) {
        let Some(holder) = self.holders(arrival.holder, 0, Tick::MAX).next() else { return };
        if holder.kind == Kind::Sequence {
            return self.pass_on(arrival, &arrival.message, &[]);
        }
        let takers = self.parts_of(arrival.holder).into_values();
        let takers =
            takers.filter_map(|part| Some((part.id, self.first_sight(part, &arrival.message)?)));
        let got: BTreeMap<Id, Tick> = takers.collect();
        let takers = BTreeSet::from_iter(got.keys().copied());
        // A reply or a hop that was repeated may have come twice, under two versions.
        let last = self.record.receipts.last().map_or(0, |receipt| receipt.at);
        let may_repeat =
            arrival.until == Tick::MAX && self.was_disrupted(&arrival.message, None, last);
        let first = got.values().copied().min().filter(|_| !may_repeat);
        let until = arrival.until.min(first.unwrap_or(Tick::MAX));
        let wanted = |holder: &Holder| {
            holder.takers(arrival.message.event_type()).map(|part| part.id).collect()
        };
        let choices: BTreeSet<BTreeSet<Id>> =
            self.holders(arrival.holder, arrival.from, until).map(wanted).collect();
        let is_allowed = takers.iter().all(|id| choices.iter().any(|choice| choice.contains(id)));
        let is_complete = choices.iter().any(|choice| choice.is_subset(&takers));
        let is_in_all = |id: &&Id| choices.iter().all(|choice| choice.contains(id));
        let is_between =
            is_allowed && choices.iter().flatten().filter(is_in_all).all(|id| takers.contains(id));
        let fault = match (is_allowed, is_complete) {
            _ if self.record.has_piecemeal_edits && is_between => None,
            _ if choices.contains(&takers) || (takers.is_empty() && !arrival.is_certain) => None,
            (true, false) => Some(Fault::Lost),
            (true, true) if may_repeat => None,
            _ => Some(Fault::Misdelivered),
        };
        if let Some(fault) = fault {
            let what =
                format!("in h{} reached {takers:?}, and not one of {choices:?}", arrival.holder);
            self.report(fault, &arrival.message, what);
        }
        for part in
            self.parts_of(arrival.holder).into_values().filter(|part| takers.contains(&part.id))
        {
            self.follow(arrival, holder, part);
        }
    }

    /// Follows a message through a Trigger, a Subscription or a branch that has taken it.
    fn follow(&mut self, arrival: &Arrival, holder: &Holder, part: &Part) {
        let is_in_order = arrival.is_in_order && holder.controls_of(part).ordered;
        let mut next =
            Arrival { until: Tick::MAX, is_certain: true, is_in_order, ..arrival.clone() };
        if let Some(fed) = part.feeds {
            return self.arrive(&Arrival { holder: fed, ..next });
        }
        if part.has_filter {
            self.expect(&next.message, part.id, SinkRole::Filter);
            if !next.message.passes(part.id) {
                return;
            }
            next.message = next.message.answered_by(part.id);
        }
        let taken = self.deliver(&next, &next.message, part);
        if let Some(taken) = taken.filter(|_| part.replies && !part.ignores_replies) {
            let message = next.message.answered_by(part.id);
            if holder.kind == Kind::Broker {
                self.arrive(&Arrival { message, from: taken, is_in_order: false, ..next });
            } else {
                self.expect(&message, part.id, SinkRole::End);
            }
        }
    }

    /// Follows a message that has passed the steps in `path` through the rest of a Sequence.
    fn pass_on(&mut self, arrival: &Arrival, message: &Message, path: &[Id]) {
        let (id, parts) = (arrival.holder, self.parts_of(arrival.holder));
        let sights =
            parts.values().filter_map(|part| Some((Some(*part), self.first_sight(part, message)?)));
        let end =
            self.receipts(message, id, SinkRole::End).first().map(|receipt| (None, receipt.at));
        let nexts: Vec<_> = sights.chain(end).collect();
        let latest = nexts.iter().map(|(_, at)| *at).max();
        self.repeated.extend(nexts.get(1).map(|_| message.number));
        match latest {
            None if path.is_empty() && !arrival.is_certain => {}
            None => self.report(Fault::Lost, message, format!("went no further in h{id}")),
            Some(at) if nexts.len() > 1 && !self.was_disrupted(message, None, at) => {
                self.report(Fault::Repeated, message, format!("went two ways in h{id}"));
            }
            Some(_) => {}
        }
        for (next, at) in nexts {
            let until = if path.is_empty() { arrival.until.min(at) } else { at };
            let lists = self.holders(id, arrival.from, until);
            let lists: Vec<Vec<Id>> =
                lists.map(|holder| holder.parts.iter().map(|part| part.id).collect()).collect();
            let follows = |list: &Vec<Id>| {
                let index = path
                    .last()
                    .map_or(Some(0), |last| Some(list.iter().position(|step| step == last)? + 1));
                index.is_some_and(|index| list.get(index).copied() == next.map(|part| part.id))
            };
            let name = next.map_or("the end".into(), |part| format!("step {}", part.id));
            if next.is_some_and(|part| path.contains(&part.id)) {
                self.report(Fault::Repeated, message, format!("came to {name} again"));
            } else if !lists.iter().any(follows) {
                self.report(
                    Fault::Misdelivered,
                    message,
                    format!("came to {name}, under {lists:?}"),
                );
            }
            let Some(part) = next else {
                let mut lasting =
                    parts.keys().filter(|step| lists.iter().all(|list| list.contains(step)));
                if let Some(missed) = lasting.find(|step| !path.contains(step)) {
                    self.report(Fault::Skipped, message, format!("missed step {missed}"));
                }
                self.expect(message, id, SinkRole::End);
                continue;
            };
            let is_ordered = self.holders(id, 0, Tick::MAX).all(|holder| holder.controls.ordered);
            let arrival =
                Arrival { is_in_order: arrival.is_in_order && is_ordered, ..arrival.clone() };
            if self.deliver(&arrival, message, part).is_some() {
                self.pass_on(&arrival, &message.answered_by(part.id), &[path, &[part.id]].concat());
            }
        }
    }

    /// Checks a part's attempts at a message. Returns when its sink first took that, if it did.
    fn deliver(&mut self, arrival: &Arrival, message: &Message, part: &Part) -> Option<Tick> {
        let attempts = self.receipts(message, part.id, part.role());
        let (post, letter) = (self.post_of(message), (message.number, part.id));
        for attempt in &attempts {
            self.explained.insert(attempt.at);
            let states = || self.holders(arrival.holder, post.began, attempt.at);
            let addresses = || states().filter_map(|holder| Some(holder.part(part.id)?.address));
            if addresses().all(|address| address != attempt.address) {
                let what = format!("went to the address {} of {}", attempt.address, part.id);
                self.report(Fault::Misdelivered, message, what);
            }
            let is_paused = |version: &Version| {
                let holder = version.topology.holders.get(&arrival.holder);
                holder.is_some_and(|holder| {
                    holder.part(part.id).is_some_and(|part| holder.controls_of(part).paused)
                })
            };
            if self.versions(post.began, attempt.at).all(is_paused) {
                self.report(Fault::DeliveredWhilePaused, message, format!("went to {}", part.id));
            }
        }
        let Some(last) = attempts.iter().find(|attempt| !attempt.status.is_server_error()) else {
            let may_give_up = self.record.limits_retries && !attempts.is_empty();
            if !may_give_up || !self.letters.contains(&letter) {
                self.report(Fault::Lost, message, format!("never ended at {}", part.id));
            }
            self.given_up.insert(letter);
            return None;
        };
        if arrival.is_in_order && !self.returned_elsewhere(arrival.holder, part, post, last.at) {
            let stream = (part.id, last.address, post.holder, message.key());
            self.ordered_deliveries.entry(stream).or_default().push((message.number, last.at));
        }
        if last.status != StatusCode::BAD_REQUEST {
            self.expect(message, part.id, part.role());
            return Some(last.at);
        }
        if part.has_dead_letter_sink {
            self.expect(message, part.id, SinkRole::Dead);
        } else {
            self.given_up.insert(letter);
            let is_listed = self.letters.contains(&letter);
            if !is_listed && !self.record.unlisted.contains(&arrival.holder) {
                self.report(Fault::Lost, message, format!("left no dead letter at {}", part.id));
            }
        }
        None
    }

    /// Checks that the sink took the message exactly once, or more often only after a kill or a
    /// change of address.
    fn expect(&mut self, message: &Message, id: Id, role: SinkRole) {
        let mut taken = self.receipts(message, id, role);
        self.explained.extend(taken.iter().map(|receipt| receipt.at));
        taken.retain(|receipt| receipt.status.is_success());
        self.repeated.extend(taken.get(1).map(|_| message.number));
        match taken.get(1) {
            _ if taken.is_empty() => {
                self.report(Fault::Lost, message, format!("never came to {role:?} of {id}"));
            }
            Some(again) if !self.was_disrupted(message, Some(id), again.at) => {
                self.report(Fault::Repeated, message, format!("came twice to {role:?} of {id}"));
            }
            _ => {}
        }
    }

    fn check_unexplained(&mut self) {
        for Receipt { at, id, role, message, is_intact, .. } in &self.record.receipts {
            if !is_intact {
                self.report(Fault::Changed, message, format!("came altered to {id}"));
            } else if !self.explained.contains(at) {
                self.report(
                    Fault::Misdelivered,
                    message,
                    format!("had no way to {role:?} of {id}"),
                );
            }
        }
        for (number, id) in self.letters - &self.given_up {
            let what = format!("is a dead letter of {id}, which has not refused it");
            self.report(Fault::Misreported, &Message::posted(number), what);
        }
    }

    /// Checks that an event that got its 202 before another was posted also ends first at each
    /// ordered address.
    fn check_order(&mut self) {
        for ((id, ..), mut deliveries) in std::mem::take(&mut self.ordered_deliveries) {
            deliveries.retain(|(number, _)| !self.repeated.contains(number));
            deliveries.sort_by_key(|(_, at)| *at);
            let mut newest: Option<u32> = None;
            for (number, _) in deliveries {
                let post = |number: u32| &self.record.posts[number as usize];
                if let Some(newer) = newest.filter(|newer| post(*newer).began > post(number).ended)
                {
                    let what = format!("was overtaken by {newer} at {id}");
                    self.report(Fault::Reordered, &Message::posted(number), what);
                }
                newest = newest.max(Some(number));
            }
        }
    }

    /// Whether, while the event waited, the part got back an earlier name with another address. The
    /// backlog under that name was bound elsewhere meanwhile, so later events did not wait for it.
    fn returned_elsewhere(&self, holder: Id, part: &Part, post: &Post, until: Tick) -> bool {
        let mut states =
            self.holders(holder, post.began, until).filter_map(|state| state.part(part.id));
        let (mut addresses, mut current) = (HashMap::new(), None);
        states.any(|state| {
            let is_renamed = current.replace(state.name) != Some(state.name);
            let earlier = addresses.insert(state.name, state.address);
            is_renamed && earlier.is_some_and(|address| address != state.address)
        })
    }

    /// When anything first showed that the part had taken the message.
    fn first_sight(&self, part: &Part, message: &Message) -> Option<Tick> {
        let Some(fed) = part.feeds else {
            let role = if part.has_filter { SinkRole::Filter } else { part.role() };
            return self.receipts(message, part.id, role).first().map(|receipt| receipt.at);
        };
        self.parts_of(fed).into_values().filter_map(|part| self.first_sight(part, message)).min()
    }

    fn receipts(&self, message: &Message, id: Id, role: SinkRole) -> Vec<&'a Receipt> {
        let all = self.by_message.get(message).into_iter().flatten().copied();
        all.filter(|receipt| (receipt.id, receipt.role) == (id, role)).collect()
    }

    fn versions(&self, from: Tick, until: Tick) -> impl Iterator<Item = &'a Version> + use<'a> {
        self.record
            .versions
            .iter()
            .filter(move |version| version.from <= until && version.until >= from)
    }

    /// Returns each version of the holder that may have been in force in that time. A removed
    /// holder drains as its last version.
    fn holders(
        &self,
        id: Id,
        from: Tick,
        until: Tick,
    ) -> impl Iterator<Item = &'a Holder> + use<'a> {
        let mut versions = self.record.versions.iter();
        let last = versions.rfind(|version| version.topology.holders.contains_key(&id));
        let from = from.min(last.map_or(from, |version| version.until));
        self.versions(from, until).filter_map(move |version| version.topology.holders.get(&id))
    }

    /// Returns every part that the holder has ever had.
    fn parts_of(&self, holder: Id) -> BTreeMap<Id, &'a Part> {
        self.record.parts.get(&holder).into_iter().flatten().map(|(id, part)| (*id, part)).collect()
    }

    fn post_of(&self, message: &Message) -> &'a Post {
        &self.record.posts[message.number as usize]
    }

    /// Whether the server was killed, or `sink` or one on the message's trail got another address.
    fn was_disrupted(&self, message: &Message, sink: Option<Id>, before: Tick) -> bool {
        let is_on_its_way = |part: Id| {
            Some(part) == sink || message.trail.split('.').any(|id| id == part.to_string())
        };
        let posted = self.post_of(message).began;
        let mut disruptions = self.record.disruptions.iter();
        disruptions.any(|disruption| {
            disruption.from <= before
                && disruption.until >= posted
                && disruption.part.is_none_or(is_on_its_way)
        })
    }

    fn report(&mut self, fault: Fault, message: &Message, what: String) {
        if self.record.erased.contains(&message.number) {
            return;
        }
        let mut text = format!("event {} ({}) {what}", message.number, message.trail);
        if self.violations.iter().all(|(known, _)| *known != fault) {
            text += &self.record.story_of(message.number);
        }
        self.violations.push((fault, text));
    }
}
