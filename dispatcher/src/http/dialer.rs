//! Opens TCP connections to one host, at whichever of its addresses answers first.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use leat_platform::descriptors;
use leat_platform::http_client::ClientStream;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::{AddressRule, SendError};

/// A burst of new connections shares one look-up, which occupies a blocking thread.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);
/// How long an address has before the next is tried beside it, as RFC 8305 recommends.
const HEAD_START: Duration = Duration::from_millis(250);

type Lookup = Result<Vec<SocketAddr>, String>;

#[derive(Debug)]
pub(super) struct Dialer {
    pub host: String,
    port: u16,
    rule: Option<Arc<AddressRule>>,
    last_lookup: Mutex<Option<(Instant, Lookup)>>,
}

impl Dialer {
    pub fn new(host: &str, port: u16, rule: Option<Arc<AddressRule>>) -> Self {
        Self {
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            rule,
            last_lookup: Mutex::default(),
        }
    }

    /// Returns the host's addresses, without those that the rule forbids.
    pub async fn addresses(&self) -> Result<Vec<SocketAddr>, SendError> {
        // The check is repeated after the look-up, however that ends. Others may have taken the last
        // descriptors meanwhile, and a look-up without one reports only that the name is unknown.
        check_descriptors()?;
        let addresses = self.look_up().await;
        check_descriptors()?;
        let (mut addresses, mut refusal) =
            (addresses.map_err(|cause| self.unknown_host(&cause))?, None);
        if let Some(rule) = &self.rule {
            addresses
                .retain(|address| rule.check(*address).map_err(|why| refusal = Some(why)).is_ok());
        }
        refusal
            .filter(|_| addresses.is_empty())
            .map_or(Ok(addresses), |why| Err(SendError::Unavailable(why)))
    }

    pub async fn dial(&self) -> Result<ClientStream, SendError> {
        first_to_answer(self.addresses().await?).await.and_then(ClientStream::new).map_err(
            |cause| match descriptors::is_shortage(&cause) {
                true => SendError::Unavailable(format!("cannot connect: {cause}")),
                false => SendError::connecting(&cause),
            },
        )
    }

    async fn look_up(&self) -> Lookup {
        let mut last = self.last_lookup.lock().await;
        if let Some((_, lookup)) = last.as_ref().filter(|(at, _)| at.elapsed() < LOOKUP_LIFETIME) {
            return lookup.clone();
        }
        let found = lookup_host((self.host.as_str(), self.port)).await;
        let lookup = found.map(Iterator::collect).map_err(|error| error.to_string());
        last.insert((Instant::now(), lookup)).1.clone()
    }

    fn unknown_host(&self, cause: &str) -> SendError {
        let host = &self.host;
        match host.trim_end_matches('.').trim_end_matches(".cluster.local").strip_suffix(".svc") {
            Some(service) => SendError::Unavailable(format!(
                "DNS does not know the cluster name {host}; give it an address with \
                 --resolve {service}=http://HOST:PORT"
            )),
            None => SendError::Failed(format!("cannot resolve {host}: {cause}")),
        }
    }
}

fn check_descriptors() -> Result<(), SendError> {
    if descriptors::are_short() {
        let why = "Leat is short of file descriptors; raise `ulimit -n`";
        return Err(SendError::Unavailable(why.into()));
    }
    Ok(())
}

/// hyper-util's connector does this only between IPv6 and IPv4, and within each waits for one
/// address to time out before it tries the next.
async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (mut untried, mut attempts) = (alternating(addresses).into_iter(), FuturesUnordered::new());
    let mut first_error = None;
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        tokio::select! {
            ended = attempts.next() => match ended {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => drop(first_error.get_or_insert(error)),
                None => return Err(first_error.unwrap_or(ErrorKind::NotFound.into())),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

/// Has IPv6 and IPv4 take turns, so that a broken family delays the other only once.
fn alternating(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut turns = [0, 0];
    addresses.sort_by_cached_key(|address| {
        let turn = &mut turns[usize::from(address.is_ipv6())];
        *turn += 1;
        *turn
    });
    addresses
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn an_address_that_drops_packets_does_not_keep_the_next_from_being_tried() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (full, working) =
            (socket.listen(0).unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let addresses = vec![full.local_addr().unwrap(), working.local_addr().unwrap()];
        // The kernel drops every further SYN once the queue of a listener is full.
        let mut queued = Vec::new();
        while let Ok(stream) = timeout(HEAD_START, TcpStream::connect(addresses[0])).await {
            queued.push(stream);
        }
        let stream = first_to_answer(addresses.clone()).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), addresses[1]);
    }
}
