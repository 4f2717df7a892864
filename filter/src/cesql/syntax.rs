//! The tree of a compiled expression.

use leat_event::Value;

use super::functions::Function;
use super::like::Pattern;

#[derive(Debug)]
pub(crate) enum Node {
    Literal(Value<'static>),
    Attribute(String),
    Exists(String),
    Not(Box<Node>),
    Negate(Box<Node>),
    Binary(Binary, Box<Node>, Box<Node>),
    /// `a AND b OR c`, kept flat so that a long list costs no stack.
    Logic {
        chain: Vec<(Node, Logic)>,
        last: Box<Node>,
    },
    Like {
        value: Box<Node>,
        pattern: Pattern,
        negated: bool,
    },
    In {
        value: Box<Node>,
        set: Vec<Node>,
        negated: bool,
    },
    Call(Function, Vec<Node>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Binary {
    Multiply,
    Divide,
    Remainder,
    Add,
    Subtract,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Logic {
    And,
    Or,
    Xor,
}

impl Binary {
    pub const COMPARISON: u8 = 0;

    /// Higher binds tighter.
    pub fn precedence(self) -> u8 {
        match self {
            Self::Multiply | Self::Divide | Self::Remainder => 2,
            Self::Add | Self::Subtract => 1,
            _ => Self::COMPARISON,
        }
    }
}

impl Node {
    pub fn children(&self) -> Vec<&Node> {
        match self {
            Self::Literal(_) | Self::Attribute(_) | Self::Exists(_) => Vec::new(),
            Self::Not(value) | Self::Negate(value) | Self::Like { value, .. } => vec![value],
            Self::Binary(_, left, right) => vec![left, right],
            Self::Logic { chain, last } => chain.iter().map(|c| &c.0).chain([&**last]).collect(),
            Self::In { value, set, .. } => [&**value].into_iter().chain(set).collect(),
            Self::Call(_, arguments) => arguments.iter().collect(),
        }
    }

    pub fn depth(&self) -> usize {
        1 + self.children().into_iter().map(Self::depth).max().unwrap_or(0)
    }

    pub fn attribute_names<'a>(&'a self, names: &mut Vec<&'a str>) {
        if let Self::Attribute(name) | Self::Exists(name) = self {
            names.push(name);
        }
        self.children().into_iter().for_each(|child| child.attribute_names(names));
    }
}
