//! Parses JSON straight into CEL's values, and only the parts that are asked for. Parsed values take
//! many times the size of their text.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use cel::common::types::{
    CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
};
use cel::common::value::Val;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// Which parts of a JSON value are wanted.
#[derive(Debug, Clone)]
pub(crate) enum Selection {
    Whole,
    Members(BTreeMap<String, Selection>),
}

impl Selection {
    pub const NOTHING: Self = Self::Members(BTreeMap::new());

    /// Selects the whole of the value at that path.
    pub fn of(path: &[&str]) -> Self {
        let within = |inner: Self, name: &&str| Self::Members([((*name).to_owned(), inner)].into());
        path.iter().rev().fold(Self::Whole, within)
    }

    pub fn add(&mut self, other: &Self) {
        match (&mut *self, other) {
            (Self::Whole, _) => {}
            (_, Self::Whole) => *self = Self::Whole,
            (Self::Members(own), Self::Members(others)) => {
                for (name, other) in others {
                    own.entry(name.clone()).or_insert(Self::NOTHING).add(other);
                }
            }
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Whole, _) => true,
            (_, Self::Whole) => false,
            (Self::Members(own), Self::Members(others)) => others
                .iter()
                .all(|(name, other)| own.get(name).is_some_and(|own| own.covers(other))),
        }
    }

    pub fn parse(&self, json: &[u8]) -> serde_json::Result<Box<dyn Val>> {
        let mut deserializer = serde_json::Deserializer::from_slice(json);
        let value = self.deserialize(&mut deserializer)?;
        deserializer.end().map(|()| value)
    }
}

impl<'de> DeserializeSeed<'de> for &Selection {
    type Value = Box<dyn Val>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &Selection {
    type Value = Box<dyn Val>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Box::new(CelNull))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self::Value, E> {
        Ok(Box::new(CelBool::from(flag)))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(Box::new(CelInt::from(number)))
    }

    /// A natural number is an `int` if it can be, since `+ 1` does not apply to a `uint`.
    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(match i64::try_from(number) {
            Ok(number) => Box::new(CelInt::from(number)),
            Err(_) => Box::new(CelUInt::from(number)),
        })
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self::Value, E> {
        Ok(Box::new(CelDouble::from(number)))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(Box::new(CelString::from(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        match self {
            Selection::Whole => {
                while let Some(item) = seq.next_element_seed(self)? {
                    items.push(item);
                }
            }
            // A list has no members, whatever its items are.
            Selection::Members(_) => while seq.next_element::<IgnoredAny>()?.is_some() {},
        }
        Ok(Box::new(CelList::from(items)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = HashMap::new();
        while let Some(name) = map.next_key::<String>()? {
            let wanted = match self {
                Selection::Whole => Some(self),
                Selection::Members(wanted) => wanted.get(&name),
            };
            match wanted {
                Some(wanted) => {
                    members.insert(CelMapKey::from(name), map.next_value_seed(wanted)?);
                }
                None => map.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(Box::new(CelMap::from(members)))
    }
}
