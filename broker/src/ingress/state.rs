use axum::http::{HeaderMap, HeaderValue};
use leat_platform::tokens::bearer;

use super::{EventReader, Problem};
use crate::DataPlane;
use crate::access::{Claim, Guard, Pass};

#[derive(Debug)]
pub struct Ingress {
    pub(super) plane: DataPlane,
    pub(super) reader: EventReader,
}

/// This extension marks the request of a program that has shown that Leat runs it, and in which namespace.
#[derive(Debug, Clone)]
pub struct Insider {
    pub identity: String,
    pub namespace: HeaderValue,
}

impl Ingress {
    pub fn new(plane: DataPlane, max_body_bytes: usize) -> Self {
        Self { plane, reader: EventReader::new(max_body_bytes) }
    }

    pub(super) async fn admit<'a>(
        &self,
        guard: Option<&'a Guard>,
        headers: &HeaderMap,
        insider: Option<&Insider>,
    ) -> Result<Option<Pass<'a>>, Problem> {
        let Some(guard) = guard else { return Ok(None) };
        let token = bearer(headers);
        let insider = insider
            .filter(|_| token.is_none())
            .map(|insider| (&*insider.identity, &insider.namespace));
        guard
            .admit(Claim { token, insider, is_draining: false }, &self.plane.issuers)
            .await
            .map(Some)
    }
}
