use std::iter::{Enumerate, Peekable};
use std::str::Chars;

use super::SyntaxError;
use super::syntax::Binary;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Token {
    /// A keyword, attribute or function name, in lower case.
    Word(String),
    Digits(String),
    Text(String),
    Operator(Binary),
    Open,
    Close,
    Comma,
}

type Input<'a> = Peekable<Enumerate<Chars<'a>>>;

/// Splits `source` into tokens, each with the index of its first character.
pub(super) fn tokens(source: &str) -> Result<Vec<(usize, Token)>, SyntaxError> {
    let mut input: Input<'_> = source.chars().enumerate().peekable();
    let mut tokens = Vec::new();
    while let Some((at, first)) = input.next() {
        let token = match first {
            _ if first.is_whitespace() => continue,
            '(' => Token::Open,
            ')' => Token::Close,
            ',' => Token::Comma,
            '\'' | '"' => Token::Text(
                text(&mut input, first)
                    .ok_or_else(|| SyntaxError::new(at, "no closing quote for the string"))?,
            ),
            _ if first.is_ascii_alphanumeric() => word(&mut input, first),
            _ => Token::Operator(
                operator(&mut input, first)
                    .ok_or_else(|| SyntaxError::new(at, format!("unexpected {first:?}")))?,
            ),
        };
        tokens.push((at, token));
    }
    Ok(tokens)
}

fn eat(input: &mut Input<'_>, wanted: char) -> bool {
    input.next_if(|&(_, c)| c == wanted).is_some()
}

fn operator(input: &mut Input<'_>, first: char) -> Option<Binary> {
    Some(match first {
        '*' => Binary::Multiply,
        '/' => Binary::Divide,
        '%' => Binary::Remainder,
        '+' => Binary::Add,
        '-' => Binary::Subtract,
        '=' => Binary::Equal,
        '!' if eat(input, '=') => Binary::NotEqual,
        '<' if eat(input, '>') => Binary::NotEqual,
        '<' if eat(input, '=') => Binary::LessOrEqual,
        '<' => Binary::Less,
        '>' if eat(input, '=') => Binary::GreaterOrEqual,
        '>' => Binary::Greater,
        _ => return None,
    })
}

fn word(input: &mut Input<'_>, first: char) -> Token {
    let mut word = String::from(first);
    while let Some((_, c)) = input.next_if(|&(_, c)| c.is_ascii_alphanumeric() || c == '_') {
        word.push(c);
    }
    if word.bytes().all(|byte| byte.is_ascii_digit()) {
        Token::Digits(word)
    } else {
        Token::Word(word.to_ascii_lowercase())
    }
}

/// Only the quote is unescaped; other backslashes stay, for `LIKE` to read.
fn text(input: &mut Input<'_>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        match input.next()?.1 {
            '\\' if eat(input, quote) => text.push(quote),
            '\\' => text.extend(['\\', input.next()?.1]),
            c if c == quote && !eat(input, quote) => return Some(text),
            c => text.push(c),
        }
    }
}
