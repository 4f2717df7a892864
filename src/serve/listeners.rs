//! The server's sockets, bound before anything else is touched.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::anyhow;
use leat_platform::tls::Identity;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket};

use super::Options;

const ACCEPT_BACKLOG: u32 = 4096;

pub struct Listeners {
    pub events: TcpListener,
    pub admin: TcpListener,
    pub api: TcpListener,
    /// The TLS configuration for `events`, and a plaintext listener for the programs that Leat
    /// runs.
    pub tls: Option<(Arc<ServerConfig>, TcpListener)>,
    pub certificates: Option<Arc<Identity>>,
}

impl Listeners {
    pub fn bind(options: &Options) -> anyhow::Result<Self> {
        let (mut tls, mut certificates) = (None, None);
        if let Some(files) = options.identity() {
            let identity = Arc::new(
                files
                    .load()
                    .map_err(|why| anyhow!("cannot use --tls-cert and --tls-key: {why}"))?,
            );
            tokio::spawn(files.follow(identity.clone()));
            certificates = Some(identity.clone());
            tls = Some((identity.config()?, bind((Ipv4Addr::LOCALHOST, 0).into(), "--listen")?));
        }
        Ok(Self {
            events: bind(options.addresses.listen, "--listen")?,
            admin: bind(options.admin_listen, "--admin-listen")?,
            api: bind(options.api_listen, "--api-listen")?,
            tls,
            certificates,
        })
    }
}

fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(ACCEPT_BACKLOG)
    };
    listen().map_err(|cause| anyhow!("cannot listen on {address}: {cause}; choose another {flag}"))
}
