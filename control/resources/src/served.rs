//! What Leat serves when it runs in a Kubernetes cluster.

use std::str::FromStr;

use crate::kinds::{self, BROKER, TRIGGER};
use crate::{InvalidValue, Kind, Role};

/// The value of `--kubernetes`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Served {
    /// The Brokers of Leat's class with their Triggers, and Leat's own kinds.
    Brokers,
    /// Every Eventing kind.
    Eventing,
}

impl Served {
    /// Whether Leat serves resources of this kind, if not all of them.
    pub fn includes(self, kind: &Kind) -> bool {
        match self {
            Self::Brokers => kind.is_own() || kind == &BROKER || kind == &TRIGGER,
            Self::Eventing => kind.is_eventing(),
        }
    }

    pub fn kinds(self) -> impl Iterator<Item = &'static Kind> {
        kinds::ALL.iter().copied().filter(move |kind| self.includes(kind))
    }
}

impl FromStr for Served {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text {
            "brokers" => Ok(Self::Brokers),
            "eventing" => Ok(Self::Eventing),
            _ => Err(InvalidValue::expected("brokers or eventing", text)),
        }
    }
}

impl Kind {
    /// Whether it is one of the kinds that Knative does not have.
    pub fn is_own(&self) -> bool {
        self.group == "leat.dev"
    }

    /// Whether it belongs to Knative Eventing, to one of its extensions, or to Leat.
    pub fn is_eventing(&self) -> bool {
        self.is_own()
            || (self.group.ends_with(".knative.dev") && !self.group.starts_with("serving."))
    }

    /// Whether Leat delivers events in the name of such a resource.
    pub fn sends(&self) -> bool {
        [Role::Subscriber, Role::Flow, Role::Forwards].iter().any(|role| self.has(*role))
            || (self.has(Role::Source) && self.has(Role::HoldsEvents))
    }
}
