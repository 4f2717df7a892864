//! Finds conditions that a filter cannot match without, for the index to look up.

use leat_event::Value;

use crate::cesql::syntax::{Binary, Logic, Node};
use crate::{Comparison, Filter};

/// One test of one attribute against a constant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key<'a> {
    pub attribute: &'a str,
    pub how: Comparison,
    pub value: &'a str,
}

/// Keys of which at least one holds whenever the filter matches; `None` if none are known.
pub(crate) type Guard<'a> = Option<Vec<Key<'a>>>;

/// Rates a key, so that a conjunction is guarded by its rarest part.
pub(crate) type Cost<'c, 'a> = &'c mut dyn FnMut(Key<'a>) -> usize;

pub(crate) fn of_filter<'a>(filter: &'a Filter, cost: Cost<'_, 'a>) -> Guard<'a> {
    match filter {
        Filter::Compare { attribute, how, value } => {
            Some(vec![Key { attribute, how: *how, value }])
        }
        Filter::All(parts) => cheapest(parts.iter().map(|p| of_filter(p, cost)).collect(), cost),
        Filter::Any(parts) => union(parts.iter().map(|part| of_filter(part, cost))),
        Filter::Cesql(expression) => of_node(expression.root(), cost),
        Filter::Present(_) | Filter::Not(_) | Filter::Data(_) => None,
    }
}

fn of_node<'a>(node: &'a Node, cost: Cost<'_, 'a>) -> Guard<'a> {
    match node {
        Node::Binary(Binary::Equal, left, right) => match (&**left, &**right) {
            (Node::Attribute(attribute), Node::Literal(Value::String(value))) => {
                Some(vec![Key { attribute, how: Comparison::Exact, value }])
            }
            (literal, Node::Attribute(attribute)) => equal_after_cast(attribute, literal),
            _ => None,
        },
        Node::In { value, set, negated: false } => {
            let Node::Attribute(attribute) = &**value else { return None };
            union(set.iter().map(|literal| equal_after_cast(attribute, literal)))
        }
        Node::Like { value, pattern, negated: false } => {
            let Node::Attribute(attribute) = &**value else { return None };
            let (how, value) = pattern.literal_edge()?;
            Some(vec![Key { attribute, how, value }])
        }
        Node::Logic { chain, last } => {
            let mut parts: Vec<_> = chain.iter().map(|(part, _)| of_node(part, cost)).collect();
            parts.push(of_node(last, cost));
            let all_are = |operator: Logic| chain.iter().all(|(_, found)| *found == operator);
            if all_are(Logic::And) {
                cheapest(parts, cost)
            } else {
                // However they are combined, a true result needs one true part.
                union(parts.into_iter())
            }
        }
        _ => None,
    }
}

/// Here the literal is cast to the attribute's type, so `'07'` can equal the integer 7.
fn equal_after_cast<'a>(attribute: &'a str, literal: &'a Node) -> Guard<'a> {
    let Node::Literal(Value::String(value)) = literal else { return None };
    let castable = value.parse::<i32>().is_ok() || value.to_lowercase().parse::<bool>().is_ok();
    (!castable).then(|| vec![Key { attribute, how: Comparison::Exact, value }])
}

fn cheapest<'a>(guards: Vec<Guard<'a>>, cost: Cost<'_, 'a>) -> Guard<'a> {
    guards.into_iter().flatten().min_by_key(|keys| keys.iter().map(|key| cost(*key)).sum::<usize>())
}

fn union<'a>(guards: impl Iterator<Item = Guard<'a>>) -> Guard<'a> {
    Some(guards.collect::<Option<Vec<_>>>()?.concat())
}
