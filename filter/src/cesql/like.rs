//! `LIKE` patterns. Each run between two `%` takes the leftmost position that fits, and is never
//! tried again, so matching costs at most the text's length times the pattern's.

use crate::Comparison;

#[derive(Debug)]
pub(crate) struct Pattern {
    /// The runs between `%` signs; never empty.
    runs: Vec<Vec<Piece>>,
}

#[derive(Debug)]
enum Piece {
    Literal(String),
    AnyCharacter,
}

impl Pattern {
    pub fn new(pattern: &str) -> Self {
        let mut runs = Vec::new();
        let mut run = Vec::new();
        let mut chars = pattern.chars().peekable();
        while let Some(c) = chars.next() {
            let escaped = chars.next_if(|&next| c == '\\' && matches!(next, '%' | '_'));
            match (c, run.last_mut()) {
                ('%', _) => runs.push(std::mem::take(&mut run)),
                ('_', _) => run.push(Piece::AnyCharacter),
                (_, Some(Piece::Literal(text))) => text.push(escaped.unwrap_or(c)),
                _ => run.push(Piece::Literal(escaped.unwrap_or(c).into())),
            }
        }
        runs.push(run);
        Self { runs }
    }

    pub fn matches(&self, text: &str) -> bool {
        let [first, middle @ .., last] = self.runs.as_slice() else {
            return self.runs.iter().all(|only| strip_start(only, text) == Some(""));
        };
        let between = strip_start(first, text).and_then(|rest| strip_end(last, rest));
        between
            .and_then(|rest| middle.iter().try_fold(rest, |rest, run| skip_past(run, rest)))
            .is_some()
    }

    /// Text that every match starts or ends with.
    pub fn literal_edge(&self) -> Option<(Comparison, &str)> {
        match (self.runs.first()?.first(), self.runs.last()?.last()) {
            (Some(Piece::Literal(text)), _) => Some((Comparison::Prefix, text)),
            (_, Some(Piece::Literal(text))) => Some((Comparison::Suffix, text)),
            _ => None,
        }
    }
}

fn strip_start<'t>(run: &[Piece], text: &'t str) -> Option<&'t str> {
    run.iter().try_fold(text, |rest, piece| match piece {
        Piece::Literal(literal) => rest.strip_prefix(literal.as_str()),
        Piece::AnyCharacter => rest.strip_prefix(|_| true),
    })
}

fn strip_end<'t>(run: &[Piece], text: &'t str) -> Option<&'t str> {
    run.iter().rev().try_fold(text, |rest, piece| match piece {
        Piece::Literal(literal) => rest.strip_suffix(literal.as_str()),
        Piece::AnyCharacter => rest.strip_suffix(|_| true),
    })
}

fn skip_past<'t>(run: &[Piece], text: &'t str) -> Option<&'t str> {
    match run {
        [] => Some(text),
        [Piece::Literal(literal)] => text.split_once(literal.as_str()).map(|(_, rest)| rest),
        _ => text.char_indices().find_map(|(at, _)| strip_start(run, &text[at..])),
    }
}
