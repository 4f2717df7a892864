use axum::http::HeaderMap;
use leat_platform::tokens::bearer;

use super::{EventReader, Problem};
use crate::DataPlane;
use crate::access::{Claim, Guard, Pass};

#[derive(Debug)]
pub struct Ingress {
    pub(super) plane: DataPlane,
    pub(super) reader: EventReader,
}

impl Ingress {
    pub fn new(plane: DataPlane, max_body_bytes: usize) -> Self {
        Self { plane, reader: EventReader::new(max_body_bytes) }
    }

    pub(super) async fn admit<'a>(
        &self,
        guard: Option<&'a Guard>,
        headers: &HeaderMap,
    ) -> Result<Option<Pass<'a>>, Problem> {
        let Some(guard) = guard else { return Ok(None) };
        guard
            .admit(
                Claim { token: bearer(headers), insider: None, is_draining: false },
                &self.plane.issuers,
            )
            .await
            .map(Some)
    }
}
