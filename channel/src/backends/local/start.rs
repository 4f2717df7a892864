use crate::{EventStore, LogError, Offset, Position, Start};

impl Start {
    /// Resolves the start in a log of one partition. `None` means its end.
    pub(super) async fn offset_in(
        &self,
        log: &impl EventStore,
    ) -> Result<Option<Offset>, LogError> {
        let first = |positions: &[Position]| positions.first().map(|position| position.offset);
        Ok(match self {
            Self::End => None,
            Self::Time(time) => first(&log.positions_at(*time).await?),
            Self::At(positions) => first(positions),
        })
    }
}
