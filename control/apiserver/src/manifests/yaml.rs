//! Parses YAML and JSON into values that remember their lines.

use std::collections::HashMap;
use std::fmt;

use leat_resources::FieldPath;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

/// These limits apply after aliases are expanded, which is what stops an alias bomb.
const MAX_NODES: usize = 1_000_000;
/// A short text may not expand that far, so that refusing it takes little memory.
const BASE_NODES: usize = 50_000;
const NODES_PER_BYTE: usize = 4;
const MAX_DEPTH: usize = 48;

/// A document, with the line of each of its fields by path.
#[derive(Debug)]
pub(super) struct Located {
    pub value: Value,
    pub lines: HashMap<String, u64>,
}

/// Splits a file into documents, and a `List` into its items. An error comes with its line.
pub(super) fn parse(text: &str) -> Result<Vec<Located>, (Option<u64>, String)> {
    let text = text.trim_start_matches('\u{feff}');
    let max_nodes = MAX_NODES.min(BASE_NODES + NODES_PER_BYTE * text.len());
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        emit_comments: false,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        budget: serde_saphyr::budget! {
            max_documents: MAX_NODES,
            max_nodes: max_nodes,
            max_events: 2 * max_nodes,
            max_merge_keys: MAX_NODES,
            max_depth: MAX_DEPTH,
            enforce_alias_anchor_ratio: false,
        },
    };
    let nodes: Vec<Spanned<Node>> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| {
            let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            let line = error.location().map_or(0, |at| at.line() as usize);
// The parser may notice one only in the line after.
let near = text.lines().take(line).skip(line.saturating_sub(2));
let odd_space = near.flat_map(str::chars).find(|c| c.is_whitespace() && !c.is_ascii());
let message = match odd_space {
 _ if matches!(error, serde_saphyr::Error::Budget { .. }) => format!("passes a limit on size or depth, with its aliases expanded ({cause}); split it"),
 Some(space) => format!("is not valid YAML or JSON: it has a no-break or other special space (U+{:04X}) in or above this line; type a plain one", u32::from(space)),
 None => format!("is not valid YAML or JSON: {cause}"),
};
            (error.location().map(|at| at.line()), message)
        })?;
    let mut documents = Vec::new();
    nodes.into_iter().for_each(|node| unlist(node, text, &mut documents));
    Ok(documents)
}

/// Reads a text that holds one document.
pub fn parse_one(text: &str) -> Result<Value, String> {
    match <[Located; 1]>::try_from(parse(text).map_err(|(_, why)| why)?) {
        Ok([only]) => Ok(only.value),
        Err(documents) => Err(format!("holds {} documents; send one", documents.len())),
    }
}

pub(super) fn line_of(lines: &HashMap<String, u64>, path: &FieldPath) -> Option<u64> {
    path.ancestors().find_map(|path| lines.get(path)).copied()
}

fn unlist(mut node: Spanned<Node>, text: &str, documents: &mut Vec<Located>) {
    if let Node::Map(fields) = &mut node.value {
        let names_a_list = |node: &Node| matches!(node, Node::Scalar(Value::String(kind)) if kind.ends_with("List"));
        let is_list =
            fields.iter().any(|(key, field)| key.value == "kind" && names_a_list(&field.value));
        if let Some(at) = fields.iter().position(|(key, _)| is_list && key.value == "items") {
            node = fields.swap_remove(at).1;
        }
    }
    match node.value {
        Node::Scalar(Value::Null) => {}
        Node::List(items) => items.into_iter().for_each(|item| unlist(item, text, documents)),
        _ => {
            let mut lines = HashMap::from([(String::new(), node.referenced.line())]);
            let value = locate(node, text, &FieldPath::default(), &mut lines);
            documents.push(Located { value, lines });
        }
    }
}

fn locate(
    node: Spanned<Node>,
    text: &str,
    path: &FieldPath,
    lines: &mut HashMap<String, u64>,
) -> Value {
    let mut descend = |path: FieldPath, line: u64, node: Spanned<Node>| {
        lines.insert(path.as_str().to_owned(), line);
        locate(node, text, &path, lines)
    };
    match node.value {
        Node::List(items) => {
            let items = items.into_iter().enumerate();
            items
                .map(|(index, item)| descend(path.index(index), item.referenced.line(), item))
                .collect()
        }
        Node::Map(fields) => {
            let field = |(key, node): (Spanned<String>, _)| {
                let value = descend(path.field(&key.value), key.referenced.line(), node);
                (key.value, value)
            };
            Value::Object(fields.into_iter().map(field).collect())
        }
        // Scalars such as `1.10` and `007` stay strings: as numbers they would not read back as
        // written, and they may well be meant as text.
        Node::Scalar(typed @ (Value::Number(_) | Value::Bool(_))) => {
            let span = node.defined.span();
            let range = span
                .byte_offset()
                .zip(span.byte_len())
                .map(|(at, len)| at as usize..(at + len) as usize);
            match range.and_then(|range| text.get(range)) {
                Some(written) if *written != *typed.to_string() => written.into(),
                _ => typed,
            }
        }
        Node::Scalar(other) => other,
    }
}

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $scalar:ty),*) => {
        $(fn $method<E>(self, scalar: $scalar) -> Result<Node, E> {
            Ok(Node::Scalar(scalar.into()))
        })*
    };
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping, a list or a scalar")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_i128<E>(self, wide: i128) -> Result<Node, E> {
        Ok(Node::Scalar((wide as f64).into()))
    }

    fn visit_u128<E>(self, wide: u128) -> Result<Node, E> {
        Ok(Node::Scalar((wide as f64).into()))
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| seq.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
