//! Casts between CESQL's types, and the zero value of each.

use std::borrow::Cow;

use leat_event::Value;

use super::{ErrorKind, Fault};

pub(super) type Outcome<'a, T = Value<'a>> = Result<T, Fault<'a>>;

pub(super) const FALSE: Value<'static> = Value::Boolean(false);
pub(super) const ZERO: Value<'static> = Value::Integer(0);
pub(super) const EMPTY: Value<'static> = Value::String(Cow::Borrowed(""));

pub(super) fn or_zero<'a, T>(result: Outcome<'a, T>, zero: Value<'a>) -> Outcome<'a, T> {
    result.map_err(|fault| Fault { value: zero, ..fault })
}

pub(super) fn boolean(value: Value<'_>) -> Outcome<'static, bool> {
    match value {
        Value::Boolean(flag) => Ok(flag),
        Value::Integer(number) => Ok(number != 0),
        Value::String(text) if text.eq_ignore_ascii_case("true") => Ok(true),
        Value::String(text) if text.eq_ignore_ascii_case("false") => Ok(false),
        Value::String(_) => Err(cast_error("a string is neither true nor false", FALSE)),
    }
}

pub(super) fn integer(value: Value<'_>) -> Outcome<'static, i32> {
    match value {
        Value::Integer(number) => Ok(number),
        Value::Boolean(flag) => Ok(flag.into()),
        Value::String(text) => text.parse().map_err(|_| cast_error("a string is no integer", ZERO)),
    }
}

pub(super) fn cast_error(cause: &'static str, value: Value<'static>) -> Fault<'static> {
    Fault { kind: ErrorKind::Cast, value, cause }
}
