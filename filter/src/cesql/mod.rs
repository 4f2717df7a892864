//! CloudEvents SQL 1.0.

mod casts;
mod error;
mod evaluate;
mod functions;
mod lexer;
mod like;
mod parser;
pub(crate) mod syntax;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use leat_event::{Event, Value};
use serde::{Deserialize, Serialize};

pub use self::error::{ErrorKind, Fault, SyntaxError};
pub use self::parser::MAX_DEPTH;
use self::syntax::Node;

/// The longest expression, in bytes.
pub const MAX_LENGTH: usize = 16 * 1024;

/// A compiled expression. Clones share it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Expression(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    source: String,
    root: Node,
    mixes_operators: bool,
    errors: AtomicU64,
}

impl Expression {
    pub fn parse(source: &str) -> Result<Self, SyntaxError> {
        if source.len() > MAX_LENGTH {
            let message = format!("the expression passes the limit of {MAX_LENGTH} bytes");
            return Err(SyntaxError::new(MAX_LENGTH, message));
        }
        let parser::Parsed { root, mixes_operators } = parser::parse(source)?;
        let source = source.to_owned();
        Ok(Self(Arc::new(Compiled { source, root, mixes_operators, errors: AtomicU64::new(0) })))
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    /// Whether the expression mixes AND, OR and XOR without parentheses. They share one precedence
    /// and group to the right, as in Knative, which is rarely what an author expects.
    pub fn mixes_operators(&self) -> bool {
        self.0.mixes_operators
    }

    /// Evaluates, stopping at the first error.
    pub fn evaluate<'a>(&'a self, event: &'a Event) -> Result<Value<'a>, Fault<'a>> {
        evaluate::evaluate(&self.0.root, event)
    }

    pub(crate) fn evaluate_bool<'a>(&'a self, event: &'a Event) -> Result<bool, Fault<'a>> {
        match self.evaluate(event)? {
            Value::Boolean(result) => Ok(result),
            value => Err(Fault { kind: ErrorKind::Cast, value, cause: "the result is no boolean" }),
        }
    }

    pub(crate) fn matches(&self, event: &Event) -> bool {
        self.evaluate_bool(event).unwrap_or_else(|_| {
            self.0.errors.fetch_add(1, Ordering::Relaxed);
            false
        })
    }

    pub(crate) fn errors(&self) -> u64 {
        self.0.errors.load(Ordering::Relaxed)
    }

    pub(crate) fn root(&self) -> &Node {
        &self.0.root
    }
}

impl PartialEq for Expression {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl TryFrom<String> for Expression {
    type Error = SyntaxError;

    fn try_from(source: String) -> Result<Self, SyntaxError> {
        Self::parse(&source)
    }
}

impl From<Expression> for String {
    fn from(expression: Expression) -> Self {
        expression.source().to_owned()
    }
}

#[cfg(test)]
mod tests;
