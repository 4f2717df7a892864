//! `$distinct` in linear time.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use jsonata_core::functions::array::values_equal;
use jsonata_core::value::{JValue, with_stack};

pub(crate) fn distinct(items: &[JValue]) -> Vec<JValue> {
    let mut seen = HashSet::new();
    // A function equals nothing, not even itself.
    let is_new = |item: &&JValue| {
        !values_equal(item, item) || seen.insert(Key(digest(item), (*item).clone()))
    };
    items.iter().filter(is_new).cloned().collect()
}

/// A value with its digest.
struct Key(u64, JValue);

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 && values_equal(&self.1, &other.1)
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// Equal values have the same digest, whatever the order of their members and the sign of a zero.
fn digest(value: &JValue) -> u64 {
    with_stack(|| match value {
        JValue::Bool(flag) => hash_of(flag),
        JValue::Number(number) => hash_of((number + 0.0).to_bits()),
        JValue::String(text) => hash_of(text),
        JValue::Array(items) => items.iter().fold(1, |all, item| hash_of((all, digest(item)))),
        JValue::Object(members) => {
            members.iter().fold(2, |all, (name, member)| all ^ hash_of((name, digest(member))))
        }
        _ => 0,
    })
}

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
