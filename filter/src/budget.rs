//! Limits the time that a CEL expression may spend in loops. The `cel` crate has no such limit, so
//! each loop is rewritten to read a variable that ceases to exist once the time is up. A single
//! call cannot be interrupted, so those whose cost is the product of two sizes are measured first.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators};
use cel::common::types::{CelBool, CelInt, CelString, DYN_TYPE, INT_TYPE};
use cel::common::value::CowVal;
use cel::{Env, ExecutionError, IdedExpr};
use regex::Regex;
use rustix::time::{ClockId, clock_gettime};

/// The processor time that one expression may take for one event.
pub const BUDGET: Duration = Duration::from_millis(500);
/// No expression can spell this name.
pub(crate) const IN_BUDGET: &str = "@in_budget";
const OPERAND: &str = "@operand";
/// The greatest product of two operands' sizes, which bounds a call's steps and its result.
const MAX_PRODUCT: i64 = 256 * 1024 * 1024;
const KEPT_PATTERNS: usize = 8;

thread_local! {
    /// The patterns that the running evaluation has compiled, so that a loop compiles each once.
    static PATTERNS: RefCell<Vec<Regex>> = const { RefCell::new(Vec::new()) };
    /// The size of each call's operand that was evaluated first, by the call's id.
    static SIZES: RefCell<BTreeMap<i64, i64>> = const { RefCell::new(BTreeMap::new()) };
    static IS_TOO_LARGE: Cell<bool> = const { Cell::new(false) };
}

/// The budget of one evaluation, which stays on one thread.
#[derive(Default)]
pub(crate) struct Budget {
    /// The time at the first step of a loop, by the clock and by the thread's processor time.
    began: OnceLock<(Instant, Duration)>,
    is_spent: AtomicBool,
}

impl Budget {
    /// Returns whether a loop may take another step. Processor time decides, so that a busy machine
    /// makes no dead letters; it is slow to read, and cannot exceed the time by the clock.
    pub fn allows_step(&self) -> bool {
        let (began, processor) = self.began.get_or_init(|| (Instant::now(), processor_time()));
        if began.elapsed() > BUDGET && processor_time().saturating_sub(*processor) > BUDGET {
            self.is_spent.store(true, Ordering::Relaxed);
        }
        !self.is_spent()
    }

    pub fn is_spent(&self) -> bool {
        self.is_spent.load(Ordering::Relaxed) || IS_TOO_LARGE.get()
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        PATTERNS.with_borrow_mut(Vec::clear);
        SIZES.with_borrow_mut(BTreeMap::clear);
        IS_TOO_LARGE.set(false);
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Makes every loop in the expression check the budget at each step.
pub(crate) fn instrument(expression: &mut IdedExpr) {
    match &mut expression.expr {
        Expr::Call(call) => {
            call.target.as_deref_mut().into_iter().chain(&mut call.args).for_each(instrument);
            measure_operands(call, expression.id);
        }
        Expr::Select(select) => instrument(&mut select.operand),
        Expr::List(list) => list.elements.iter_mut().for_each(instrument),
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    [&mut entry.key, &mut entry.value].into_iter().for_each(instrument);
                }
            }
        }
        Expr::Comprehension(each) => {
            [&mut each.iter_range, &mut each.accu_init, &mut each.loop_step, &mut each.result]
                .into_iter()
                .for_each(instrument);
            // `map` and `filter` take linear time only while their condition is a literal and their
            // step has its usual shape, so they are checked inside the step.
            let inside = match (&each.loop_cond.expr, &mut each.loop_step.expr) {
                (Expr::Literal(_), Expr::Call(step)) => match &mut step.args[..] {
                    [guard, _, _] => Some(guard),
                    [_, IdedExpr { expr: Expr::List(items), .. }] => items.elements.first_mut(),
                    _ => None,
                },
                _ => None,
            };
            check_before(inside.unwrap_or(&mut each.loop_cond));
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
    }
}

fn measure_operands(call: &mut CallExpr, id: u64) {
    let mut operands: Vec<_> =
        call.target.as_deref_mut().into_iter().chain(&mut call.args).collect();
    let second = match (&*call.func_name, &operands[..]) {
        ("replace", [_, _, _, ..]) => 2,
        ("join", [_, _]) => 1,
        // With a literal, the cost is only linear in the event's size.
        ("indexOf" | "lastIndexOf" | "matches", [_, other, ..])
            if !matches!(other.expr, Expr::Literal(_)) =>
        {
            1
        }
        _ => return,
    };
    for place in [0, second] {
        let call_id =
            IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::Int((id as i64).into())) };
        let args = vec![operands[place].clone(), call_id];
        operands[place].expr =
            Expr::Call(CallExpr { func_name: OPERAND.into(), target: None, args });
    }
}

/// Passes an operand through, unless it is too large beside the other operand of its call.
fn operand<'b, 'v>(mut args: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let id = args.pop().and_then(|id| id.downcast_ref::<CelInt>().map(|id| *id.inner()));
    let (id, value) = id.zip(args.pop()).ok_or(ExecutionError::invalid_argument_count(2, 0))?;
    let size = value.as_sizer().map_or(0, |sized| *sized.size().inner());
    let other = SIZES.with_borrow_mut(|sizes| sizes.remove(&id).or_else(|| sizes.insert(id, size)));
    if other.unwrap_or(0).saturating_mul(size) > MAX_PRODUCT {
        IS_TOO_LARGE.set(true);
        return Err(ExecutionError::function_error(OPERAND, "the operands are too large"));
    }
    Ok(value)
}

fn check_before(expression: &mut IdedExpr) {
    let node = |expr: Expr| IdedExpr { id: 0, expr };
    let null = || node(Expr::Literal(LiteralValue::Null));
    let args =
        vec![node(Expr::Ident(IN_BUDGET.into())), std::mem::replace(expression, null()), null()];
    expression.expr =
        Expr::Call(CallExpr { func_name: operators::CONDITIONAL.into(), target: None, args });
}

/// Adds what [`instrument`] calls, and CEL's `matches`. The crate's own `matches` compiles its
/// pattern at every call.
pub(crate) fn add_functions(environment: &mut Env) {
    let _ = environment.add_overload(OPERAND, OPERAND, vec![DYN_TYPE, INT_TYPE], operand);
    let _ = cel::add_overload!(environment, fn matches: (CelString, CelString) -> Result<CelBool>);
    let _ = cel::add_member_overload!(environment, fn matches: (CelString, CelString) -> Result<CelBool>);
}

fn matches(text: &CelString<'_>, pattern: &CelString<'_>) -> Result<CelBool, ExecutionError> {
    PATTERNS.with_borrow_mut(|kept| {
        if let Some(regex) = kept.iter().find(|regex| regex.as_str() == pattern.inner()) {
            return Ok(regex.is_match(text.inner()).into());
        }
        let regex = Regex::new(pattern.inner()).map_err(|error| ExecutionError::FunctionError {
            function: "matches".into(),
            message: format!("the pattern is not a valid regex: {error}"),
        })?;
        let is_match = regex.is_match(text.inner());
        kept.truncate(KEPT_PATTERNS - 1);
        kept.push(regex);
        Ok(is_match.into())
    })
}
