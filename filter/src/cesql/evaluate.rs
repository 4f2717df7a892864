//! Operators. An error ends the evaluation, and each enclosing operation then yields
//! the zero value of its own type.

use std::borrow::Cow;

use leat_event::{Event, Value};

use super::casts::{FALSE, Outcome, ZERO, boolean, cast_error, integer, or_zero};
use super::syntax::{Binary, Logic, Node};
use super::{ErrorKind, Fault};

pub(super) fn evaluate<'a>(node: &'a Node, event: &'a Event) -> Outcome<'a> {
    let operand = |node: &'a Node| evaluate(node, event);
    let (result, zero) = match node {
        Node::Literal(Value::String(text)) => return Ok(Value::String(Cow::Borrowed(text))),
        Node::Literal(value) => return Ok(value.clone()),
        Node::Exists(name) => return Ok(Value::Boolean(event.get(name).is_some())),
        Node::Attribute(name) => {
            let cause = "the event lacks an attribute that the expression reads";
            let missing = Fault { kind: ErrorKind::MissingAttribute, value: FALSE, cause };
            return event.get(name).ok_or(missing);
        }
        Node::Not(inner) => return not(or_zero(operand(inner), FALSE)?),
        Node::Call(function, arguments) => {
            let arguments = arguments.iter().map(operand).collect();
            return function.call(or_zero(arguments, function.zero())?);
        }
        Node::Negate(inner) => {
            (operand(inner).and_then(|value| binary(Binary::Subtract, ZERO, value)), ZERO)
        }
        Node::Binary(operator, left, right) => (
            operand(left).and_then(|left| binary(*operator, left, operand(right)?)),
            if operator.precedence() == Binary::COMPARISON { FALSE } else { ZERO },
        ),
        Node::Logic { chain, last } => (logic(chain, last, event).map(Value::Boolean), FALSE),
        Node::Like { value, pattern, negated } => {
            let found = operand(value).map(|value| pattern.matches(&value.into_text()));
            (found.map(|found| Value::Boolean(found != *negated)), FALSE)
        }
        Node::In { value, set, negated } => {
            let found = operand(value).and_then(|value| contains(set, &value, event));
            (found.map(|found| Value::Boolean(found != *negated)), FALSE)
        }
    };
    or_zero(result, zero)
}

/// The conformance kit requires NOT to refuse an integer, and to go on as if its operand were
/// false.
fn not(value: Value<'_>) -> Outcome<'_> {
    let operand = match value {
        Value::Integer(_) => Err(cast_error("NOT needs a boolean, not an integer", FALSE)),
        value => boolean(value),
    };
    or_zero(operand.map(|operand| Value::Boolean(!operand)), Value::Boolean(true))
}

fn logic<'a>(chain: &'a [(Node, Logic)], last: &'a Node, event: &'a Event) -> Outcome<'a, bool> {
    let mut inverted = false;
    for (operand, operator) in chain {
        match (operator, boolean(evaluate(operand, event)?)?) {
            (Logic::And, false) => return Ok(inverted),
            (Logic::Or, true) => return Ok(!inverted),
            (Logic::Xor, value) => inverted ^= value,
            _ => {}
        }
    }
    Ok(boolean(evaluate(last, event)?)? != inverted)
}

fn contains<'a>(set: &'a [Node], wanted: &Value<'a>, event: &'a Event) -> Outcome<'a, bool> {
    for member in set {
        if equal(evaluate(member, event)?, wanted)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn binary<'a>(operator: Binary, left: Value<'a>, right: Value<'a>) -> Outcome<'a> {
    if let Binary::Equal | Binary::NotEqual = operator {
        return Ok(Value::Boolean(equal(left, &right)? == (operator == Binary::Equal)));
    }
    let (left, right) = (integer(left)?, integer(right)?);
    let number = match operator {
        Binary::Multiply => left.checked_mul(right),
        Binary::Divide => left.checked_div(right),
        Binary::Remainder => (right != 0).then(|| left.wrapping_rem(right)),
        Binary::Add => left.checked_add(right),
        Binary::Subtract => left.checked_sub(right),
        Binary::Less => return Ok(Value::Boolean(left < right)),
        Binary::LessOrEqual => return Ok(Value::Boolean(left <= right)),
        Binary::Greater => return Ok(Value::Boolean(left > right)),
        _ => return Ok(Value::Boolean(left >= right)),
    };
    let cause = "division by zero, or a result beyond 32 bits";
    number.map(Value::Integer).ok_or(Fault { kind: ErrorKind::Math, value: ZERO, cause })
}

/// Casts `value` to the type of `other`, and compares.
fn equal<'a>(value: Value<'a>, other: &Value<'_>) -> Outcome<'a, bool> {
    Ok(match other {
        Value::String(text) => value.into_text() == *text,
        Value::Boolean(flag) => boolean(value)? == *flag,
        Value::Integer(number) => integer(value)? == *number,
    })
}
