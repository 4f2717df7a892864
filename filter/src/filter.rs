use std::fmt;

use leat_event::Event;
use serde::{Deserialize, Serialize};

use crate::Comparison;
use crate::cesql::Expression;
use crate::{Candidate, DataExpression, Verdict};

/// A compiled filter. Its serialised form is stored with a subscriber's backlog.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Filter {
    /// Compares an attribute's canonical string; an absent attribute fails.
    Compare {
        attribute: String,
        how: Comparison,
        value: String,
    },
    Present(String),
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    Cesql(Expression),
    Data(DataExpression),
}

impl Filter {
    pub const EVERYTHING: Self = Self::All(Vec::new());
    pub const NOTHING: Self = Self::Any(Vec::new());

    pub fn matches(&self, event: &Event) -> bool {
        self.judge(&Candidate::new(event)) == Verdict::Match
    }

    /// The candidate shares the event's parsed data with other filters.
    pub fn judge(&self, candidate: &Candidate<'_>) -> Verdict {
        let event = candidate.event;
        let first_but = |filters: &[Self], neutral: Verdict| {
            let mut verdicts = filters.iter().map(|filter| filter.judge(candidate));
            verdicts.find(|verdict| *verdict != neutral).unwrap_or(neutral)
        };
        match self {
            Self::Compare { attribute, how, value } => {
                Verdict::from(event.text(attribute).is_some_and(|actual| match how {
                    Comparison::Exact => actual == *value,
                    Comparison::Prefix => actual.starts_with(value),
                    Comparison::Suffix => actual.ends_with(value),
                }))
            }
            Self::Present(attribute) => event.get(attribute).is_some().into(),
            Self::All(filters) => first_but(filters, Verdict::Match),
            Self::Any(filters) => first_but(filters, Verdict::NoMatch),
            Self::Not(filter) => match filter.judge(candidate) {
                Verdict::OverBudget => Verdict::OverBudget,
                verdict => (verdict == Verdict::NoMatch).into(),
            },
            Self::Cesql(expression) if candidate.is_counted => expression.matches(event).into(),
            Self::Cesql(expression) => matches!(expression.evaluate_bool(event), Ok(true)).into(),
            Self::Data(expression) => expression.judge(candidate),
        }
    }

    /// Whether one event can keep this filter busy for long, so that it must not run on the async
    /// runtime. In CESQL only a `_` in a `LIKE` pattern takes more than linear time.
    pub fn may_be_slow(&self) -> bool {
        match self {
            Self::Compare { .. } | Self::Present(_) => false,
            Self::All(filters) | Self::Any(filters) => filters.iter().any(Self::may_be_slow),
            Self::Not(filter) => filter.may_be_slow(),
            Self::Cesql(expression) => {
                let source = expression.source();
                source.contains('_') && source.to_ascii_uppercase().contains("LIKE")
            }
            Self::Data(_) => true,
        }
    }

    /// How many events a CESQL or CEL clause has rejected through an error or a non-boolean result.
    pub fn evaluation_errors(&self) -> u64 {
        match self {
            Self::Compare { .. } | Self::Present(_) => 0,
            Self::All(filters) | Self::Any(filters) => {
                filters.iter().map(Self::evaluation_errors).sum()
            }
            Self::Not(filter) => filter.evaluation_errors(),
            Self::Cesql(expression) => expression.errors(),
            Self::Data(expression) => expression.errors(),
        }
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |filters: &[Self]| filters.iter().map(Self::to_string).collect::<Vec<_>>();
        match self {
            Self::Compare { attribute, how, value } => {
                let dialect = match how {
                    Comparison::Exact => "exact",
                    Comparison::Prefix => "prefix",
                    Comparison::Suffix => "suffix",
                };
                write!(f, "{dialect} {attribute}: {value:?}")
            }
            Self::Present(attribute) => write!(f, "{attribute} is present"),
            Self::All(filters) => write!(f, "all [{}]", list(filters).join(", ")),
            Self::Any(filters) => write!(f, "any [{}]", list(filters).join(", ")),
            Self::Not(filter) => write!(f, "not ({filter})"),
            Self::Cesql(expression) => write!(f, "cesql {}", expression.source()),
            Self::Data(expression) => write!(f, "data-filter {}", expression.source()),
        }
    }
}
