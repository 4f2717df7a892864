//! Selects events by what an operator knows of them.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use leat_channel::{DeadLetter, Offset, Record};
use leat_event::Event;
use leat_filter::Filter;
use leat_platform::metrics::Counter;
use regex::bytes::{Regex, RegexBuilder};

use crate::routing::{FilterHistory, Filters};

const MAX_TEXT_BYTES: usize = 1024;

/// Text to look for in an event's attributes and data, in any case.
#[derive(Debug, Clone)]
pub struct Text(Regex);

/// An event has to meet every part that is set.
#[derive(Debug, Default)]
pub struct Query {
    pub ids: Vec<String>,
    pub text: Option<Text>,
    pub filter: Option<Arc<Filter>>,
    /// How many events were left out because the filter took too long for them.
    pub unjudged: Counter,
}

impl Text {
    /// The text is also found as JSON and forms escape it, such as `M\u00fcller`, `a\/b` and `M%C3%BCller`.
    pub fn new(text: &str) -> Result<Self, String> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(format!("the text passes the limit of {MAX_TEXT_BYTES} bytes"));
        }
        let mut pattern = String::new();
        for letter in text.chars() {
            let literal = regex::escape(&letter.to_string());
            if letter.is_ascii_alphanumeric() || "-._".contains(letter) {
                pattern += &literal;
                continue;
            }
            let cases = BTreeSet::from_iter(
                letter.to_lowercase().chain(letter.to_uppercase()).chain([letter]),
            );
            let short = match letter {
                '/' => r"\/".to_owned(),
                ' ' => "+".to_owned(),
                _ => serde_json::json!(letter).to_string().replacen('"', "", 1),
            };
            let short = regex::escape(short.strip_suffix('"').unwrap_or(&short));
            let escapes = Vec::from_iter(
                cases.into_iter().flat_map(|case| [json_escape(case), percent_escape(case)]),
            );
            _ = write!(pattern, "(?:{literal}|{short}|{})", escapes.join("|"));
        }
        let built = RegexBuilder::new(&pattern).case_insensitive(true).build();
        built.map(Self).map_err(|error| format!("the text cannot be searched for: {error}"))
    }

    /// The time of arrival is passed over, since its digits would match a number by chance.
    pub fn is_in(&self, event: &Event) -> bool {
        let mut attributes = event.attributes().filter(|(name, _)| *name != "knativearrivaltime");
        attributes.any(|(_, value)| self.0.is_match(value.into_text().as_bytes()))
            || event.data().is_some_and(|data| self.0.is_match(data))
    }
}

fn percent_escape(letter: char) -> String {
    String::from_iter(letter.to_string().bytes().map(|byte| format!("%{byte:02x}")))
}

/// JSON within a JSON string has its backslashes doubled.
fn json_escape(letter: char) -> String {
    let mut units = [0; 2];
    Vec::from_iter(letter.encode_utf16(&mut units).iter().map(|unit| format!(r"\\+u{unit:04x}")))
        .concat()
}

impl Query {
    /// Works like [`select`](Self::select), for dead letters with their numbers.
    pub async fn select_letters(&self, letters: Vec<(u64, DeadLetter)>) -> Vec<(u64, DeadLetter)> {
        // Each record has its letter's number for an offset, since several letters can share theirs.
        let record = |(number, letter): &(u64, DeadLetter)| Record {
            offset: Offset::new(*number),
            stored_at: letter.failed_delivery.stored_at,
            event: letter.event.clone(),
            defect: None,
        };
        let selected = self.select(letters.iter().map(record).collect()).await;
        let numbers = BTreeSet::from_iter(selected.iter().map(|record| record.offset.get()));
        letters.into_iter().filter(|(number, _)| numbers.contains(number)).collect()
    }

    /// Returns the records that match, in their order.
    pub async fn select(&self, mut records: Vec<Record>) -> Vec<Record> {
        records.retain(|Record { event, .. }| {
            (self.ids.is_empty() || self.ids.iter().any(|id| *id == event.id()))
                && self.text.as_ref().is_none_or(|text| text.is_in(event))
        });
        let Some(filter) = &self.filter else { return records };
        // Every filter takes a record with a defect, while a search is to judge its wrapping event.
        records.iter_mut().for_each(|record| record.defect = None);
        let (history, mut selected) = (FilterHistory::of(filter.clone()), Vec::new());
        while !records.is_empty() {
            let matches =
                Filters::Histories(vec![(history.clone(), Offset::ZERO)]).apply(records).await;
            for (_, record) in matches.iter() {
                match record.defect {
                    Some(_) => self.unjudged.add(1),
                    None => selected.push(record.into_owned()),
                }
            }
            records = matches.rest;
        }
        selected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_found_however_json_or_a_form_has_escaped_it() {
        let Text(pattern) = Text::new("A müller@x.de").unwrap();
        for form in [
            "a MÜLLER@x.de",
            r"A m\u00FCller@x.de",
            r"A m\\u00fcller\u0040x.de",
            "A+m%C3%BCller%40x.de",
            "a%20m%c3%9cller@x.de",
        ] {
            assert!(pattern.is_match(form.as_bytes()), "{form}");
        }
        assert!(!pattern.is_match("A muller@x.de".as_bytes()));
    }
}
