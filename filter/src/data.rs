//! CEL expressions over an event's JSON data and its attributes.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use cel::common::ast::{CallExpr, EntryExpr, Expr, IdedEntryExpr, LiteralValue};
use cel::common::types::CelBool;
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use cel::{Context, Env, ExecutionError, IdedExpr};
use leat_event::{Event, Value};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::Verdict;
use crate::budget::{self, BUDGET, Budget, IN_BUDGET};

/// The longest expression, in bytes.
const MAX_LENGTH: usize = 4096;
const MAX_DEPTH: u16 = 32;
/// The `cel` crate's parser needs more stack than a worker thread has to reach its own limit on
/// depth.
const PARSER_STACK_BYTES: usize = 256 * 1024 * 1024;
const DATA: &str = "data";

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
    data: OnceLock<Result<Box<dyn Val>, String>>,
}

/// A compiled expression. Clones share it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DataExpression(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: String,
    root: IdedExpr,
    errors: AtomicU64,
}

impl<'a> Candidate<'a> {
    pub fn new(event: &'a Event) -> Self {
        Self { event, data: OnceLock::new() }
    }

    #[cfg(test)]
    pub(crate) fn has_parsed(&self) -> bool {
        self.data.get().is_some()
    }

    fn json(&self) -> Result<Json, String> {
        let data = self.event.data().ok_or("the event has no data")?;
        let text = data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data);
        serde_json::from_slice(text).map_err(|error| format!("the data is not JSON: {error}"))
    }
}

/// One expression's evaluation for one event.
struct Evaluation<'a> {
    candidate: &'a Candidate<'a>,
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
            let parse = || {
                to_cel(candidate.json()?)
                    .try_into()
                    .map_err(|error: ExecutionError| error.to_string())
            };
            return Some(CowVal::Borrowed(&**candidate.data.get_or_init(parse).as_ref().ok()?));
        }
        let value: Box<dyn Val> = to_cel(to_json(candidate.event.get(name)?)).try_into().ok()?;
        Some(CowVal::Owned(value))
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
        budget::instrument(&mut root);
        Ok(Self(Arc::new(Compiled { source: source.to_owned(), root, errors: AtomicU64::new(0) })))
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    pub(crate) fn evaluate_bool(&self, candidate: &Candidate<'_>) -> Result<bool, EvaluationError> {
        let evaluation = Evaluation { candidate, budget: Budget::default() };
        let mut context = Context::with_env(ENVIRONMENT.clone());
        context.set_variable_resolver(&evaluation);
        let cause = match catch_unwind(AssertUnwindSafe(|| context.resolve(&self.0.root))) {
            // CEL ignores an error where the other side of `||` or `&&` decides the result.
            Ok(Ok(cel::Value::Bool(result))) => return Ok(result),
            _ if evaluation.budget.is_spent() => return Err(EvaluationError::OverBudget),
            Ok(Ok(_)) => "the result is no boolean".into(),
            Ok(Err(error)) => match candidate.data.get() {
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
                self.0.errors.fetch_add(1, Ordering::Relaxed);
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
        let (mut paths, data) = (Vec::new(), candidate.json().unwrap_or_default());
        collect_paths(&self.0.root.expr, &mut paths);
        paths.sort();
        paths.dedup();
        let operand = |path: Vec<&str>| {
            let value = match path.split_first()? {
                (&DATA, fields) => {
                    fields.iter().try_fold(&data, |parent, field| parent.get(field)).cloned()
                }
                (attribute, _) => candidate.event.get(attribute).map(to_json),
            };
            let is_plain = value.as_ref().is_none_or(|value| {
                !value.is_array() && !value.is_object() && value.to_string().len() <= 200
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

/// Converts JSON to CEL. The `cel` crate's own conversion makes every natural number a `uint`, to
/// which `+ 1` does not apply.
fn to_cel(json: Json) -> cel::Value {
    match json {
        Json::Null => cel::Value::Null,
        Json::Bool(flag) => cel::Value::Bool(flag),
        Json::Number(number) => (number.as_i64().map(cel::Value::Int))
            .or(number.as_u64().map(cel::Value::UInt))
            .unwrap_or(cel::Value::Float(number.as_f64().unwrap_or(f64::NAN))),
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(to_cel).collect::<Vec<_>>().into(),
        Json::Object(members) => members
            .into_iter()
            .map(|(name, value)| (name, to_cel(value)))
            .collect::<HashMap<_, _>>()
            .into(),
    }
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
