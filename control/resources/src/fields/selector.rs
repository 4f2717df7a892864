use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::names::{check_label_value, check_qualified_name};
use crate::{FieldPath, InvalidValue, Report};

/// Chooses resources by their labels. Every part must hold; an empty one chooses all.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<Requirement>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: Option<Operator>,
    values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |requirement: &Requirement| {
            let value = labels.get(&requirement.key);
            let listed = value.is_some_and(|value| requirement.values.contains(value));
            requirement.operator.is_some_and(|operator| match operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            })
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }

    pub(crate) fn check(&self, path: &FieldPath, report: &mut Report) {
        for (index, Requirement { key, operator, values }) in
            self.match_expressions.iter().enumerate()
        {
            let path = path.field("matchExpressions").index(index);
            check_qualified_name(key, path.field("key"), report);
            values.iter().for_each(|value| check_label_value(value, path.field("values"), report));
            match operator {
                None => report.error(path.field("operator"), "is required"),
                Some(operator)
                    if matches!(operator, Operator::In | Operator::NotIn) == values.is_empty() =>
                {
                    report.error(path.field("values"), "goes with In and NotIn, and with no other");
                }
                Some(_) => {}
            }
        }
    }
}

/// Writes kubectl's syntax.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |Requirement { key, operator, values }: &Requirement| match operator {
            Some(Operator::In) => format!("{key} in ({})", values.join(",")),
            Some(Operator::NotIn) => format!("{key} notin ({})", values.join(",")),
            Some(Operator::DoesNotExist) => format!("!{key}"),
            Some(Operator::Exists) | None => key.clone(),
        };
        let labels = self.match_labels.iter().map(|(key, value)| format!("{key}={value}"));
        f.write_str(
            &Vec::from_iter(labels.chain(self.match_expressions.iter().map(term))).join(","),
        )
    }
}

/// Parses kubectl's syntax, such as `app=shop,tier notin (test,dev),!old`.
impl FromStr for Selector {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        let match_expressions =
            terms.map(str::trim).filter(|term| !term.is_empty()).map(parse_term).collect();
        let selector = Self { match_expressions, ..Self::default() };
        let mut report = Report::default();
        selector.check(&FieldPath::default(), &mut report);
        match report.problems.first() {
            Some(problem) => {
                Err(InvalidValue(format!("cannot read the selector {text:?}: {}", problem.message)))
            }
            None => Ok(selector),
        }
    }
}

/// Parses one term. A term that has none of the other forms is read as a bare key, and fails
/// validation later if it is not a valid key.
fn parse_term(term: &str) -> Requirement {
    let forms = [
        ("!=", Operator::NotIn),
        ("==", Operator::In),
        ("=", Operator::In),
        (" notin", Operator::NotIn),
        (" in", Operator::In),
    ];
    let with_values = forms.into_iter().find_map(|(sign, operator)| {
        let (key, values) = term.split_once(sign)?;
        let values = if sign.contains('=') {
            values
        } else {
            values.trim().strip_prefix('(')?.strip_suffix(')')?
        };
        Some((key, operator, values.split(',').map(|value| value.trim().to_owned()).collect()))
    });
    let (key, operator, values) = with_values.unwrap_or(match term.strip_prefix('!') {
        Some(key) => (key, Operator::DoesNotExist, Vec::new()),
        None => (term, Operator::Exists, Vec::new()),
    });
    Requirement { key: key.trim().to_owned(), operator: Some(operator), values }
}
