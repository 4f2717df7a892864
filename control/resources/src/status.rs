//! What a reconciler reports: Knative's conditions, and whatever else its kind has.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const READY: &str = "Ready";

/// What Leat has observed. Only the server writes it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The generation that the conditions speak of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<u64>,
    /// Ready holds when all the others do, except those of severity Info.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub name: String,
    #[serde(flatten)]
    pub state: ConditionState,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub severity: String,
    /// When the status last changed.
    #[serde(default)]
    #[schemars(with = "String")]
    pub last_transition_time: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConditionState {
    pub status: Truth,
    /// The cause, for programs.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// The cause and the next step, for people.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// From worst to best.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Truth {
    False,
    Unknown,
    True,
}

impl ConditionState {
    pub const TRUE: Self =
        Self { status: Truth::True, reason: String::new(), message: String::new() };

    pub fn new(status: Truth, reason: &str, message: impl Into<String>) -> Self {
        Self { status, reason: reason.to_owned(), message: message.into() }
    }

    pub fn failed(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Truth::False, reason, message)
    }

    pub fn unknown(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Truth::Unknown, reason, message)
    }

    /// Returns a true state if `result` is `Ok`, and otherwise a false one with the error as its
    /// message.
    pub fn of<T>(result: &Result<T, impl ToString>, reason: &str) -> Self {
        result.as_ref().map_or_else(|error| Self::failed(reason, error.to_string()), |_| Self::TRUE)
    }

    pub fn is_true(&self) -> bool {
        self.status == Truth::True
    }
}

impl Status {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Sets a condition that Ready depends on.
    pub fn mark(&mut self, name: &str, state: ConditionState) {
        self.put(name, state, "");
    }

    /// Sets a condition that Ready does not depend on.
    pub fn inform(&mut self, name: &str, state: ConditionState) {
        self.put(name, state, "Info");
    }

    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.insert(field.to_owned(), value.into());
    }

    /// Sets an entry of `annotations`.
    pub fn annotate(&mut self, name: &str, value: impl Into<String>) {
        self.fields.entry("annotations").or_insert(Value::Null)[name] = value.into().into();
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.fields.get("annotations")?.get(name)?.as_str()
    }

    /// A string of the kind's own fields, by a path such as `address.url`; empty if there is none.
    pub fn text(&self, path: &str) -> &str {
        descend(&self.fields, path).and_then(Value::as_str).unwrap_or_default()
    }

    /// Returns a number among the kind's own fields, or zero if it is absent.
    pub fn number(&self, field: &str) -> u64 {
        self.fields.get(field).and_then(Value::as_u64).unwrap_or(0)
    }

    /// Reads one of the kind's own fields, or returns the type's default if it is absent or
    /// unreadable.
    pub fn field<T: DeserializeOwned + Default>(&self, field: &str) -> T {
        self.fields.get(field).and_then(|json| T::deserialize(json).ok()).unwrap_or_default()
    }

    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.name == name)
    }

    pub fn condition_state(&self, name: &str) -> Option<&ConditionState> {
        self.condition(name).map(|condition| &condition.state)
    }

    pub fn ready(&self) -> Option<&ConditionState> {
        self.condition_state(READY)
    }

    /// Derives Ready from the first of the worst conditions, and sets the transition time of each
    /// condition whose status has changed.
    pub fn finalize(&mut self, generation: Option<u64>, previous: &Status, now: Timestamp) {
        let deciding = self.conditions.iter().filter(|c| c.severity.is_empty());
        let worst = deciding.map(|c| &c.state).filter(|v| !v.is_true()).min_by_key(|v| v.status);
        self.mark(READY, worst.cloned().unwrap_or(ConditionState::TRUE));
        self.conditions.sort_by(|a, b| a.name.cmp(&b.name));
        for condition in &mut self.conditions {
            let before = previous.condition(&condition.name);
            let unchanged = before.filter(|before| before.state.status == condition.state.status);
            condition.last_transition_time = unchanged.map_or(now, |c| c.last_transition_time);
        }
        self.observed_generation = generation;
    }

    fn put(&mut self, name: &str, state: ConditionState, severity: &str) {
        self.conditions.retain(|condition| condition.name != name);
        let (name, severity) = (name.to_owned(), severity.to_owned());
        let last_transition_time = Timestamp::UNIX_EPOCH;
        self.conditions.push(Condition { name, state, severity, last_transition_time });
    }
}

/// Finds a value by a path such as `address.url`.
pub(crate) fn descend<'a>(fields: &'a Map<String, Value>, path: &str) -> Option<&'a Value> {
    let mut names = path.split('.');
    let first = fields.get(names.next()?)?;
    names.try_fold(first, |value, name| value.get(name))
}
