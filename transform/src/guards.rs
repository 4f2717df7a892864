//! Rewrites an expression for two ends. Text that is made from a long integer has all its digits. And
//! since a single call cannot be interrupted, the functions whose result can be far larger than their
//! arguments have that size checked first, and `$distinct` does not compare every pair.

use std::collections::BTreeSet;
use std::rc::Rc;

use jsonata_core::ast::{AstNode, BinaryOp, Stage};
use jsonata_core::evaluator::{Evaluator, EvaluatorError};
use jsonata_core::parser::{self, ParserError};
use jsonata_core::value::{JValue, with_stack};

use crate::budget::{MEMORY_BYTES, out_of_memory};
use crate::distinct::distinct;
use crate::document::Document;

const TEXT: &str = "leatText";
const FITS: &str = "leatFits";
const DISTINCT: &str = "leatDistinct";

/// Each function, with one that stands in for it. `$f` is the original.
const STAND_INS: [(&str, &str); 5] = [
    ("distinct", "function($a)<x:x>{ $count($a) > 100 ? $leatDistinct($a) : $f($a) }"),
    // `$map` passes an index to a function that has a second parameter.
    ("string", "function($a, $b)<x-(bn)?:s>{ $f($leatText($a), $b = true) }"),
    ("pad", "function($a, $b, $c)<s-ns?:s>{ ($leatFits($b, $c); $f($a, $b, $c)) }"),
    ("join", "function($a, $b)<a<s>s?:s>{ ($leatFits($a, $b); $f($a, $b)) }"),
    (
        "replace",
        "function($a, $b, $c, $d)<s-(sf)(sf)n?:s>{ ($leatFits($a, $c, $b); $f($a, $b, $c, $d)) }",
    ),
];

/// Returns the rewritten expression, and the functions that it calls but that nothing defines.
pub(crate) fn guard(mut root: AstNode) -> Result<(AstNode, Vec<String>), ParserError> {
    let (mut called, mut named, mut bound) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    visit(&mut root, &mut |node| match node {
        AstNode::Function { name, is_builtin: true, .. } => drop(called.insert(name.clone())),
        AstNode::Variable(name) => drop(named.insert(name.clone())),
        AstNode::Lambda { params, .. } => bound.extend(params.iter().cloned()),
        AstNode::Binary { op: BinaryOp::ColonEqual, lhs, .. } => {
            if let AstNode::Variable(name) = &**lhs {
                bound.insert(name.clone());
            }
        }
        AstNode::Binary { op: BinaryOp::Concatenate, lhs, rhs } => {
            [lhs, rhs].into_iter().for_each(|operand| as_text(operand))
        }
        _ => {}
    });
    let is_used = |name: &str| {
        [name, "eval"].iter().any(|name| called.contains(*name) || named.contains(*name))
    };
    let mut block = Vec::new();
    for (name, stand_in) in STAND_INS.into_iter().filter(|(name, _)| is_used(name)) {
        block.push(parser::parse(&format!("${name} := ($f := ${name}; {stand_in})"))?);
    }
    // The evaluator lets any name be registered but that of a built-in function.
    let is_unknown = |name: &&String| {
        Evaluator::new().register_fn(*name, |_: &[JValue]| Ok(JValue::Undefined)).is_ok()
    };
    let unknown = called.difference(&bound).filter(is_unknown).cloned().collect();
    if !block.is_empty() {
        block.push(root);
        root = AstNode::Block(block);
    }
    Ok((root, unknown))
}

fn as_text(operand: &mut AstNode) {
    if !matches!(operand, AstNode::String(_) | AstNode::Binary { op: BinaryOp::Concatenate, .. }) {
        let args = vec![std::mem::replace(operand, AstNode::Null)];
        *operand = AstNode::Function { name: TEXT.into(), args, is_builtin: true };
    }
}

/// Calls `visitor` on every node, after its children.
pub(crate) fn visit(node: &mut AstNode, visitor: &mut dyn FnMut(&mut AstNode)) {
    let children: Vec<&mut AstNode> = match node {
        AstNode::Path { steps } => steps
            .iter_mut()
            .flat_map(|step| {
                let filters = step.stages.iter_mut().filter_map(|stage| match stage {
                    Stage::Filter(filter) => Some(&mut **filter),
                    Stage::KeepArray | Stage::Index(_) => None,
                });
                filters.chain([&mut step.node])
            })
            .collect(),
        AstNode::Binary { lhs, rhs, .. } => vec![lhs, rhs],
        AstNode::Unary { operand: only, .. }
        | AstNode::Lambda { body: only, .. }
        | AstNode::FunctionApplication(only) => vec![only],
        AstNode::Function { args: all, .. }
        | AstNode::Array(all)
        | AstNode::Block(all)
        | AstNode::ArrayGroup(all) => all.iter_mut().collect(),
        AstNode::Call { procedure, args } => args.iter_mut().chain([&mut **procedure]).collect(),
        AstNode::Object(pairs) => pairs.iter_mut().flat_map(|(key, value)| [key, value]).collect(),
        AstNode::ObjectTransform { input, pattern } => {
            pattern.iter_mut().flat_map(|(key, value)| [key, value]).chain([&mut **input]).collect()
        }
        AstNode::Sort { input, terms } => {
            terms.iter_mut().map(|(term, _)| term).chain([&mut **input]).collect()
        }
        AstNode::Conditional { condition: first, then_branch: second, else_branch: third }
        | AstNode::Transform { location: first, update: second, delete: third } => {
            [&mut **first, second].into_iter().chain(third.as_deref_mut()).collect()
        }
        _ => Vec::new(),
    };
    children.into_iter().for_each(|child| with_stack(|| visit(child, visitor)));
    visitor(node);
}

/// Adds the functions that a rewritten expression calls.
pub(crate) fn add_functions(
    evaluator: &mut Evaluator,
    document: Rc<Document>,
) -> Result<(), EvaluatorError> {
    evaluator.register_fn(FITS, |args: &[JValue]| match most_bytes(args) {
        bytes if bytes > MEMORY_BYTES as f64 => {
            Err(EvaluatorError::EvaluationError(out_of_memory()))
        }
        _ => Ok(JValue::Undefined),
    })?;
    evaluator.register_fn(DISTINCT, |args: &[JValue]| match args {
        [JValue::Array(items)] => Ok(JValue::array(distinct(items))),
        _ => Ok(JValue::Undefined),
    })?;
    evaluator.register_fn(TEXT, move |args: &[JValue]| {
        let value = args.first().cloned().unwrap_or(JValue::Undefined);
        let exact = match &value {
            JValue::Number(number) => document.numbers.long_integer(*number).map(str::to_owned),
            JValue::Array(_) | JValue::Object(_) => {
                Some(document.write(&value).map_err(EvaluatorError::EvaluationError)?)
                    .filter(|_| document.has_long_integer)
            }
            _ => None,
        };
        Ok(exact.map_or(value, JValue::from))
    })
}

/// The most text that `$pad`, `$join` or `$replace` can add, by the arguments that its stand-in passes.
fn most_bytes(args: &[JValue]) -> f64 {
    let len = |value: &JValue| value.as_str().map_or(1, str::len) as f64;
    match args {
        [JValue::Number(width), padding] => width.abs() * len(padding).min(4.0),
        [JValue::Array(items), separator] => {
            items.iter().map(|item| len(item) + len(separator)).sum()
        }
        [JValue::String(text), JValue::String(replacement), pattern] => {
            let matches =
                pattern.as_str().map_or(text.len(), |pattern| text.matches(pattern).count());
            matches as f64 * replacement.len() as f64
                + replacement.matches('$').count() as f64 * text.len() as f64
        }
        _ => 0.0,
    }
}
