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
    /// For a double that is taken and a direction, another up to which all are taken.
    taken_until: HashMap<(u64, i64), u64>,
}

impl Numbers {
    /// Takes the long integers in an expression, so that they equal the same ones in the input. Returns the
    /// text with their doubles in their places.
    pub fn read_source(&mut self, source: &str) -> String {
        let is_break = |c: char| !c.is_ascii_alphanumeric() && c != '.';
        let mut respelled = String::new();
        for piece in source.split_inclusive(is_break) {
            let word = piece.trim_end_matches(is_break);
            if word.len() > EXACT_DIGITS
                && !word.starts_with('0')
                && word.bytes().all(|byte| byte.is_ascii_digit())
            {
                self.read(&format!("-{word}"));
                respelled += &self.read(word).to_string();
                respelled += &piece[word.len()..];
            } else {
                respelled += piece;
            }
        }
        respelled
    }

    /// Returns the double that stands for a JSON number.
    pub fn read(&mut self, text: &str) -> f64 {
        let nearest = text.parse().unwrap_or(0.0_f64).clamp(f64::MIN, f64::MAX);
        // A small integer is always written plainly. Otherwise a `1.0` in the input would change how
        // a count of 1 is written.
        let is_whole = nearest.fract() == 0.0 && nearest.abs() < FIRST_GAP;
        if is_whole && (nearest == 0.0 || !has_long_fraction(text)) {
            return nearest;
        }
        if let Some(bits) = self.given.get(text) {
            return f64::from_bits(*bits);
        }
        let mut bits = nearest.to_bits();
        match self.spellings.get(&bits) {
            // It stays on its own side of the integer, so that it still compares and rounds rightly.
            _ if is_whole => {
                let is_beyond =
                    text.split('.').next().and_then(|whole| whole.parse().ok()) == Some(nearest);
                let step = if is_beyond { 1 } else { -1 };
                bits = self.next_free(bits.wrapping_add_signed(step), step);
            }
            Some(other)
                if nearest.abs() < FIRST_GAP
                    && !has_long_fraction(other)
                    && !has_long_fraction(text) =>
            {
                return nearest;
            }
            Some(_) => bits = self.next_free(bits, -1),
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

    /// A `step` of 1 leads away from zero, and one of -1 toward it.
    fn next_free(&mut self, mut bits: u64, step: i64) -> u64 {
        let mut passed = Vec::new();
        while self.spellings.contains_key(&bits) {
            passed.push((bits, step));
            bits = self
                .taken_until
                .get(&(bits, step))
                .copied()
                .unwrap_or(bits.wrapping_add_signed(step));
        }
        self.taken_until.extend(passed.into_iter().map(|taken| (taken, bits)));
        bits
    }
}

/// Whether the number has a fraction, and more significant digits than a double is sure to hold.
fn has_long_fraction(text: &str) -> bool {
    let digits = text.split(['e', 'E']).next().unwrap_or(text).trim_end_matches('0');
    let significant = digits.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit);
    digits.contains('.') && !digits.ends_with('.') && significant.count() > EXACT_DIGITS
}
