//! CEL expressions over an event's JSON data and its attributes.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use cel::common::ast::{CallExpr, EntryExpr, Expr, IdedEntryExpr, LiteralValue};
use cel::common::types::{CelBool, CelInt, CelString};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::{Context, Env, ExecutionError, IdedExpr};
use leat_event::{Event, Value};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use crate::Verdict;
use crate::budget::{self, BUDGET, Budget, IN_BUDGET};
use crate::parsed::Selection;

/// The longest expression, in bytes.
const MAX_LENGTH: usize = 4096;
const MAX_DEPTH: u16 = 32;
/// The `cel` crate's parser needs more stack than a worker thread has to reach its own limit on
/// depth.
const PARSER_STACK_BYTES: usize = 256 * 1024 * 1024;
const DATA: &str = "data";
/// Data up to this size is parsed whole, so that one parse serves every filter.
const SMALL_DATA_BYTES: usize = 16 * 1024;
const MAX_SHOWN_BYTES: usize = 200;

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    let _ = environment.add_extension(cel::extensions::strings);
    budget::add_functions(&mut environment);
    Arc::new(environment)
});

/// An event that is being matched against filters. Its data is parsed when the first filter needs
/// it, and the other filters share the result.
pub struct Candidate<'a> {
    pub event: &'a Event,
    /// Whether an expression that fails on the event counts that among its errors.
    pub(crate) is_counted: bool,
    data: Mutex<Option<Arc<ParsedData>>>,
}

struct ParsedData {
    selection: Selection,
    value: Result<Box<dyn Val>, String>,
}

/// A compiled expression. Clones share it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DataExpression(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: String,
    root: IdedExpr,
    selection: Selection,
    errors: AtomicU64,
}

impl<'a> Candidate<'a> {
    pub fn new(event: &'a Event) -> Self {
        Self { event, is_counted: true, data: Mutex::default() }
    }

    /// For answering a question about the event, which must not show in a filter's count of errors.
    pub fn uncounted(event: &'a Event) -> Self {
        Self { is_counted: false, ..Self::new(event) }
    }

    #[cfg(test)]
    pub(crate) fn has_parsed(&self) -> bool {
        self.data.lock().is_ok_and(|data| data.is_some())
    }

    fn json(&self) -> Option<&'a [u8]> {
        let data = self.event.data()?;
        Some(data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data))
    }

    /// Returns the data with at least the wanted parts.
    fn parsed(&self, wanted: &Selection) -> Arc<ParsedData> {
        let mut known = self.data.lock().unwrap_or_else(PoisonError::into_inner);
        let mut selection = match known.take() {
            Some(data) if data.selection.covers(wanted) => return known.insert(data).clone(),
            Some(data) => data.selection.clone(),
            None if self.json().is_some_and(|json| json.len() > SMALL_DATA_BYTES) => {
                Selection::NOTHING
            }
            None => Selection::Whole,
        };
        selection.add(wanted);
        let value = self.json().ok_or("the event has no data".to_owned()).and_then(|json| {
            selection.parse(json).map_err(|error| format!("the data is not JSON: {error}"))
        });
        known.insert(Arc::new(ParsedData { selection, value })).clone()
    }
}

/// One expression's evaluation for one event.
struct Evaluation<'a> {
    candidate: &'a Candidate<'a>,
    selection: &'a Selection,
    data: OnceLock<Arc<ParsedData>>,
    budget: Budget,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum EvaluationError {
    #[error("it takes over {BUDGET:?}, which makes the event a dead letter")]
    OverBudget,
    #[error("{0}")]
    Failed(String),
}

impl VariableResolver for Evaluation<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        let candidate = self.candidate;
        if name == IN_BUDGET {
            return self.budget.allows_step().then(|| CowVal::owned(CelBool::from(true)));
        }
        if name == DATA {
            let data = self.data.get_or_init(|| candidate.parsed(self.selection));
            return Some(CowVal::Borrowed(&**data.value.as_ref().ok()?));
        }
        Some(CowVal::Owned(to_cel(candidate.event.get(name)?)))
    }
}

impl DataExpression {
    pub fn parse(source: &str) -> Result<Self, String> {
        if source.len() > MAX_LENGTH {
            return Err(format!("passes the limit of {MAX_LENGTH} bytes"));
        }
        let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let parsed = std::thread::scope(|scope| {
            parser.spawn_scoped(scope, || parse(source)).map(|thread| thread.join())
        });
        let mut root = parsed
            .map_err(|error| format!("cannot be parsed: {error}"))?
            .map_err(|_| "is not valid CEL")??;
        let mut selection = Selection::NOTHING;
        select_data(&root.expr, &mut selection);
        budget::instrument(&mut root);
        Ok(Self(Arc::new(Compiled {
            source: source.to_owned(),
            root,
            selection,
            errors: AtomicU64::new(0),
        })))
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    pub(crate) fn evaluate_bool(&self, candidate: &Candidate<'_>) -> Result<bool, EvaluationError> {
        let evaluation = Evaluation {
            candidate,
            selection: &self.0.selection,
            data: OnceLock::new(),
            budget: Budget::default(),
        };
        let mut context = Context::with_env(ENVIRONMENT.clone());
        context.set_variable_resolver(&evaluation);
        let cause = match catch_unwind(AssertUnwindSafe(|| context.resolve(&self.0.root))) {
            // CEL ignores an error where the other side of `||` or `&&` decides the result.
            Ok(Ok(cel::Value::Bool(result))) => return Ok(result),
            _ if evaluation.budget.is_spent() => return Err(EvaluationError::OverBudget),
            Ok(Ok(_)) => "the result is no boolean".into(),
            Ok(Err(error)) => match evaluation.data.get().map(|data| &data.value) {
                Some(Err(why)) => why.clone(),
                _ => format!("{:.200}", error.to_string()),
            },
            Err(_) => "it cannot be evaluated".into(),
        };
        Err(EvaluationError::Failed(cause))
    }

    pub(crate) fn judge(&self, candidate: &Candidate<'_>) -> Verdict {
        match self.evaluate_bool(candidate) {
            Ok(is_match) => is_match.into(),
            Err(EvaluationError::OverBudget) => Verdict::OverBudget,
            Err(EvaluationError::Failed(_)) => {
                self.0.errors.fetch_add(candidate.is_counted.into(), Ordering::Relaxed);
                Verdict::NoMatch
            }
        }
    }

    pub(crate) fn errors(&self) -> u64 {
        self.0.errors.load(Ordering::Relaxed)
    }

    /// Returns the attributes and data fields that the expression names, with the event's values.
    /// Arrays, objects and long values are left out.
    pub(crate) fn operands(&self, candidate: &Candidate<'_>) -> Vec<(String, Option<Json>)> {
        let data = candidate.json().and_then(|json| serde_json::from_slice::<&RawValue>(json).ok());
        let mut paths = Vec::new();
        collect_paths(&self.0.root.expr, &mut paths);
        paths.sort();
        paths.dedup();
        let operand = |path: Vec<&str>| {
            let value = match path.split_first()? {
                (&DATA, fields) => {
                    let found =
                        data.and_then(|data| fields.iter().copied().try_fold(data, member_of));
                    if found.is_some_and(|json| json.get().len() > 6 * MAX_SHOWN_BYTES) {
                        return None;
                    }
                    found.and_then(|json| serde_json::from_str(json.get()).ok())
                }
                (attribute, _) => candidate.event.get(attribute).map(to_json),
            };
            let is_plain = value.as_ref().is_none_or(|value| {
                !value.is_array()
                    && !value.is_object()
                    && value.to_string().len() <= MAX_SHOWN_BYTES
            });
            is_plain.then(|| (path.join("."), value))
        };
        paths.into_iter().filter_map(operand).collect()
    }
}

fn parse(source: &str) -> Result<IdedExpr, String> {
    let root =
        ENVIRONMENT.parser().max_recursion_depth(MAX_DEPTH).parse(source).map_err(|all| {
            let first = all.errors.first().map(|error| {
                format!("{:.200} at line {}, column {}", error.msg, error.pos.0, error.pos.1)
            });
            format!("is not valid CEL: {}", first.unwrap_or_default())
        })?;
    let levels = std::iter::successors(Some(vec![&root]), |level| {
        Some(level.iter().flat_map(|node| parts_of(&node.expr)).collect::<Vec<_>>())
            .filter(|next| !next.is_empty())
    });
    let levels: Vec<_> = levels.collect();
    if let Some(name) = levels.iter().flatten().find_map(|node| unknown_function(node)) {
        return Err(format!("calls {name}, which is no function here"));
    }
    let is_shallow = levels.len() <= usize::from(MAX_DEPTH);
    is_shallow.then_some(root).ok_or(format!("passes the limit of {MAX_DEPTH} levels"))
}

/// Returns the name of the function that `expression` calls, if there is no such function. The
/// `cel` crate has no checker, so the call is tried with null arguments.
fn unknown_function(expression: &IdedExpr) -> Option<&str> {
    let Expr::Call(call) = &expression.expr else { return None };
    let null = IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::Null) };
    let is_namespace = |target: &IdedExpr| matches!(&target.expr, Expr::Ident(name) if name == "strings" || name == "optional");
    let target = call
        .target
        .as_deref()
        .map(|target| Box::new(if is_namespace(target) { target.clone() } else { null.clone() }));
    let trial =
        CallExpr { func_name: call.func_name.clone(), target, args: vec![null; call.args.len()] };
    let tried = Context::with_env(ENVIRONMENT.clone())
        .resolve(&IdedExpr { id: 0, expr: Expr::Call(trial) });
    matches!(tried, Err(ExecutionError::UndeclaredReference(_))).then_some(&call.func_name)
}

fn parts_of(expression: &Expr) -> Vec<&IdedExpr> {
    fn of_entry(entry: &IdedEntryExpr) -> Vec<&IdedExpr> {
        match &entry.expr {
            EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
            EntryExpr::StructField(field) => vec![&field.value],
        }
    }
    match expression {
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::Select(select) => vec![&select.operand],
        Expr::Comprehension(each) => {
            vec![&each.iter_range, &each.accu_init, &each.loop_cond, &each.loop_step, &each.result]
        }
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => map.entries.iter().flat_map(of_entry).collect(),
        Expr::Struct(structure) => structure.entries.iter().flat_map(of_entry).collect(),
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Vec::new(),
    }
}

fn collect_paths<'a>(expression: &'a Expr, paths: &mut Vec<Vec<&'a str>>) {
    match (path_of(expression), expression) {
        (Some(path), _) => paths.push(path),
        // Only the range is searched, since the rest of a comprehension refers to its own
        // variables.
        (_, Expr::Comprehension(each)) => collect_paths(&each.iter_range.expr, paths),
        _ => parts_of(expression).into_iter().for_each(|part| collect_paths(&part.expr, paths)),
    }
}

fn path_of(expression: &Expr) -> Option<Vec<&str>> {
    match expression {
        Expr::Ident(name) => Some(vec![name]),
        Expr::Select(select) => {
            Some([path_of(&select.operand.expr)?, vec![&select.field]].concat())
        }
        _ => None,
    }
}

fn to_json(value: Value<'_>) -> Json {
    match value {
        Value::String(text) => text.into(),
        Value::Boolean(flag) => flag.into(),
        Value::Integer(number) => number.into(),
    }
}

fn to_cel(value: Value<'_>) -> Box<dyn Val> {
    match value {
        Value::String(text) => Box::new(CelString::from(text.into_owned())),
        Value::Boolean(flag) => Box::new(CelBool::from(flag)),
        Value::Integer(number) => Box::new(CelInt::from(i64::from(number))),
    }
}

/// Adds the parts of the data that the expression can read.
fn select_data(expression: &Expr, selection: &mut Selection) {
    match path_of(expression).as_deref() {
        // CEL lets a name start with a dot.
        Some([DATA | ".data", path @ ..]) => selection.add(&Selection::of(path)),
        _ => parts_of(expression).iter().for_each(|part| select_data(&part.expr, selection)),
    }
}

/// Finds a member of a JSON text without parsing the others.
fn member_of<'a>(json: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    serde_json::from_str::<HashMap<String, &RawValue>>(json.get()).ok()?.remove(name)
}

impl PartialEq for DataExpression {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl TryFrom<String> for DataExpression {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        Self::parse(&source)
    }
}

impl From<DataExpression> for String {
    fn from(expression: DataExpression) -> Self {
        expression.source().to_owned()
    }
}
