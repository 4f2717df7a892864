//! A model of the declared resources, and the manifests for it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::history::SinkRole;

/// Identifies a holder or a part for good, whatever its resource's name or its position.
pub type Id = u32;

/// The number of types of posted events. A filter is a set of bits: one for each type, and one for
/// replies.
pub const TYPES: u8 = 3;
pub const REPLY: u8 = TYPES;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Topology {
    pub holders: BTreeMap<Id, Holder>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Broker,
    Channel,
    Sequence,
    Parallel,
}

/// A resource that takes events: a Broker, a Channel, a Sequence or a Parallel.
#[derive(Debug, Clone, PartialEq)]
pub struct Holder {
    pub kind: Kind,
    /// The delivery settings of a flow. Other kinds keep them on each part.
    pub controls: Controls,
    pub parts: Vec<Part>,
}

/// A Trigger, a Subscription, a step or a branch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Part {
    pub id: Id,
    /// `name` and `address` count how often the part was renamed and readdressed.
    #[serde(skip)]
    pub name: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub address: u32,
    /// A Trigger's filter, as a set of bits for the types that it takes.
    #[serde(skip_serializing_if = "is_default")]
    pub types: u8,
    /// The holder that this part delivers to, in place of a sink.
    #[serde(skip_serializing_if = "is_default")]
    pub feeds: Option<Id>,
    #[serde(skip_serializing_if = "is_default")]
    pub replies: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub ignores_replies: bool,
    /// Whether a Parallel's branch has a filter.
    #[serde(skip_serializing_if = "is_default")]
    pub has_filter: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_dead_letter_sink: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub way: Way,
    /// The delivery settings of a Trigger or a Subscription.
    #[serde(skip_serializing_if = "is_default")]
    pub controls: Controls,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Controls {
    #[serde(skip)]
    pub paused: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub ordered: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub limited: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub holds: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub delayed: bool,
    /// Whether a holder has a token and an EventPolicy.
    #[serde(skip_serializing_if = "is_default")]
    pub guarded: bool,
}

/// How the events of a Trigger or a Subscription get to its sink.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Way {
    #[default]
    Direct,
    Batched,
    Transformed,
    Pulled,
    /// The sink is an outside endpoint that wants an OAuth token.
    Outside,
}

pub const TOKEN: &str = "s3cret";

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn type_name(index: u8) -> String {
    if index == REPLY { "reply".into() } else { format!("type-{index}") }
}

impl Kind {
    pub fn is_flow(self) -> bool {
        matches!(self, Self::Sequence | Self::Parallel)
    }

    fn reference(self, id: Id) -> Value {
        let group = match self {
            Self::Broker => "eventing",
            Self::Channel => "messaging",
            Self::Sequence | Self::Parallel => "flows",
        };
        json!({"apiVersion": format!("{group}.knative.dev/v1"), "kind": self, "name": holder_name(id)})
    }
}

fn alpha(kind: &str, name: String) -> Value {
    json!({"apiVersion": "eventing.knative.dev/v1alpha1", "kind": kind, "name": name})
}

pub fn holder_name(id: Id) -> String {
    format!("h{id}")
}

impl Holder {
    pub fn controls_of(&self, part: &Part) -> Controls {
        if self.kind.is_flow() { self.controls } else { part.controls }
    }

    pub fn part(&self, id: Id) -> Option<&Part> {
        self.parts.iter().find(|part| part.id == id)
    }

    /// The parts that take an event of this type as it arrives.
    pub fn takers(&self, event_type: u8) -> impl Iterator<Item = &Part> {
        let count = if self.kind == Kind::Sequence { 1 } else { self.parts.len() };
        let takes =
            move |part: &&Part| self.kind != Kind::Broker || part.types & 1 << event_type != 0;
        self.parts.iter().take(count).filter(takes)
    }

    /// Returns a part's name in `leat status`, or `None` for a flow, which chooses its parts' names
    /// itself.
    pub fn subscriber_name(&self, part: &Part) -> Option<String> {
        match self.kind {
            Kind::Broker => Some(format!("trigger/{}", part.resource_name())),
            Kind::Channel => Some(format!("subscription/{}", part.resource_name())),
            Kind::Sequence | Kind::Parallel => None,
        }
    }
}

impl Part {
    pub fn role(&self) -> SinkRole {
        if self.replies { SinkRole::Answer } else { SinkRole::Take }
    }

    fn processor(&self) -> Option<Value> {
        match self.way {
            Way::Transformed => Some(alpha("EventTransform", self.id.to_string())),
            Way::Pulled => Some(
                json!({"apiVersion": "leat.dev/v1", "kind": "PullSink", "name": format!("{}-{}", self.id, self.address)}),
            ),
            Way::Direct | Way::Batched | Way::Outside => None,
        }
    }

    pub fn resource_name(&self) -> String {
        format!("p{}-{}", self.id, self.name)
    }
}

impl Topology {
    pub fn parts(&self) -> impl Iterator<Item = (&Holder, &Part)> {
        self.holders.values().flat_map(|holder| holder.parts.iter().map(move |part| (holder, part)))
    }

    pub fn manifests(&self, namespace: &str, sink: &str) -> Vec<Value> {
        let writer = Writer { topology: self, namespace, sink };
        self.holders.iter().flat_map(|(id, holder)| writer.holder(*id, holder)).collect()
    }
}

struct Writer<'a> {
    topology: &'a Topology,
    namespace: &'a str,
    sink: &'a str,
}

impl Writer<'_> {
    fn holder(&self, id: Id, holder: &Holder) -> Vec<Value> {
        let parts = holder.parts.iter();
        let spec = match holder.kind {
            Kind::Broker | Kind::Channel => json!({}),
            Kind::Sequence => {
                let step = |part: &Part| {
                    let mut step = self.uri(part.id, SinkRole::Answer, part.address);
                    step["delivery"] = self.delivery(part);
                    step
                };
                json!({"steps": Value::from_iter(parts.clone().map(step)), "reply": self.uri(id, SinkRole::End, 0)})
            }
            Kind::Parallel => {
                let branch = |part: &Part| {
                    let mut branch = self.subscription(part);
                    if part.has_filter {
                        branch["filter"] = self.uri(part.id, SinkRole::Filter, 0);
                    }
                    branch
                };
                json!({"branches": Value::from_iter(parts.clone().map(branch))})
            }
        };
        let resource = self.resource(holder.kind.reference(id), holder.controls, spec);
        let subscribers = parts.filter(|_| !holder.kind.is_flow());
        let subscribers = subscribers.flat_map(|part| {
            self.processor(part).into_iter().chain([self.subscriber(id, holder.kind, part)])
        });
        let policy = holder.controls.guarded.then(|| {
            let from = json!([{"sub": "producer"}, {"sub": "system:serviceaccount:*"}]);
            let spec = json!({"to": [{"ref": holder.kind.reference(id)}], "from": from});
            self.resource(alpha("EventPolicy", format!("for-{id}")), Controls::default(), spec)
        });
        [resource].into_iter().chain(policy).chain(subscribers).collect()
    }

    /// The EventTransform or the PullSink that the part delivers to.
    fn processor(&self, part: &Part) -> Option<Value> {
        let spec = match part.way {
            Way::Transformed => {
                json!({"jsonata": {"expression": "$"}, "sink": self.uri(part.id, part.role(), part.address)})
            }
            _ => json!({}),
        };
        Some(self.resource(part.processor()?, Controls::default(), spec))
    }

    fn subscriber(&self, holder: Id, kind: Kind, part: &Part) -> Value {
        let (mut reference, mut spec) = (kind.reference(holder), self.subscription(part));
        if kind == Kind::Broker {
            let wanted = (0..=REPLY).filter(|index| part.types & 1 << index != 0);
            let exact = wanted.map(|index| json!({"exact": {"type": type_name(index)}}));
            let any = exact.chain([json!({"exact": {"type": "never-sent"}})]);
            spec.as_object_mut().unwrap().remove("reply");
            spec["filters"] = json!([{"any": Value::from_iter(any)}]);
            spec["broker"] = holder_name(holder).into();
        } else {
            spec["channel"] = reference.clone();
        }
        reference["kind"] = if kind == Kind::Broker { "Trigger" } else { "Subscription" }.into();
        reference["name"] = part.resource_name().into();
        let mut resource = self.resource(reference, part.controls, spec);
        let settings = [
            (part.ignores_replies, "leat.dev/replies", "ignore"),
            (part.way == Way::Batched, "leat.dev/batch-size", "5"),
            (part.way == Way::Batched, "leat.dev/batch-wait", "PT0.01S"),
            (part.way == Way::Outside, "leat.dev/external", "true"),
            (part.way == Way::Outside, "leat.dev/oauth2-secret", "client"),
        ];
        for (_, name, value) in settings.into_iter().filter(|(is_set, ..)| *is_set) {
            resource["metadata"]["annotations"][name] = value.into();
        }
        resource
    }

    fn subscription(&self, part: &Part) -> Value {
        let subscriber = match part.feeds {
            None if let Some(processor) = part.processor() => json!({"ref": processor}),
            Some(fed) => json!({"ref": self.topology.holders[&fed].kind.reference(fed)}),
            None => self.uri(part.id, part.role(), part.address),
        };
        let mut spec = json!({"subscriber": subscriber, "delivery": self.delivery(part)});
        if part.replies {
            spec["reply"] = self.uri(part.id, SinkRole::End, 0);
        }
        spec
    }

    fn delivery(&self, part: &Part) -> Value {
        let mut delivery =
            json!({"retry": 1_000_000, "backoffDelay": "PT0.05S", "backoffMax": "PT1S"});
        if part.has_dead_letter_sink {
            delivery["deadLetterSink"] = self.uri(part.id, SinkRole::Dead, 0);
        }
        delivery
    }

    fn uri(&self, id: Id, role: SinkRole, address: u32) -> Value {
        json!({"uri": format!("{}{}", self.sink, role.path(id, address))})
    }

    fn resource(&self, reference: Value, controls: Controls, spec: Value) -> Value {
        let settings = [
            (controls.paused, "leat.dev/paused", "true"),
            (controls.ordered, "leat.dev/order", "key"),
            (controls.limited, "leat.dev/rate-limit", "2000/s"),
            (controls.holds, "leat.dev/hold-when-down", "true"),
            (controls.delayed, "leat.dev/delay", "PT0.1S"),
            (controls.guarded, "leat.dev/token-secret", "tokens"),
        ];
        let annotations: Value = settings
            .into_iter()
            .filter(|(is_set, ..)| *is_set)
            .map(|(_, name, value)| (name, value))
            .collect();
        json!({
            "apiVersion": reference["apiVersion"],
            "kind": reference["kind"],
            "metadata": {"name": reference["name"], "namespace": self.namespace, "annotations": annotations},
            "spec": spec,
        })
    }
}
