use std::time::Duration;

const LONGEST_NAME: usize = 180;

/// The streams of a channel, whatever its server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    name: String,
    /// How many partitions a new channel gets. An existing one keeps its own number.
    pub partitions: u32,
    /// A lease has a state, and no events.
    pub holds_events: bool,
    pub dedup_window: Option<Duration>,
    /// Leat trims no event before this time.
    pub least_retention: Duration,
}

impl Layout {
    /// A name that has to change gets a checksum of the original, so that names do not collide.
    pub fn new(name: &str, partitions: u32) -> Self {
        let is_legal = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        let legal = name.chars().map(|c| if is_legal(c) { c } else { '-' });
        let mut legal: String = legal.take(LONGEST_NAME).collect();
        if legal != name {
            legal += &format!("-{:08x}", crc32fast::hash(name.as_bytes()));
        }
        Self {
            name: legal,
            partitions,
            holds_events: true,
            dedup_window: None,
            least_retention: Duration::ZERO,
        }
    }

    pub fn of_lease(name: &str) -> Self {
        Self { holds_events: false, ..Self::new(&format!("leases.{name}"), 1) }
    }

    /// The middle of each stream's name. It has only letters, digits, dots and hyphens.
    pub fn name(&self) -> &str {
        &self.name
    }
}
