//! Compiles Knative's filter fields. A mistake is an error, never a filter that matches more.

use std::collections::BTreeMap;

use leat_filter::cesql::Expression;
use leat_filter::{Comparison, Filter};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{FieldPath, Report};

const MAX_DEPTH: usize = 16;
const MAX_BYTES: usize = 64 * 1024;
const DIALECTS: &str = "exact, prefix, suffix, all, any, not or cesql";

type Pairs = BTreeMap<String, String>;

/// One filter, in exactly one dialect.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct FilterSpec {
    /// Each attribute equals its value.
    exact: Option<Pairs>,
    /// Each attribute starts with its value.
    prefix: Option<Pairs>,
    /// Each attribute ends with its value.
    suffix: Option<Pairs>,
    /// Every one of these matches.
    all: Option<Vec<FilterSpec>>,
    /// At least one of these matches.
    any: Option<Vec<FilterSpec>>,
    /// This one does not match.
    not: Option<Box<FilterSpec>>,
    /// A CloudEvents SQL expression is true.
    cesql: Option<String>,
}

pub(crate) fn compile_attributes(pairs: &Pairs, path: &FieldPath, report: &mut Report) -> Filter {
    let clause = |(attribute, value): (&String, &String)| {
        check_attribute(attribute, path, report);
        match value.as_str() {
            "" => Filter::Present(attribute.clone()),
            _ => compare(attribute, Comparison::Exact, value),
        }
    };
    bounded(all(pairs.iter().map(clause).collect()), path, report)
}

pub(crate) fn compile_filters(
    specs: &[FilterSpec],
    path: &FieldPath,
    report: &mut Report,
) -> Filter {
    bounded(all(compile_list(specs, path, 1, report)), path, report)
}

fn compile_list(
    specs: &[FilterSpec],
    path: &FieldPath,
    depth: usize,
    report: &mut Report,
) -> Vec<Filter> {
    specs
        .iter()
        .enumerate()
        .map(|(index, spec)| compile(spec, &path.index(index), depth, report))
        .collect()
}

fn compile(spec: &FilterSpec, path: &FieldPath, depth: usize, report: &mut Report) -> Filter {
    if depth > MAX_DEPTH {
        report.error(path.clone(), format!("passes the limit of {MAX_DEPTH} nested filters"));
        return Filter::NOTHING;
    }
    let mut found = Vec::new();
    for (name, how, pairs) in [
        ("exact", Comparison::Exact, &spec.exact),
        ("prefix", Comparison::Prefix, &spec.prefix),
        ("suffix", Comparison::Suffix, &spec.suffix),
    ] {
        found.extend(
            pairs.as_ref().map(|pairs| compile_pairs(pairs, how, &path.field(name), report)),
        );
    }
    for (name, specs) in [("all", &spec.all), ("any", &spec.any)] {
        let Some(specs) = specs else { continue };
        if specs.is_empty() {
            report.error(path.field(name), "needs at least one filter");
        }
        let parts = compile_list(specs, &path.field(name), depth + 1, report);
        found.push(if name == "all" { all(parts) } else { Filter::Any(parts) });
    }
    if let Some(inner) = &spec.not {
        found.push(Filter::Not(Box::new(compile(inner, &path.field("not"), depth + 1, report))));
    }
    found.extend(
        spec.cesql.as_ref().map(|source| compile_cesql(source, path.field("cesql"), report)),
    );
    match found.len() {
        0 => report.incomplete(path.clone(), format!("needs one of {DIALECTS}")),
        1 => {}
        _ => report.error(path.clone(), "has several dialects; make each a list item of its own"),
    }
    found.pop().unwrap_or(Filter::NOTHING)
}

fn compile_pairs(pairs: &Pairs, how: Comparison, path: &FieldPath, report: &mut Report) -> Filter {
    if pairs.is_empty() {
        report.incomplete(path.clone(), "needs at least one attribute");
    }
    let clause = |(attribute, value): (&String, &String)| {
        check_attribute(attribute, path, report);
        if value.is_empty() {
            let hint = format!(
                "to ask that it be present, use cesql: EXISTS {}",
                attribute.escape_debug()
            );
            report.error(path.field(attribute), format!("must not be empty; {hint}"));
        }
        compare(attribute, how, value)
    };
    all(pairs.iter().map(clause).collect())
}

fn compile_cesql(source: &str, path: FieldPath, report: &mut Report) -> Filter {
    match Expression::parse(source) {
        Ok(expression) => {
            if expression.mixes_operators() {
                let reading = "`a AND b OR c` means `a AND (b OR c)`, as in Knative";
                report.warn(path, format!("mixes AND, OR and XOR: {reading}; add parentheses"));
            }
            Filter::Cesql(expression)
        }
        Err(error) => {
            report.error(path, format!("is not valid CESQL: {error}"));
            Filter::NOTHING
        }
    }
}

fn check_attribute(name: &str, parent: &FieldPath, report: &mut Report) {
    let allowed = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit());
    if !allowed || !name.starts_with(|c: char| c.is_ascii_lowercase()) {
        let message = "expected an attribute's name: a-z first, then a-z and 0-9, without \"ce-\"";
        report.error(parent.field(name), message);
    }
}

fn compare(attribute: &str, how: Comparison, value: &str) -> Filter {
    Filter::Compare { attribute: attribute.to_owned(), how, value: value.to_owned() }
}

fn all(parts: Vec<Filter>) -> Filter {
    <[Filter; 1]>::try_from(parts).map_or_else(Filter::All, |[only]| only)
}

fn bounded(filter: Filter, path: &FieldPath, report: &mut Report) -> Filter {
    if filter.to_string().len() > MAX_BYTES {
        report.error(path.clone(), format!("passes the limit of {MAX_BYTES} bytes; split it"));
    }
    filter
}
