use std::sync::Arc;

use jiff::Timestamp;

use crate::Position;

/// Names a subscriber within its channel, such as `trigger/orders`.
pub type SubscriberId = Arc<str>;

/// Identifies a subscriber, and says how it starts if it is new.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SubscriberSpec {
    pub id: SubscriberId,
    /// The name that all processes use for this subscriber on a shared log: Kafka's consumer group.
    pub group: String,
    /// Where a new subscriber starts. One that the log already knows resumes where it was.
    pub start: Start,
    /// The [filter history](crate::SubscriberStore::save_filter_history) that a new subscriber starts with. It is
    /// stored with the start position, since the subscriber cannot save one before it is given a
    /// partition.
    pub filter_history: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum Start {
    #[default]
    End,
    /// The subscriber starts with the retained events that were stored from this time on.
    Time(Timestamp),
    /// The subscriber starts at these positions, and at the end of any partition that they leave
    /// out.
    At(Arc<[Position]>),
}

impl SubscriberSpec {
    pub fn in_group(id: &str, group: String) -> Self {
        Self { id: id.into(), group, start: Start::End, filter_history: None }
    }
}

impl From<&str> for SubscriberSpec {
    fn from(id: &str) -> Self {
        Self::in_group(id, id.to_owned())
    }
}
