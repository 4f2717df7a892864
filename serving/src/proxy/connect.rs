use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{Connection, Endpoint};
use crate::workload::{Caller, Permit, Refusal};
use crate::{Split, Workload};

/// An instance that has died refuses connections for a moment before that is noticed.
const CONNECT_TRIES: usize = 50;
const CONNECT_PAUSE: Duration = Duration::from_millis(20);

/// Leases a request slot on an instance, and connects to that instance.
pub(crate) async fn reach(
    split: &Split,
    first: &Arc<Workload>,
    caller: Caller,
) -> Result<(Permit, Arc<Endpoint>, Connection), Refusal> {
    let mut tries = 1..CONNECT_TRIES;
    loop {
        let (mut permit, upstream) = split.permit(first, caller).await?;
        let connect = async {
            let endpoint = upstream.endpoint(split.port)?;
            endpoint.connection().await.map(|connection| (endpoint.clone(), connection))
        };
        match connect.await {
            Ok((endpoint, connection)) => return Ok((permit, endpoint, connection)),
            Err(cause) if tries.next().is_none() => {
                permit.failed = Some(true);
                return Err(Refusal::Failed(
                    format!("cannot connect to {}: {cause}", first.label()).into(),
                ));
            }
            Err(_) => drop(permit),
        }
        Box::pin(sleep(CONNECT_PAUSE)).await;
    }
}
