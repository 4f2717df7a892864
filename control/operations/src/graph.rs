//! The graph of which resource sends to which, with the counters from which the console draws
//! rates.

use std::collections::{BTreeMap, HashMap};

use leat_broker::inspect::Effort;
use leat_plan::serving::entrance_name;
use leat_plan::{Address, Resolved, SubscriptionPlan, channel_of, entry_of, path_of};
use leat_resources::fields::Destination;
use leat_resources::kinds::request_reply::RequestReplySpec;
use leat_resources::kinds::serving::TrafficTarget;
use leat_resources::kinds::{self, KNATIVE_SERVICE, REVISION, TRIGGER};
use leat_resources::settings::PAUSED;
use leat_resources::{Admitted, Key, Kind, Lookup, Object, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::names::short_name;
use crate::open_channels::Scope;
use crate::views::merged;
use crate::{Operations, Outcome, dead_letters};

impl Operations {
    /// Returns the addresses that a subscriber, a source or a processor sends to, each with its role.
    pub(crate) fn destinations(&self, object: &Admitted) -> Vec<(&'static str, Resolved)> {
        let resolver = self.runtime.resolver();
        if object.kind.has(Role::Subscriber) {
            let plan = SubscriptionPlan::of(object, resolver);
            let reply = plan.reply.filter(|_| object.kind != &TRIGGER);
            let all = [
                ("subscriber", Some(plan.subscriber)),
                ("reply", reply),
                ("deadLetterSink", plan.dead_letter_sink),
            ];
            return all.into_iter().filter_map(|(role, address)| Some((role, address?))).collect();
        }
        let resolve = |(role, path): (&'static str, &str)| {
            Some((
                role,
                resolver.resolve(&Destination::deserialize(object.get(path)?).ok()?, object),
            ))
        };
        if object.kind == &kinds::REQUEST_REPLY {
            return vec![(
                "sink",
                resolver.resolve(&object.spec::<RequestReplySpec>().broker(), object),
            )];
        }
        let is_source = object.kind.has(Role::Source) || object.kind.has(Role::Forwards);
        let paths = [("sink", "spec.sink"), ("deadLetterSink", "spec.delivery.deadLetterSink")];
        paths.into_iter().filter(|_| is_source).filter_map(resolve).collect()
    }

    pub(crate) async fn graph(&self, scope: Scope) -> Outcome {
        let namespace = scope.namespace.as_deref();
        let (mut rows, mut unknown) = (HashMap::new(), self.closed_channels(namespace));
        for open_channel in self.open_channels(namespace) {
            let read = open_channel.rows(Effort::Quick).await;
            unknown.extend(read.as_ref().err().map(|why| format!("{}: {why}", open_channel.key)));
            for row in read.unwrap_or_default() {
                rows.insert(
                    format!("{}/{}", open_channel.key.namespace, row.name),
                    row.to_json(&open_channel),
                );
            }
        }
        let mut orphans = 0;
        for key in self.deleted_channels(namespace).await {
            let count = async {
                match self.queue(&key).await? {
                    Some(queue) => dead_letters::count(&*queue.log, None).await,
                    None => Ok(0),
                }
            };
            match count.await {
                Ok(count) => orphans += count,
                Err(why) => unknown.push(format!("{key}: {why}")),
            }
        }
        let (mut nodes, mut edges) = (BTreeMap::new(), Vec::new());
        let services = self.cache.list(&KNATIVE_SERVICE, None);
        for object in kinds::ALL.iter().flat_map(|kind| self.cache.list(kind, namespace)) {
            let (key, destinations) = (object.key(), self.destinations(&object));
            let is_endpoint = entry_of(&object).as_ref() == Some(&key);
            // A ContainerSource's SinkBinding is left out, since it has the same sink as the
            // source.
            let is_repeat =
                object.kind == &kinds::SINK_BINDING && !object.metadata.owner_references.is_empty();
            if is_repeat
                || (destinations.is_empty() && !is_endpoint && object.kind != &KNATIVE_SERVICE)
            {
                continue;
            }
            let id = id_of(&key);
            let upstream =
                object.kind.has(Role::Subscriber).then(|| channel_of(&object, &self.cache));
            edges.extend(
                upstream
                    .flatten()
                    .map(|from| json!({"from": id_of(&from), "to": id, "role": "feed"})),
            );
            for (role, address) in destinations {
                let Ok(address) = address else { continue };
                let to = key_at(&address, &services).map_or(address.shown(), |key| id_of(&key));
                nodes
                    .entry(to.clone())
                    .or_insert(json!({"id": to, "kind": "Sink", "name": address.shown()}));
                edges.push(json!({"from": id, "to": to, "role": role}));
            }
            nodes.insert(
                id.clone(),
                merged(self.node(&object), json!({"id": id, "status": rows.get(&id)})),
            );
        }
        let mut namespaces = self.cache.list(&kinds::NAMESPACE, None);
        // In a cluster the caller may have rights in one namespace only.
        namespaces.retain(|_| self.runtime.host.is_none() || namespace.is_none());
        Ok(json!({
            "nodes": nodes.into_values().collect::<Value>(),
            "edges": edges,
            "unknown": unknown,
            "deadInDeleted": orphans,
            "jobs": self.repairs.all(namespace),
            "activity": namespace.map(|namespace| self.activity.of(namespace)),
            "subscribers": BTreeMap::from_iter(rows).into_values().collect::<Value>(),
            "namespaces": namespaces.iter().map(|namespace| namespace.metadata.name.as_str()).collect::<Value>(),
        }))
    }

    /// The Sequence or the Parallel that the resource is a part of.
    fn flow_of(&self, part: &Object) -> Option<Key> {
        let owner = part.metadata.owner_references.first()?;
        let kind = Kind::with(Role::Flow).find(|kind| kind.name == owner.kind)?;
        Some(Key::new(kind, &part.metadata.namespace, &owner.name))
    }

    fn node(&self, object: &Object) -> Value {
        let (key, ready) = (object.key(), object.status.ready());
        let ingress = self.runtime.channel(&key).map(|channel| {
            json!({
                "fromProducers": channel.ingress_stats.from_producers.get(),
                "fromWithin": channel.ingress_stats.from_within.get(),
            })
        });
        let ingress = ingress.or_else(|| {
            let counts = &self.runtime.plane.processor(&path_of(&key))?.counts;
            let taken = counts.accepted.get() + counts.dropped.get();
            Some(json!({"fromProducers": 0, "fromWithin": taken}))
        });
        let target = |target: TrafficTarget| {
            let revision = Key::new(&REVISION, &key.namespace, &target.revision_name);
            let request_counts = self
                .runtime
                .serving
                .workload(&revision.to_string())
                .map(|workload| workload.request_counts())
                .unwrap_or_default();
            let replicas =
                self.cache.get(&revision).map(|revision| revision.status.number("actualReplicas"));
            merged(
                json!(target),
                json!({"replicas": replicas, "requests": request_counts.0, "errors": request_counts.1}),
            )
        };
        json!({
            "kind": key.kind.name,
            "namespace": key.namespace,
            "name": key.name,
            "ready": ready.is_none_or(|ready| ready.is_true()),
            "message": ready.map(|ready| &ready.message),
            "intake": ingress,
            "resource": short_name(&key),
            "flow": self.flow_of(object).as_ref().map(short_name),
            "canPause": key.kind.takes(&PAUSED),
            "isSource": key.kind.has(Role::Source),
            "stores": key.kind.has(Role::HoldsEvents) && !key.kind.has(Role::Source),
            "settling": ready.is_some_and(|ready| json!(ready.status) == "Unknown"),
            "trouble": object.status.conditions.iter().find(|condition| json!(condition.state.status) == "False").map(|condition| &condition.state.message),
            "askedTraffic": object.get("spec.traffic"),
            "policies": object.status.fields.get("policies"),
            "url": object.status.fields.get("url").or(object.status.fields.get("address").map(|address| &address["url"])),
            "traffic": object.status.field::<Vec<_>>("traffic").into_iter().map(target).collect::<Value>(),
        })
    }
}

fn id_of(key: &Key) -> String {
    format!("{}/{}", key.namespace, short_name(key))
}

fn key_at(address: &Address, services: &[Admitted]) -> Option<Key> {
    match address {
        Address::Internal { endpoint, .. } => Some(endpoint.clone()),
        Address::Served { name, .. } => services.iter().find_map(|service| {
            let (key, targets) =
                (service.key(), service.status.field::<Vec<TrafficTarget>>("traffic"));
            let mut tags = targets.iter().map(|target| target.tag.as_str()).chain([""]);
            tags.any(|tag| entrance_name(&key, tag) == *name).then_some(key)
        }),
        Address::External { .. } => None,
    }
}
