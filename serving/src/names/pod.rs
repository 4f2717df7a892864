//! Serves the sockets at which an instance's containers reach Leat.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use leat_platform::unblock;
use rustix::net::sockopt::ip_original_dst;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::directory::{Directory, Names, Place};
use super::dns::{self, Addresses, MAX_PACKET_BYTES};
use crate::network::{NAME_SERVER, PodSockets};

/// Further connections and questions wait in the kernel's queues.
const MAX_CONNECTIONS: usize = 1024;
const MAX_QUESTIONS: usize = 32;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// `sink` is a listener in the instance's network, with the `host:port` that it leads to. The future never
/// completes, and dropping it closes the connections.
pub(crate) async fn serve_pod(
    names: Arc<Names>,
    sockets: PodSockets,
    sink: Option<(TcpListener, String)>,
) {
    let (directory, addresses) = (names.directory().await, Addresses::default());
    let upstreams = unblock(dns::upstreams).await.unwrap_or_default();
    let answering = join_all(
        (0..MAX_QUESTIONS).map(|_| answer(&sockets.name_server, &addresses, directory, &upstreams)),
    );
    let place_of = |stream: &TcpStream| match ip_original_dst(stream).ok()? {
        // A long answer is asked for again over TCP.
        to if *to.ip() == NAME_SERVER => Some(Place::Elsewhere(upstreams.first()?.to_string())),
        to => directory.find(&addresses.name_at(*to.ip())?, Some(to.port())),
    };
    let to_sink = sink
        .as_ref()
        .map(|(listener, to)| accept(listener, &names, |_| Some(Place::Elsewhere(to.clone()))));
    tokio::join!(
        answering,
        accept(&sockets.redirected, &names, place_of),
        OptionFuture::from(to_sink)
    );
}

async fn answer(
    socket: &UdpSocket,
    addresses: &Addresses,
    directory: &dyn Directory,
    upstreams: &[SocketAddr],
) {
    let mut query = Vec::with_capacity(MAX_PACKET_BYTES);
    loop {
        query.clear();
        let Ok((_, asker)) = socket.recv_buf_from(&mut query).await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let answer = match addresses.answer(&query, directory) {
            None => dns::pass_on(&query, upstreams).await,
            answer => answer,
        };
        if let Some(answer) = answer {
            let _ = socket.send_to(&answer, asker).await;
        }
    }
}

async fn accept(
    listener: &TcpListener,
    names: &Arc<Names>,
    place_of: impl Fn(&TcpStream) -> Option<Place>,
) {
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = open.join_next() => {}
            accepted = listener.accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => if let Some(place) = place_of(&stream) {
                    let (names, _) = (names.clone(), stream.set_nodelay(true));
                    open.spawn(async move { names.directory().await.connect(place, Box::new(stream)).await });
                },
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}
