//! Why an event did not match. This evaluates the filter again, so matching pays nothing for it.

use leat_event::Event;

use crate::Filter;

/// The clause that rejected an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mismatch {
    pub clause: String,
    /// The attributes that the clause reads, with the event's values; `None` where absent.
    pub actual: Vec<(String, Option<String>)>,
    /// What went wrong, if the clause could not be evaluated.
    pub error: Option<String>,
}

impl Filter {
    /// `None` when the event matches.
    pub fn explain(&self, event: &Event) -> Option<Mismatch> {
        let error = match self {
            Self::All(filters) => return filters.iter().find_map(|filter| filter.explain(event)),
            Self::Cesql(expression) => match expression.verdict(event) {
                Ok(true) => return None,
                Ok(false) => None,
                Err(error) => Some(error.to_string()),
            },
            _ if self.matches(event) => return None,
            _ => None,
        };
        let mut names = Vec::new();
        self.attribute_names(&mut names);
        names.sort_unstable();
        names.dedup();
        let value = |name: &str| (name.to_owned(), event.text(name).map(String::from));
        let actual = names.into_iter().map(value).collect();
        Some(Mismatch { clause: self.to_string(), actual, error })
    }

    fn attribute_names<'a>(&'a self, names: &mut Vec<&'a str>) {
        match self {
            Self::Compare { attribute, .. } | Self::Present(attribute) => names.push(attribute),
            Self::All(filters) | Self::Any(filters) => {
                filters.iter().for_each(|filter| filter.attribute_names(names));
            }
            Self::Not(filter) => filter.attribute_names(names),
            Self::Cesql(expression) => expression.root().attribute_names(names),
        }
    }
}
