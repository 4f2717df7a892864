use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use jsonata_core::ast::AstNode;
use jsonata_core::evaluator::{Context, Evaluator};
use jsonata_core::parser::{self, ParserError};
use jsonata_core::value::JValue;

use crate::document::Document;
use crate::numbers::Numbers;
use crate::{budget, guards};

/// The longest expression, in bytes.
const MAX_LENGTH: usize = 64 * 1024;

/// A compiled JSONata expression. Clones share it.
#[derive(Debug, Clone)]
pub struct Expression(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    root: AstNode,
    literals: Numbers,
    unknown_functions: Vec<String>,
}

impl Expression {
    /// Returns `None` for a text that holds only comments.
    pub fn parse(source: &str) -> Result<Option<Self>, String> {
        if source.len() > MAX_LENGTH {
            return Err(format!("passes the limit of {MAX_LENGTH} bytes"));
        }
        // Knative's own samples have comment lines as in YAML, which JSONata does not know.
        let code =
            source.lines().map(|line| if line.trim_start().starts_with('#') { "" } else { line });
        let code = Vec::from_iter(code).join("\n");
        if code.trim().is_empty() {
            return Ok(None);
        }
        let parsed = catch_unwind(|| {
            let (root, literals) = parse_exactly(source).or_else(|_| parse_exactly(&code))?;
            guards::guard(root).map(|(root, unknown_functions)| Compiled {
                root,
                literals,
                unknown_functions,
            })
        });
        let compiled = parsed
            .map_err(|_| "is not valid JSONata")?
            .map_err(|error| format!("is not valid JSONata: {:.300}", error.to_string()))?;
        Ok(Some(Self(Arc::new(compiled))))
    }

    /// The functions that the expression calls and that do not exist. It fails where it reaches one.
    pub fn unknown_functions(&self) -> &[String] {
        &self.0.unknown_functions
    }

    /// Returns the result, and the document with which to write it. This blocks.
    pub(crate) fn evaluate(&self, json: String) -> Result<(JValue, Rc<Document>), String> {
        let document = Rc::new(Document::read(json, self.0.literals.clone())?);
        let evaluate = || {
            budget::within(|options| {
                let mut evaluator = Evaluator::with_options(Context::new(), options);
                guards::add_functions(&mut evaluator, document.clone())?;
                evaluator.evaluate(&self.0.root, &document.root)
            })
        };
        let result =
            catch_unwind(AssertUnwindSafe(evaluate)).map_err(|_| "it cannot be evaluated")??;
        Ok((result, document))
    }
}

/// The parser rounds long integers, so they are taken from a second reading, of a text in which each has its
/// own double. That text cannot serve alone, since digits within its strings have changed too.
fn parse_exactly(source: &str) -> Result<(AstNode, Numbers), ParserError> {
    let (mut root, mut literals, mut doubles) =
        (parser::parse(source)?, Numbers::default(), VecDeque::new());
    guards::visit(&mut parser::parse(&literals.read_source(source))?, &mut |node| {
        if let AstNode::Number(double) = node {
            doubles.push_back(*double);
        }
    });
    guards::visit(&mut root, &mut |node| {
        if let AstNode::Number(number) = node {
            *number = doubles.pop_front().unwrap_or(*number);
        }
    });
    Ok((root, literals))
}
