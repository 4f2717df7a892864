//! Lets a number keep its digits, although JSONata has only doubles. Each number that a double cannot
//! spell gets a double to itself, the nearest that is free, and is written back as it came.

use std::collections::HashMap;

/// A double holds any number with this many digits.
const EXACT_DIGITS: usize = 15;
/// From here on, doubles no longer hold every integer.
const FIRST_GAP: f64 = (1_u64 << 53) as f64;

/// The doubles are known by their bits.
#[derive(Debug, Clone, Default)]
pub(crate) struct Numbers {
    spellings: HashMap<u64, Box<str>>,
    given: HashMap<Box<str>, u64>,
    /// For a double that is taken, one nearer to zero up to which all are taken.
    taken_until: HashMap<u64, u64>,
}

impl Numbers {
    /// Starts with the long integers in an expression, so that they equal the same ones in the input.
    pub fn in_source(source: &str) -> Self {
        let mut numbers = Self::default();
        let words = source.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        for word in words.filter(|word| is_long(word) && !word.starts_with('0')) {
            if word.bytes().all(|byte| byte.is_ascii_digit()) {
                numbers.read(word);
            }
        }
        numbers
    }

    /// Returns the double that stands for a JSON number.
    pub fn read(&mut self, text: &str) -> f64 {
        let nearest = text.parse().unwrap_or(0.0_f64).clamp(f64::MIN, f64::MAX);
        // A small integer is always written plainly. Otherwise a `1.0` in the input would change how
        // a count of 1 is written.
        if nearest.fract() == 0.0 && nearest.abs() < FIRST_GAP {
            return nearest;
        }
        if let Some(bits) = self.given.get(text) {
            return f64::from_bits(*bits);
        }
        let mut bits = nearest.to_bits();
        match self.spellings.get(&bits) {
            Some(other) if nearest.abs() < FIRST_GAP && !(is_long(other) && is_long(text)) => {
                return nearest;
            }
            Some(_) => bits = self.free_below(bits),
            None => {}
        }
        self.spellings.insert(bits, text.into());
        self.given.insert(text.into(), bits);
        f64::from_bits(bits)
    }

    pub fn spelling(&self, number: f64) -> Option<&str> {
        self.spellings.get(&number.to_bits()).map(AsRef::as_ref)
    }

    /// Returns the digits of an integer that is too large for a double.
    pub fn long_integer(&self, number: f64) -> Option<&str> {
        self.spelling(number).filter(|_| number.abs() >= FIRST_GAP)
    }

    fn free_below(&mut self, mut bits: u64) -> u64 {
        let mut passed = Vec::new();
        while self.spellings.contains_key(&bits) {
            passed.push(bits);
            bits = self.taken_until.get(&bits).copied().unwrap_or(bits.wrapping_sub(1));
        }
        self.taken_until.extend(passed.into_iter().map(|taken| (taken, bits)));
        bits
    }
}

fn is_long(text: &str) -> bool {
    text.bytes().filter(u8::is_ascii_digit).count() > EXACT_DIGITS
}
