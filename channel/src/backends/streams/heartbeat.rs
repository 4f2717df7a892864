//! Shows the other members that this one is alive, and removes those that have fallen silent. A
//! member that is alone writes nothing.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::operation::{Member, Operation};
use super::replica::Replica;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(1500);
const SILENCE: Duration = Duration::from_secs(8);
/// A dead member's partitions have moved within this time.
pub(super) const TAKEOVER_TIME: Duration = Duration::from_secs(13);

pub(super) async fn keep_beating(replica: &Replica) {
    // Each other member has the number of its last batch, and when that was first seen.
    let mut heard: HashMap<Member, (u64, Instant)> = HashMap::new();
    loop {
        sleep(CHECK_INTERVAL).await;
        let mut others = replica.view().state.members.clone();
        others.remove(&replica.member);
        heard.retain(|member, (sequence, _)| others.get(member) == Some(sequence));
        for (member, sequence) in others {
            heard.entry(member).or_insert((sequence, Instant::now()));
        }
        let is_due = replica.last_write.lock().elapsed() > HEARTBEAT_INTERVAL;
        if !heard.is_empty() && is_due && replica.catch_up().await.is_err() {
            // The others cannot write either while the server is away, so that time does not count.
            heard.clear();
        }
        // Silence counts only up to this member's last write, since it has read all before that.
        let now = *replica.last_write.lock();
        for (member, (sequence, since)) in &heard {
            if now.saturating_duration_since(*since) > SILENCE {
                let expire = Operation::Expire { member: member.clone(), sequence: *sequence };
                if replica.submit(&[expire]).await == Ok(true) {
                    tracing::info!(
                        stream = replica.stream.name(),
                        member,
                        "a silent replica's partitions have moved"
                    );
                }
            }
        }
    }
}
