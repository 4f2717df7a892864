//! Recursive descent, from the loosest operators to the tightest.

use leat_event::Value;

use super::functions::Function;
use super::lexer::{self, Token};
use super::like::Pattern;
use super::syntax::{Binary, Logic, Node};
use super::{ErrorKind, SyntaxError};

/// The deepest nesting of operators, calls and parentheses.
pub const MAX_DEPTH: usize = 64;

const KEYWORDS: [&str; 7] = ["and", "or", "xor", "not", "like", "in", "exists"];

pub(super) struct Parsed {
    pub root: Node,
    pub mixes_operators: bool,
}

type Parse<T> = Result<T, SyntaxError>;

pub(super) fn parse(source: &str) -> Parse<Parsed> {
    let mut tokens = lexer::tokens(source)?;
    tokens.reverse();
    let end = source.chars().count();
    let mut parser = Parser { tokens, end, nesting: 0, mixes_operators: false };
    let root = parser.logic()?;
    match parser.peek() {
        None => Ok(Parsed { root, mixes_operators: parser.mixes_operators }),
        Some(_) => Err(parser.expected("an operator")),
    }
}

struct Parser {
    /// What is left to read, last token first.
    tokens: Vec<(usize, Token)>,
    end: usize,
    nesting: usize,
    mixes_operators: bool,
}

impl Parser {
    fn logic(&mut self) -> Parse<Node> {
        let mut chain: Vec<(Node, Logic)> = Vec::new();
        loop {
            let operand = self.binary(Binary::COMPARISON)?;
            let operators = [("and", Logic::And), ("or", Logic::Or), ("xor", Logic::Xor)];
            match operators.into_iter().find(|(word, _)| self.eat_word(word)) {
                Some((_, operator)) => {
                    self.mixes_operators |= chain.last().is_some_and(|link| link.1 != operator);
                    chain.push((operand, operator));
                }
                None if chain.is_empty() => return Ok(operand),
                None => return Ok(Node::Logic { chain, last: Box::new(operand) }),
            }
        }
    }

    fn binary(&mut self, loosest: u8) -> Parse<Node> {
        let mut left = self.postfix()?;
        while let Some(&Token::Operator(operator)) = self.peek()
            && operator.precedence() >= loosest
        {
            self.tokens.pop();
            let right = self.binary(operator.precedence() + 1)?;
            left = Node::Binary(operator, Box::new(left), Box::new(right));
            self.check_depth(left.depth())?;
        }
        Ok(left)
    }

    fn postfix(&mut self) -> Parse<Node> {
        let mut node = self.unary()?;
        loop {
            let negated = self.eat_word("not");
            node = if self.eat_word("like") {
                let Some(Token::Text(pattern)) = self.peek() else {
                    return Err(self.expected("a quoted pattern"));
                };
                let pattern = Pattern::new(pattern);
                self.tokens.pop();
                Node::Like { value: Box::new(node), pattern, negated }
            } else if self.eat_word("in") {
                self.require(&Token::Open, "'('")?;
                Node::In { value: Box::new(node), set: self.list()?, negated }
            } else if negated {
                return Err(self.expected("LIKE or IN"));
            } else {
                return Ok(node);
            };
            self.check_depth(node.depth())?;
        }
    }

    fn unary(&mut self) -> Parse<Node> {
        self.nesting += 1;
        self.check_depth(self.nesting)?;
        let node = if self.eat_word("not") {
            Node::Not(Box::new(self.unary()?))
        } else if self.eat(&Token::Operator(Binary::Subtract)) {
            match self.peek() {
                Some(Token::Digits(_)) => self.integer("-")?,
                _ => Node::Negate(Box::new(self.unary()?)),
            }
        } else if self.eat(&Token::Operator(Binary::Add)) {
            self.integer("+")?
        } else {
            self.atom()?
        };
        self.nesting -= 1;
        Ok(node)
    }

    fn atom(&mut self) -> Parse<Node> {
        if self.eat(&Token::Open) {
            let inner = self.logic()?;
            self.require(&Token::Close, "')'")?;
            return Ok(inner);
        }
        if self.eat_word("exists") {
            return self.attribute().map(Node::Exists);
        }
        let is_call = matches!(self.tokens.as_slice(), [.., (_, Token::Open), _]);
        let literal = match self.peek() {
            Some(Token::Digits(_)) => return self.integer(""),
            Some(Token::Text(text)) => Value::String(text.clone().into()),
            Some(Token::Word(word)) => match word.parse() {
                Ok(boolean) => Value::Boolean(boolean),
                Err(_) if is_call => return self.call(&word.to_uppercase()),
                Err(_) => return self.attribute().map(Node::Attribute),
            },
            _ => return Err(self.expected("a value")),
        };
        self.tokens.pop();
        Ok(Node::Literal(literal))
    }

    fn integer(&mut self, sign: &str) -> Parse<Node> {
        let number = match self.peek() {
            Some(Token::Digits(digits)) => format!("{sign}{digits}").parse().ok(),
            _ => None,
        };
        let number = number.ok_or_else(|| self.expected("an integer of 32 bits"))?;
        self.tokens.pop();
        Ok(Node::Literal(Value::Integer(number)))
    }

    fn attribute(&mut self) -> Parse<String> {
        match self.peek() {
            Some(Token::Word(name)) if !name.contains('_') && !KEYWORDS.contains(&&**name) => {
                let name = name.clone();
                self.tokens.pop();
                Ok(name)
            }
            _ => Err(self.expected("an attribute name of letters and digits")),
        }
    }

    fn call(&mut self, name: &str) -> Parse<Node> {
        let at = self.position();
        self.tokens.pop();
        self.require(&Token::Open, "'('")?;
        let arguments = if self.eat(&Token::Close) { Vec::new() } else { self.list()? };
        let Some(function) = Function::find(name, arguments.len()) else {
            let message = format!("no function {name} takes {} argument(s)", arguments.len());
            return Err(SyntaxError { kind: ErrorKind::MissingFunction, message, at });
        };
        Ok(Node::Call(function, arguments))
    }

    /// Parses one or more expressions, and the closing parenthesis.
    fn list(&mut self) -> Parse<Vec<Node>> {
        self.nesting += 1;
        let mut items = vec![self.logic()?];
        while self.eat(&Token::Comma) {
            items.push(self.logic()?);
        }
        self.nesting -= 1;
        self.require(&Token::Close, "',' or ')'")?;
        Ok(items)
    }

    fn check_depth(&self, depth: usize) -> Parse<()> {
        if depth > MAX_DEPTH {
            let message = format!("nesting passes the limit of {MAX_DEPTH} levels");
            return Err(SyntaxError::new(self.position(), message));
        }
        Ok(())
    }

    fn peek(&self) -> Option<&Token> {
        self.tokens.last().map(|(_, token)| token)
    }

    fn position(&self) -> usize {
        self.tokens.last().map_or(self.end, |(at, _)| *at)
    }

    fn eat(&mut self, wanted: &Token) -> bool {
        self.tokens.pop_if(|(_, token)| token == wanted).is_some()
    }

    fn eat_word(&mut self, wanted: &str) -> bool {
        self.tokens.pop_if(|(_, token)| matches!(token, Token::Word(w) if w == wanted)).is_some()
    }

    fn require(&mut self, wanted: &Token, description: &str) -> Parse<()> {
        if self.eat(wanted) { Ok(()) } else { Err(self.expected(description)) }
    }

    fn expected(&self, what: &str) -> SyntaxError {
        SyntaxError::new(self.position(), format!("expected {what}"))
    }
}
