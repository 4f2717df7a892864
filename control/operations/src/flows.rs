//! Follows an event from a Trigger through the Brokers, channels, flows and transforms of its namespace, without
//! sending it. The way ends where it depends on what a program replies.

use leat_event::Event;
use leat_resources::fields::Destination;
use leat_resources::kinds::event_transform::EventTransformSpec;
use leat_resources::kinds::eventing::TriggerSpec;
use leat_resources::kinds::flows::{ParallelSpec, SequenceSpec};
use leat_resources::kinds::messaging::SubscriptionSpec;
use leat_resources::kinds::{BROKER, EVENT_TRANSFORM, PARALLEL, SEQUENCE, SUBSCRIPTION, TRIGGER};
use leat_resources::{Admitted, Key, Kind, Lookup, Role, parent_of};
use serde_json::{Value, json};

use crate::names::short_name;
use crate::verdict::{self, arrived};
use crate::views::merged;

/// These end a loop, and a fan-out that multiplies.
const MOST_DEPTH: usize = 16;
const MOST_FOLLOWED: usize = 1000;

/// `None` stands for events that only a program's reply would tell.
type Events = Option<Vec<Event>>;

pub(crate) struct Walk<'a> {
    pub lookup: &'a dyn Lookup,
    pub namespace: &'a str,
    /// One for each subscriber, step or branch. Its `via` has the names on the way there.
    pub items: Vec<Value>,
    pub followed: usize,
}

impl Walk<'_> {
    pub fn trigger(&mut self, trigger: &Admitted, event: &Event, via: &[String]) {
        let (item, name) =
            (verdict::of_trigger(trigger, event, self.lookup), short_name(&trigger.key()));
        let goes_on = item["matches"] == true && !via.contains(&name);
        self.add(item, via);
        if goes_on {
            let via = &[via, &[name]].concat();
            let replies = self.send(
                &trigger.spec::<TriggerSpec>().subscriber,
                Some(vec![arrived(event)]),
                via,
            );
            for (broker, reply) in parent_of(trigger)
                .iter()
                .flat_map(|key| replies.iter().flatten().map(move |reply| (key, reply)))
            {
                self.enter(broker, reply, via);
            }
        }
    }

    /// Returns the replies.
    fn send(&mut self, to: &Destination, events: Events, via: &[String]) -> Events {
        let (events, key) =
            (events?, to.reference.as_ref().and_then(|reference| reference.key(self.namespace)));
        let key = key.filter(|key| key.namespace == self.namespace);
        let replies =
            Vec::from_iter(events.iter().map(|event| self.enter(key.as_ref()?, event, via)));
        Some(replies.into_iter().collect::<Option<Vec<_>>>()?.concat())
    }

    fn enter(&mut self, key: &Key, event: &Event, via: &[String]) -> Events {
        self.followed += 1;
        if via.len() >= MOST_DEPTH || self.followed > MOST_FOLLOWED {
            return None;
        }
        let (events, owner) = (Some(vec![event.clone()]), short_name(key));
        if key.kind == &BROKER {
            self.subscribers(&TRIGGER, key)
                .iter()
                .for_each(|trigger| self.trigger(trigger, event, via));
        } else if key.kind.has(Role::Channel) {
            for subscription in self.subscribers(&SUBSCRIPTION, key) {
                let spec: SubscriptionSpec = subscription.spec();
                let via = &self.part((&owner, short_name(&subscription.key())), &events, via);
                let replies = self.send(&spec.subscriber, events.clone(), via);
                self.reply(spec.reply.as_ref(), replies, via);
            }
        } else if key.kind == &SEQUENCE {
            let (spec, mut events): (SequenceSpec, _) = (self.lookup.get(key)?.spec(), events);
            for (number, step) in (1..).zip(&spec.steps) {
                let via = &self.part((&owner, format!("step {number}")), &events, via);
                events = self.send(&step.destination, events, via);
            }
            self.reply(spec.reply.as_ref(), events, &[via, &[owner]].concat());
        } else if key.kind == &PARALLEL {
            let spec: ParallelSpec = self.lookup.get(key)?.spec();
            for (number, branch) in (1..).zip(&spec.branches) {
                let filter = branch.filter.as_ref().filter(|filter| !filter.is_empty());
                let passed = filter.map_or(events.clone(), |filter| {
                    self.send(filter, events.clone(), &[via, std::slice::from_ref(&owner)].concat())
                });
                let via = &self.part((&owner, format!("branch {number}")), &passed, via);
                let replies = self.send(&branch.subscriber, passed, via);
                self.reply(branch.reply.as_ref().or(spec.reply.as_ref()), replies, via);
            }
        } else if key.kind == &EVENT_TRANSFORM {
            let transform = self.lookup.get(key)?;
            let results = Some(verdict::results(&transform, event).unwrap_or_default());
            let Some(sink) = transform.spec::<EventTransformSpec>().sink else { return results };
            // The transform may change its sink's reply, so only the lack of one is known.
            return self.send(&sink, results, &[via, &[owner]].concat()).filter(Vec::is_empty);
        } else {
            return None;
        }
        Some(Vec::new())
    }

    fn reply(&mut self, to: Option<&Destination>, replies: Events, via: &[String]) {
        let Some(to) = to else { return };
        if let Some(key) = to
            .reference
            .as_ref()
            .and_then(|reference| reference.key(self.namespace))
            .filter(|_| replies.is_none())
        {
            self.part((&short_name(&key), "the reply".into()), &replies, via);
        }
        self.send(to, replies, via);
    }

    /// Adds the item of something that takes whatever comes, and returns the way through it.
    fn part(
        &mut self,
        (owner, name): (&str, String),
        events: &Events,
        via: &[String],
    ) -> Vec<String> {
        let clause = match events.as_deref() {
            None => Some("that depends on a reply"),
            Some([]) => Some("nothing is passed on to it"),
            Some(_) => None,
        };
        let way = if name.contains('/') { name.clone() } else { format!("{owner} {name}") };
        self.add(json!({"subscriber": name, "channel": owner, "matches": events.as_ref().map(|all| !all.is_empty()), "clause": clause}), via);
        [via, &[way]].concat()
    }

    fn add(&mut self, item: Value, via: &[String]) {
        self.items.push(if via.is_empty() { item } else { merged(item, json!({"via": via})) });
    }

    fn subscribers(&self, kind: &'static Kind, parent: &Key) -> Vec<Admitted> {
        let mut all = self.lookup.list(kind, Some(self.namespace));
        all.retain(|subscriber| {
            !subscriber.is_draining() && parent_of(subscriber).as_ref() == Some(parent)
        });
        all
    }
}
