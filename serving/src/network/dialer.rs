use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::net::TcpStream;

use super::{Listener, PodNetwork};

/// Opens connections to one port.
#[derive(Clone)]
pub(crate) enum Dialer {
    /// A port on this machine, whoever holds it. Only probes and hooks use this, since they carry no
    /// user's data.
    Unchecked(u16),
    Traced(Arc<Listener>),
    Pod(Arc<PodNetwork>, u16),
}

impl Dialer {
    pub async fn connect(&self) -> io::Result<TcpStream> {
        match self {
            Self::Unchecked(port) => TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).await,
            Self::Traced(listener) => listener.connect().await,
            Self::Pod(network, port) => {
                network.socket().await?.connect((Ipv4Addr::LOCALHOST, *port).into()).await
            }
        }
    }
}
