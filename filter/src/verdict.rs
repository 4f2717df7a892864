/// What a filter makes of an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Match,
    NoMatch,
    /// The evaluation was cut off, so it is not known whether the event matches.
    OverBudget,
}

impl From<bool> for Verdict {
    fn from(is_match: bool) -> Self {
        if is_match { Self::Match } else { Self::NoMatch }
    }
}
