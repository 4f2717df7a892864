/// A problem with an outside system that affects only a part of a log, or one subscriber. Its text
/// holds no times and no running counts, since it goes into conditions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    pub kind: WarningKind,
    pub cause: String,
    /// What an operator can do about it.
    pub next: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WarningKind {
    /// Events stand still. A subscriber with such a warning is not Ready.
    Blocking,
    /// Events flow, and some may be repeated or missed.
    Degraded,
    /// Events of one key may overtake each other, which matters only to ordered subscribers.
    Order,
    /// Nothing is wrong now, but events are at risk, as when they are on one server only.
    Fragile,
}

impl Warning {
    pub fn new(kind: WarningKind, cause: impl Into<String>, next: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), next: next.into() }
    }
}

impl std::fmt::Display for Warning {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; {}", self.cause, self.next)
    }
}
