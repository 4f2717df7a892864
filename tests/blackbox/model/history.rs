//! A record of what was posted, declared and received, ordered by one logical clock.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Instant;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use leat_event::{Draft, Event, http};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use super::topology::{Holder, Id, Part, REPLY, TOKEN, TYPES, Topology, type_name};
use crate::harness::{Received, event};

pub type Tick = u64;

/// The role of a sink's address. Only `Take` and `Answer` can fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SinkRole {
    Take,
    /// The sink replies with the event, and adds its own id to the trail.
    Answer,
    /// The sink replies like `Answer`, but only to two events in three.
    Filter,
    /// The sink is the final destination of replies.
    End,
    Dead,
}

const ROLES: [SinkRole; 5] =
    [SinkRole::Take, SinkRole::Answer, SinkRole::Filter, SinkRole::End, SinkRole::Dead];

impl SinkRole {
    pub fn path(self, id: Id, address: u32) -> String {
        format!("/{id}/{self:?}/{address}")
    }
}

/// A posted event, or a reply that it led to.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Message {
    pub number: u32,
    /// The sinks that have replied to it so far.
    pub trail: String,
}

impl Message {
    pub fn posted(number: u32) -> Self {
        Self { number, trail: "posted".into() }
    }

    pub fn answered_by(&self, id: Id) -> Self {
        Self { trail: format!("{}.{id}", self.trail), ..*self }
    }

    pub fn event_type(&self) -> u8 {
        if self.trail.contains('.') { REPLY } else { (self.number % u32::from(TYPES)) as u8 }
    }

    pub fn key(&self) -> u32 {
        self.number % 7
    }

    pub fn passes(&self, filter: Id) -> bool {
        !(self.number / 2 + filter).is_multiple_of(3)
    }

    pub fn body(&self) -> String {
        format!("{};", self.number).repeat(self.number as usize % 97 + 1)
    }
}

#[derive(Debug, Clone)]
pub struct Post {
    pub holder: Id,
    pub began: Tick,
    pub ended: Tick,
    pub is_accepted: bool,
}

#[derive(Debug, Clone)]
pub struct Receipt {
    pub at: Tick,
    pub id: Id,
    pub role: SinkRole,
    pub address: u32,
    pub message: Message,
    pub status: StatusCode,
    pub is_intact: bool,
}

/// A topology, and the time in which it may have been in force.
#[derive(Debug, Clone)]
pub struct Version {
    pub topology: Topology,
    pub from: Tick,
    pub until: Tick,
}

/// A period in which a delivery may be interrupted, and so be repeated later.
#[derive(Debug, Clone, Copy)]
pub struct Disruption {
    pub from: Tick,
    pub until: Tick,
    /// The part whose address changed, or `None` if the server was killed.
    pub part: Option<Id>,
}

#[derive(Debug, Default)]
pub struct Record {
    pub now: Tick,
    /// The posts, indexed by their events' numbers.
    pub posts: Vec<Post>,
    pub receipts: Vec<Receipt>,
    pub versions: Vec<Version>,
    /// For each holder, every part that it has had.
    pub parts: BTreeMap<Id, BTreeMap<Id, Part>>,
    /// The holders that are gone, and whose dead letters were not in the data folder.
    pub unlisted: BTreeSet<Id>,
    pub disruptions: Vec<Disruption>,
    /// Whether a subscriber may be given up on after server errors alone.
    pub limits_retries: bool,
    /// Whether an edit reaches the subscribers of a holder one by one.
    pub has_piecemeal_edits: bool,
    /// Nothing is demanded of these events.
    pub erased: HashSet<u32>,
    /// The parts whose sinks answer 503.
    pub failing: BTreeSet<Id>,
}

#[derive(Debug, Clone, Default)]
pub struct History(Arc<Mutex<Record>>);

impl Record {
    pub fn tick(&mut self) -> Tick {
        self.now += 1;
        self.now
    }

    pub fn begin_version(&mut self, topology: Topology) {
        for (id, holder) in &topology.holders {
            let parts = holder.parts.iter().map(|part| (part.id, part.clone()));
            self.parts.entry(*id).or_default().extend(parts);
        }
        let from = self.tick();
        self.versions.push(Version { topology, from, until: Tick::MAX });
    }

    /// Describes what happened to an event, and the edits and kills in that time, one to a line.
    /// Repeated failures are left out.
    pub fn story_of(&self, number: u32) -> String {
        let post = &self.posts[number as usize];
        let mut receipts: Vec<_> =
            self.receipts.iter().filter(|receipt| receipt.message.number == number).collect();
        let mut seen = HashSet::new();
        receipts.retain(|receipt| {
            !receipt.status.is_server_error()
                || seen.insert((receipt.id, receipt.address, &receipt.message))
        });
        let last = receipts.last().map_or(post.ended, |receipt| receipt.at);
        let mut lines = vec![(post.began, format!("{post:?}"))];
        for Receipt { at, id, role, address, message, status, .. } in receipts {
            lines.push((
                *at,
                format!("{} gets {}: {status}", role.path(*id, *address), message.trail),
            ));
        }
        for version in self
            .versions
            .iter()
            .filter(|version| version.until >= post.began && version.from <= last)
        {
            let ids = |holder: &Holder| Vec::from_iter(holder.parts.iter().map(|part| part.id));
            let lists = version.topology.holders.iter().map(|(id, holder)| (id, ids(holder)));
            lines.push((
                version.from,
                format!("until {}: {:?}", version.until, BTreeMap::from_iter(lists)),
            ));
        }
        for disruption in self
            .disruptions
            .iter()
            .filter(|disruption| disruption.until >= post.began && disruption.from <= last)
        {
            lines.push((disruption.from, format!("{disruption:?}")));
        }
        lines.sort();
        lines.iter().map(|(at, line)| format!("\n    {at}: {line}")).collect()
    }

    /// Records that the latest version is in force, which ends all earlier ones.
    pub fn confirm_version(&mut self) {
        let now = self.tick();
        let earlier = self.versions.iter_mut().rev().skip(1);
        earlier
            .take_while(|version| version.until == Tick::MAX)
            .for_each(|version| version.until = now);
    }
}

impl History {
    pub fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock()
    }

    pub async fn post(
        &self,
        http: &reqwest::Client,
        holder: Id,
        url: &str,
    ) -> reqwest::Result<reqwest::Response> {
        let number = {
            let mut record = self.lock();
            let began = record.tick();
            record.posts.push(Post { holder, began, ended: Tick::MAX, is_accepted: false });
            record.posts.len() - 1
        };
        let message = Message::posted(number as u32);
        let response = event(http, url, number, &type_name(message.event_type()))
            .bearer_auth(TOKEN)
            .header("ce-trail", &message.trail)
            .header("ce-partitionkey", message.key())
            .header("content-type", "text/plain")
            .body(message.body())
            .send()
            .await;
        let mut record = self.lock();
        record.posts[number].ended = record.tick();
        record.posts[number].is_accepted =
            response.as_ref().is_ok_and(|response| response.status() == 202);
        response
    }

    /// Notes a request, which a subscriber's sink answers with `status`.
    pub fn receive(
        &self,
        received: &Received,
        (id, role, address): (Id, SinkRole, u32),
        status: StatusCode,
    ) {
        let message =
            Message { number: received.number(), trail: received.header("ce-trail").into() };
        let is_intact = received.body == message.body()
            && received.header("ce-type") == type_name(message.event_type());
        let mut record = self.lock();
        let at = record.tick();
        record.receipts.push(Receipt { at, id, role, address, message, status, is_intact });
    }

    /// Answers a request with any number of events. A batch that has a bad event is refused unseen.
    pub fn answer_all(&self, received: &Received) -> Response {
        if received.path == "/token" {
            return axum::Json(json!({"access_token": "t"})).into_response();
        }
        if received.header("content-type") != http::BATCH {
            return self.answer(received);
        }
        let id: Id = received.path.split('/').nth(1).unwrap().parse().unwrap();
        let events = leat_event::json::decode_batch(&received.body).unwrap();
        let singles = Vec::from_iter(
            events.iter().map(|event| as_received(event, &received.path, received.index)),
        );
        let is_failing = self.lock().failing.contains(&id);
        if singles.len() > 1
            && singles.iter().any(|single| is_refused(single.number(), id))
            && !is_failing
        {
            return StatusCode::BAD_REQUEST.into_response();
        }
        let answers = Vec::from_iter(singles.iter().map(|single| self.judge(single, is_failing)));
        let status = answers[0].0;
        let replies = Vec::from_iter(
            answers.into_iter().filter_map(|(_, reply)| Some(leat_event::json::encode(&reply?))),
        );
        (status, [("content-type", http::BATCH)], leat_event::json::array_of(&replies))
            .into_response()
    }

    pub fn answer(&self, received: &Received) -> Response {
        let id: Id = received.path.split('/').nth(1).unwrap().parse().unwrap();
        let is_failing = self.lock().failing.contains(&id);
        let ((status, reply), mut headers) = (self.judge(received, is_failing), HeaderMap::new());
        let body = reply.map(|reply| http::encode(&reply, http::Format::Binary, &mut headers));
        (status, headers, body.unwrap_or_default()).into_response()
    }

    /// Answers as any of a topology's sinks. Subscribers fail now and then, and refuse a few events
    /// for good.
    fn judge(&self, received: &Received, is_failing: bool) -> (StatusCode, Option<Event>) {
        let words: Vec<_> = received.path.split('/').collect();
        let (id, address): (Id, u32) = (words[1].parse().unwrap(), words[3].parse().unwrap());
        let role = ROLES.into_iter().find(|role| format!("{role:?}") == words[2]).unwrap();
        let message =
            Message { number: received.number(), trail: received.header("ce-trail").into() };
        let status = match role {
            SinkRole::Filter | SinkRole::End | SinkRole::Dead => StatusCode::OK,
            _ if is_failing => StatusCode::SERVICE_UNAVAILABLE,
            _ if received.index % 31 == 30 => StatusCode::INTERNAL_SERVER_ERROR,
            _ if is_refused(message.number, id) => StatusCode::BAD_REQUEST,
            _ => StatusCode::OK,
        };
        self.receive(received, (id, role, address), status);
        let replies = role == SinkRole::Answer || (role == SinkRole::Filter && message.passes(id));
        if !replies || !status.is_success() {
            return (status, None);
        }
        // The reply has no partitionkey, so an ordered flow has to carry the key over.
        let mut reply =
            Draft::new(&message.number.to_string(), "/sink", &type_name(REPLY)).unwrap();
        reply.text("trail", &message.answered_by(id).trail).unwrap();
        reply.data(message.body());
        (status, reply.finish().ok())
    }
}

fn is_refused(number: u32, id: Id) -> bool {
    (number + id) % 41 == 40
}

/// Has an event of a batch or a lease look like a request of its own.
pub fn as_received(event: &Event, path: &str, index: usize) -> Received {
    let mut headers = HeaderMap::new();
    let body = http::encode(event, http::Format::Binary, &mut headers);
    Received { path: path.to_owned(), headers, body, at: Instant::now(), index }
}
