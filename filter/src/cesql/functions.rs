//! The built-in functions. Lengths and positions count characters.

use std::borrow::Cow;

use leat_event::Value;

use super::casts::{EMPTY, FALSE, Outcome, ZERO, boolean, integer, or_zero};
use super::{ErrorKind, Fault};

/// Nested joins multiply their input, so their result needs a bound.
const MAX_JOINED_BYTES: usize = 256 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Function {
    Int,
    Bool,
    String,
    Abs,
    Length,
    Concat,
    ConcatWs,
    Lower,
    Upper,
    Trim,
    Left,
    Right,
    Substring,
}

impl Function {
    pub(super) fn find(name: &str, arguments: usize) -> Option<Self> {
        Some(match (name, arguments) {
            ("INT", 1) => Self::Int,
            ("BOOL", 1) => Self::Bool,
            ("STRING", 1) => Self::String,
            ("ABS", 1) => Self::Abs,
            ("LENGTH", 1) => Self::Length,
            ("CONCAT", _) => Self::Concat,
            ("CONCAT_WS", 1..) => Self::ConcatWs,
            ("LOWER", 1) => Self::Lower,
            ("UPPER", 1) => Self::Upper,
            ("TRIM", 1) => Self::Trim,
            ("LEFT", 2) => Self::Left,
            ("RIGHT", 2) => Self::Right,
            ("SUBSTRING", 2 | 3) => Self::Substring,
            _ => return None,
        })
    }

    pub(super) fn zero(self) -> Value<'static> {
        match self {
            Self::Int | Self::Abs | Self::Length => ZERO,
            Self::Bool => FALSE,
            _ => EMPTY,
        }
    }

    pub(super) fn call(self, arguments: Vec<Value<'_>>) -> Outcome<'_> {
        let mut arguments = arguments.into_iter();
        let first = if self == Self::Concat { EMPTY } else { arguments.next().unwrap_or(EMPTY) };
        let mut number = || or_zero(arguments.next().map(integer).transpose(), EMPTY);
        let text: Cow<'_, str> = match self {
            Self::Int => return Ok(Value::Integer(integer(first)?)),
            Self::Bool => return Ok(Value::Boolean(boolean(first)?)),
            Self::Abs => return absolute(integer(first)?),
            Self::Length => return Ok(Value::Integer(length(&first.into_text()))),
            Self::String => first.into_text(),
            Self::Lower => first.into_text().to_lowercase().into(),
            Self::Upper => first.into_text().to_uppercase().into(),
            Self::Trim => first.into_text().trim().to_owned().into(),
            Self::Concat | Self::ConcatWs => join(&first.into_text(), arguments)?.into(),
            Self::Left | Self::Right => {
                let (text, count) = (first.into_text(), number()?.unwrap_or(0));
                if count < 0 {
                    return Err(failure("a count is negative", Value::String(text)));
                }
                let skipped = if self == Self::Left { 0 } else { (length(&text) - count).max(0) };
                slice(&text, skipped, count).into()
            }
            Self::Substring => {
                substring(&first.into_text(), number()?.unwrap_or(0), number()?)?.into()
            }
        };
        Ok(Value::String(text))
    }
}

fn absolute(number: i32) -> Outcome<'static> {
    number.checked_abs().map(Value::Integer).ok_or(Fault {
        kind: ErrorKind::Math,
        value: Value::Integer(i32::MAX),
        cause: "the absolute value is beyond 32 bits",
    })
}

fn join<'a>(separator: &str, parts: impl Iterator<Item = Value<'a>>) -> Outcome<'static, String> {
    let parts: Vec<_> = parts.map(Value::into_text).collect();
    if parts.iter().map(|part| part.len() + separator.len()).sum::<usize>() > MAX_JOINED_BYTES {
        return Err(failure("a joined string passes the limit of 256 KiB", EMPTY));
    }
    Ok(parts.join(separator))
}

fn substring(text: &str, position: i32, count: Option<i32>) -> Outcome<'static, String> {
    let (length, count) = (length(text), count.unwrap_or(i32::MAX));
    match position {
        _ if position > length || position < -length || count < 0 => {
            Err(failure("SUBSTRING reaches outside its string", EMPTY))
        }
        0 => Ok(String::new()),
        1.. => Ok(slice(text, position - 1, count)),
        _ => Ok(slice(text, length + position, count)),
    }
}

fn length(text: &str) -> i32 {
    i32::try_from(text.chars().count()).unwrap_or(i32::MAX)
}

fn slice(text: &str, skipped: i32, count: i32) -> String {
    text.chars().skip(skipped as usize).take(count as usize).collect()
}

fn failure<'a>(cause: &'static str, value: Value<'a>) -> Fault<'a> {
    Fault { kind: ErrorKind::FunctionEvaluation, value, cause }
}
