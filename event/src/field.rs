//! Attributes and trace headers, packed into one buffer so that an event costs two allocations.
//!
//! Each field is `form: u8, name length: u8, value length: u16 LE, name, value`. Where the form has
//! its highest bit set, the value's length is a u32. This layout is part of the stored format.

use crate::{Value, percent};

/// The bit that marks a u32 length. Escaping can take a value that is within the limits past 64
/// KiB.
const LONG: u8 = 0x80;

/// How a field's bytes are to be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Form {
    /// An attribute exactly as it stood in an HTTP header.
    Header = 0,
    Text = 1,
    Boolean = 2,
    Integer = 3,
    /// A request header that travels with the event, and is not an attribute.
    Context = 4,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Field<'a> {
    pub form: Form,
    pub name: &'a [u8],
    pub bytes: &'a [u8],
}

impl<'a> Field<'a> {
    pub fn is_attribute(&self, name: &str) -> bool {
        self.name == name.as_bytes() && self.form != Form::Context
    }

    /// URIs and media types have their own escaping, which is never added to or undone.
    pub fn is_verbatim(&self) -> bool {
        matches!(self.name, b"source" | b"dataschema" | b"schemaurl" | b"datacontenttype")
    }

    pub fn name(&self) -> &'a str {
        str::from_utf8(self.name).unwrap_or_default()
    }

    pub fn value(&self) -> Value<'a> {
        let text = percent::to_text(self.bytes);
        match self.form {
            Form::Header if !self.is_verbatim() => {
                Value::String(percent::decode(percent::unquote(text)))
            }
            Form::Header => Value::String(percent::unquote(text)),
            Form::Boolean => Value::Boolean(text == "true"),
            Form::Integer => Value::Integer(text.parse().unwrap_or_default()),
            Form::Text | Form::Context => Value::String(text),
        }
    }

    /// Callers check the limits first; whatever still does not fit the layout is cut.
    pub fn write(&self, out: &mut Vec<u8>) {
        let name_len = u8::try_from(self.name.len()).unwrap_or(u8::MAX);
        let value_len = u32::try_from(self.bytes.len()).unwrap_or(u32::MAX);
        match value_len.to_le_bytes() {
            [low, high, 0, 0] => out.extend_from_slice(&[self.form as u8, name_len, low, high]),
            long => out.extend([self.form as u8 | LONG, name_len].into_iter().chain(long)),
        }
        out.extend_from_slice(&self.name[..usize::from(name_len)]);
        out.extend_from_slice(&self.bytes[..value_len as usize]);
    }
}

/// Walks a packed buffer, and stops early if it is malformed.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    fn next(&mut self) -> Option<Field<'a>> {
        let (&[form, name_len, low, high], rest) = self.0.split_first_chunk()?;
        let (&[higher, highest], rest) =
            if form & LONG == 0 { (&[0; 2], rest) } else { rest.split_first_chunk()? };
        let value_len = u32::from_le_bytes([low, high, higher, highest]);
        let form = *[Form::Header, Form::Text, Form::Boolean, Form::Integer, Form::Context]
            .get(usize::from(form & !LONG))?;
        let (name, rest) = rest.split_at_checked(usize::from(name_len))?;
        let (bytes, rest) = rest.split_at_checked(value_len as usize)?;
        self.0 = rest;
        Some(Field { form, name, bytes })
    }
}
