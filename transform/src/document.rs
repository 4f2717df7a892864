//! Reads JSON into the evaluator's values, and writes results. What was only passed through is written
//! as it came.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::IndexMap;
use jsonata_core::value::{JValue, with_stack};
use serde_json::value::RawValue;

use crate::budget::{MEMORY_BYTES, out_of_memory};
use crate::numbers::Numbers;

const MAX_DEPTH: usize = 100;

pub(crate) struct Document {
    pub root: JValue,
    text: String,
    /// Where each object and array of the input lies in `text`, by its address. `root` keeps them all
    /// alive, and the evaluator copies one before it changes it.
    spans: HashMap<usize, std::ops::Range<usize>>,
    pub numbers: Numbers,
    /// Whether the input has an integer that is too large for a double.
    pub has_long_integer: bool,
}

impl Document {
    pub fn read(text: String, numbers: Numbers) -> Result<Self, String> {
        let mut document = Self {
            root: JValue::Undefined,
            text: String::new(),
            spans: HashMap::new(),
            numbers,
            has_long_integer: false,
        };
        let whole = serde_json::from_str(&text).map_err(not_json)?;
        document.root = document.value_of(whole, &text, 0)?;
        Ok(Self { text, ..document })
    }

    fn value_of(&mut self, raw: &RawValue, whole: &str, depth: usize) -> Result<JValue, String> {
        let json = raw.get();
        let value = match json.as_bytes().first() {
            _ if depth > MAX_DEPTH => {
                return Err(format!("the input passes the limit of {MAX_DEPTH} levels"));
            }
            Some(b'{') => {
                let members: IndexMap<String, &RawValue> =
                    serde_json::from_str(json).map_err(not_json)?;
                let member = |(name, raw)| Ok((name, self.value_of(raw, whole, depth + 1)?));
                JValue::object(members.into_iter().map(member).collect::<Result<_, String>>()?)
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(json).map_err(not_json)?;
                let items = items.into_iter().map(|raw| self.value_of(raw, whole, depth + 1));
                JValue::array(items.collect::<Result<_, _>>()?)
            }
            Some(b'-' | b'0'..=b'9') => {
                let number = self.numbers.read(json);
                self.has_long_integer |= self.numbers.long_integer(number).is_some();
                JValue::Number(number)
            }
            _ => serde_json::from_str(json).map_err(not_json)?,
        };
        let start = json.as_ptr().addr() - whole.as_ptr().addr();
        self.spans.extend(address_of(&value).map(|address| (address, start..start + json.len())));
        Ok(value)
    }

    pub fn write(&self, value: &JValue) -> Result<String, String> {
        let mut out = String::new();
        self.write_into(&mut out, value, 0).map(|()| out)
    }

    /// A small value may hold one large value many times over, so the size is checked all along.
    fn write_into(&self, out: &mut String, value: &JValue, depth: usize) -> Result<(), String> {
        let span = address_of(value).and_then(|address| self.spans.get(&address));
        match value {
            _ if out.len() > MEMORY_BYTES / 2 => return Err(out_of_memory()),
            _ if depth > 10 * MAX_DEPTH => return Err("a value is nested too deeply".into()),
            _ if let Some(span) = span => *out += &self.text[span.clone()],
            JValue::Number(number) if let Some(text) = self.numbers.spelling(*number) => {
                *out += text
            }
            JValue::Array(items) => {
                out.push('[');
                for (index, item) in items.iter().enumerate() {
                    *out += if index > 0 { "," } else { "" };
                    with_stack(|| self.write_into(out, item, depth + 1))?;
                }
                out.push(']');
            }
            JValue::Object(members) => {
                out.push('{');
                for (index, (name, member)) in
                    members.iter().filter(|(_, member)| !member.is_undefined()).enumerate()
                {
                    *out += if index > 0 { "," } else { "" };
                    *out += &serde_json::to_string(name).map_err(not_json)?;
                    out.push(':');
                    with_stack(|| self.write_into(out, member, depth + 1))?;
                }
                out.push('}');
            }
            scalar => *out += &scalar.to_json_string().map_err(not_json)?,
        }
        Ok(())
    }
}

fn address_of(value: &JValue) -> Option<usize> {
    match value {
        JValue::Object(members) => Some(Rc::as_ptr(members).addr()),
        JValue::Array(items) if !items.is_empty() => Some(items.as_ptr().addr()),
        _ => None,
    }
}

fn not_json(error: serde_json::Error) -> String {
    format!("the input is not JSON: {error}")
}
