//! Connects to a local process's port only while that instance holds it.
//!
//! Any program of this machine can take a loopback port before the instance binds it, or after it
//! lets go. So the listening socket is traced to the instance once, and a new connection is used only
//! if that same socket is still there after it has been made.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use leat_platform::unblock;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use super::sockets::{self, Family, Holding};

pub(crate) struct Listener {
    pub address: SocketAddr,
    /// This token is cancelled once another program has been found on the port.
    pub taken: CancellationToken,
    holder: Family,
    known: Mutex<Option<Arc<Known>>>,
    /// This lock is held while the socket's owner is looked up, so that many connections share one
    /// search.
    tracing: tokio::sync::Mutex<()>,
}

struct Known {
    /// The inodes of the listening sockets.
    sockets: Vec<u64>,
    /// The path under `/proc` of a descriptor for the first socket. It is much quicker to read than
    /// the table of all sockets.
    descriptor: Option<PathBuf>,
}

impl Listener {
    pub fn new(address: SocketAddr, holder: Family) -> Arc<Self> {
        let (taken, known, tracing) = Default::default();
        Arc::new(Self { address, taken, holder, known, tracing })
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        for _ in 0..2 {
            let stream = TcpStream::connect(self.address).await?;
            if self.is_unchanged().await {
                return Ok(stream);
            }
            drop(stream);
            self.trace().await?;
        }
        Err(io::Error::other("its listening socket keeps changing"))
    }

    /// Finds out whether the instance holds the port now.
    async fn trace(&self) -> io::Result<()> {
        let _alone = self.tracing.lock().await;
        if self.is_unchanged().await {
            return Ok(());
        }
        let sockets = self.sockets().await?;
        let descriptor = self.find_descriptor(self.holder, &sockets).await?;
        *self.known.lock() = Some(Arc::new(Known { sockets, descriptor }));
        Ok(())
    }

    async fn find_descriptor(
        &self,
        family: Family,
        sockets: &[u64],
    ) -> io::Result<Option<PathBuf>> {
        let mut first = None;
        for &socket in sockets {
            // A search can miss a socket that a process is just handing to its child.
            let search = move || match family.holds(socket) {
                Holding::No => family.holds(socket),
                found => found,
            };
            match unblock(search).await.map_err(io::Error::other)? {
                Holding::Yes(descriptor) => first.get_or_insert(Some(descriptor)),
                Holding::Unknown => first.get_or_insert(None),
                Holding::No if self.sockets().await?.contains(&socket) => {
                    self.taken.cancel();
                    return Err(io::Error::other(self.taken_message()));
                }
                Holding::No => return Err(io::ErrorKind::ConnectionRefused.into()),
            };
        }
        first.ok_or_else(|| io::ErrorKind::ConnectionRefused.into())
    }

    /// The error message for a port that is [taken](Self::taken).
    pub fn taken_message(&self) -> String {
        format!("another program holds its port {}, and is sent nothing", self.address.port())
    }

    async fn is_unchanged(&self) -> bool {
        let Some(known) = self.known.lock().clone() else { return false };
        match &known.descriptor {
            // This call does not block, since the kernel answers it from memory.
            Some(descriptor) => sockets::socket_at(descriptor) == known.sockets.first().copied(),
            None => self.sockets().await.is_ok_and(|now| now == known.sockets),
        }
    }

    async fn sockets(&self) -> io::Result<Vec<u64>> {
        let port = self.address.port();
        let found = unblock(move || sockets::listeners(port)).await.map_err(io::Error::other)?;
        found.map_err(|cause| io::Error::other(format!("cannot read /proc/net/tcp: {cause}")))
    }
}
