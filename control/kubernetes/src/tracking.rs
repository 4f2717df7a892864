//! What a replica knows of the cluster's resources beside what is in its cache, and how far it has applied them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::Instant;

use leat_resources::{Admitted, Key, Kind, Object};
use serde::{Deserialize, Serialize};

/// So many fit into an annotation.
const MOST_PENDING: usize = 20_000;

/// What one watch covers: a kind, in one namespace or in all.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub kind: &'static Kind,
    pub namespace: Option<String>,
}

#[derive(Debug, Clone)]
pub(crate) struct Tracked {
    pub uid: String,
    pub version: u64,
    /// The version at which the replica first saw the present declaration, or the deletion.
    pub declared_at: u64,
    pub digest: u64,
    pub seen: Instant,
    pub has_finalizer: bool,
    /// Whether it has any finalizer that Leat has to remove after a deletion.
    pub is_held: bool,
    pub phase: Phase,
    /// What the cache gives for it.
    pub in_force: Option<Admitted>,
    /// The annotations that its status should have for other replicas.
    pub notes: Vec<(&'static str, String)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Phase {
    /// Another controller serves it.
    Foreign,
    Valid,
    Invalid(String),
    /// Only finalizers keep it.
    Deleted,
}

/// How far a replica has come. This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    /// For each watch, the version up to which all changes are in force.
    positions: BTreeMap<String, u64>,
    /// The exceptions, by the start of their uids. Two that start alike only wait for each other.
    pending: String,
}

#[derive(Debug, Default)]
pub(crate) struct Tracking {
    /// The namespaces that are watched. With none, all are.
    pub namespaces: Vec<String>,
    pub objects: BTreeMap<Key, Tracked>,
    pub positions: HashMap<Scope, u64>,
    /// For each uid, the version that has yet to be applied here.
    pub pending: HashMap<String, u64>,
}

impl Scope {
    pub fn covers(&self, key: &Key) -> bool {
        key.kind == self.kind
            && self.namespace.as_ref().is_none_or(|namespace| *namespace == key.namespace)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}/{}", self.kind, self.namespace.as_deref().unwrap_or_default())
    }
}

impl Tracking {
    pub fn scope_of(&self, key: &Key) -> Scope {
        Scope {
            kind: key.kind,
            namespace: (!self.namespaces.is_empty()).then(|| key.namespace.clone()),
        }
    }

    pub fn position(&self, key: &Key) -> u64 {
        self.positions.get(&self.scope_of(key)).copied().unwrap_or(0)
    }

    /// Returns what is known of this very resource, unless it has been deleted.
    pub fn current(&self, object: &Object) -> Option<&Tracked> {
        let tracked = self.objects.get(&object.key())?;
        (tracked.uid == object.metadata.uid && tracked.phase != Phase::Deleted).then_some(tracked)
    }

    /// Returns `None` if too much is pending to tell.
    pub fn progress(&self) -> Option<Progress> {
        (self.pending.len() <= MOST_PENDING).then_some(())?;
        let mut pending = Vec::from_iter(self.pending.keys().map(|uid| short(uid)));
        pending.sort_unstable();
        let positions = self.positions.iter().map(|(scope, version)| (scope.to_string(), *version));
        Some(Progress { positions: positions.collect(), pending: pending.join(" ") })
    }

    /// Whether a replica with that progress has applied the resource as this one knows it.
    pub fn is_applied(&self, key: &Key, progress: &Progress) -> bool {
        self.objects.get(key).is_none_or(|tracked| {
            // A replica that does not watch the kind there, as in a change of the flags, is not waited for.
            let reached = progress.positions.get(&self.scope_of(key).to_string());
            reached.is_none_or(|reached| *reached >= tracked.declared_at)
                && !progress.pending.contains(short(&tracked.uid))
        })
    }
}

fn short(uid: &str) -> &str {
    uid.get(..8).unwrap_or(uid)
}
