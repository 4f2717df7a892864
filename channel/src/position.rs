//! Where a record lies in a log. [`Partition`] and [`Offset`] serialise and print as bare numbers,
//! which the stored formats and the messages rely on.

use std::fmt;
use std::num::ParseIntError;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Position {
    pub partition: Partition,
    pub offset: Offset,
}

/// Identifies one of a log's partitions. What the number means is up to the backend.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Partition(u32);

impl Partition {
    /// Every log has this partition, and a local log has no other.
    pub const FIRST: Self = Self(0);

    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

/// A place in a partition. Offsets grow within a partition, and may have gaps.
///
/// Adding or subtracting a count gives another offset, and subtracting an earlier offset gives the
/// distance between the two. Counts and distances are plain `u64`s.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Offset(u64);

impl Offset {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    pub const fn get(self) -> u64 {
        self.0
    }

    pub fn checked_add(self, count: u64) -> Option<Self> {
        self.0.checked_add(count).map(Self)
    }

    pub fn checked_sub(self, count: u64) -> Option<Self> {
        self.0.checked_sub(count).map(Self)
    }

    pub fn saturating_add(self, count: u64) -> Self {
        Self(self.0.saturating_add(count))
    }

    /// How far this offset lies beyond `start`, or zero if it does not.
    pub fn saturating_distance_from(self, start: Self) -> u64 {
        self.0.saturating_sub(start.0)
    }

    /// The offset halfway to `other`, rounded down.
    pub fn midpoint(self, other: Self) -> Self {
        Self(self.0.midpoint(other.0))
    }
}

impl Add<u64> for Offset {
    type Output = Self;

    fn add(self, count: u64) -> Self {
        Self(self.0 + count)
    }
}

impl AddAssign<u64> for Offset {
    fn add_assign(&mut self, count: u64) {
        self.0 += count;
    }
}

impl Sub<u64> for Offset {
    type Output = Self;

    fn sub(self, count: u64) -> Self {
        Self(self.0 - count)
    }
}

impl Sub for Offset {
    type Output = u64;

    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

impl FromStr for Offset {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn offsets_and_partitions_are_stored_and_printed_as_bare_numbers() {
        let (partition, offset) = (Partition::new(3), Offset::new(42));
        // Segment files are named with this padding.
        assert_eq!(format!("{offset:020}"), "00000000000000000042");
        assert_eq!("00000000000000000042".parse(), Ok(offset));
        assert_eq!(format!("{partition} {partition:?} {offset} {offset:?}"), "3 3 42 42");

        let map = BTreeMap::from([(partition, Offset::MAX)]);
        let stored = r#"{"3":18446744073709551615}"#;
        assert_eq!(serde_json::json!(map).to_string(), stored);
        assert_eq!(serde_json::from_str::<BTreeMap<Partition, Offset>>(stored).unwrap(), map);
    }

    #[test]
    fn the_distance_from_a_later_offset_saturates_at_zero() {
        let (early, late) = (Offset::new(4), Offset::new(7));
        assert_eq!((late - early, late.saturating_distance_from(early)), (3, 3));
        assert_eq!(early.saturating_distance_from(late), 0);
    }
}
