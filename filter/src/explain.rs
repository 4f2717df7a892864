//! Explains why an event did not match. This evaluates the filter again, so it adds no cost to
//! matching.

use leat_event::Event;

use crate::Verdict;
use crate::{Candidate, Filter};

/// The clause that rejected an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mismatch {
    pub clause: String,
    /// What the clause reads, with the event's values; `None` where absent.
    pub actual: Vec<(String, Option<serde_json::Value>)>,
    /// What went wrong, if the clause could not be evaluated.
    pub error: Option<String>,
}

impl Filter {
    /// Returns the clause that rejects the event, or `None` when the event matches.
    pub fn explain(&self, event: &Event) -> Option<Mismatch> {
        let error = match self {
            Self::All(filters) => return filters.iter().find_map(|filter| filter.explain(event)),
            Self::Cesql(expression) => match expression.evaluate_bool(event) {
                Ok(true) => return None,
                Ok(false) => None,
                Err(error) => Some(error.to_string()),
            },
            Self::Data(expression) => {
                let candidate = Candidate::new(event);
                let result = expression.evaluate_bool(&candidate);
                let (clause, actual) = (self.to_string(), expression.operands(&candidate));
                return (result != Ok(true)).then(|| Mismatch {
                    clause,
                    actual,
                    error: result.err().map(|error| error.to_string()),
                });
            }
            _ if self.judge(&Candidate::uncounted(event)) == Verdict::Match => return None,
            _ => None,
        };
        let mut names = Vec::new();
        self.attribute_names(&mut names);
        names.sort_unstable();
        names.dedup();
        let value = |name: &str| (name.to_owned(), event.text(name).map(Into::into));
        let actual = names.into_iter().map(value).collect();
        Some(Mismatch { clause: self.to_string(), actual, error })
    }

    fn attribute_names<'a>(&'a self, names: &mut Vec<&'a str>) {
        match self {
            Self::Compare { attribute, .. } | Self::Present(attribute) => names.push(attribute),
            Self::All(filters) | Self::Any(filters) => {
                filters.iter().for_each(|filter| filter.attribute_names(names));
            }
            Self::Data(_) => {}
            Self::Not(filter) => filter.attribute_names(names),
            Self::Cesql(expression) => expression.root().attribute_names(names),
        }
    }
}
