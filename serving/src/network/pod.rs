//! The server's end of a relay.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpSocket, UdpSocket, UnixListener, UnixStream};
use tokio::sync::Mutex;

use super::relay::SOCKET;

/// Where a relay that is starting connects.
pub(crate) struct Door(UnixListener);

/// An instance's network.
pub(crate) struct PodNetwork(Mutex<UnixStream>);

/// The sockets at which an instance's programs reach Leat.
pub(crate) struct PodSockets {
    pub name_server: UdpSocket,
    /// Connections to all cluster addresses arrive here.
    pub redirected: TcpListener,
    /// Says why they do not, if the packet rules could not be installed.
    pub failure: Option<io::Error>,
}

impl Door {
    /// This blocks.
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        // A socket's path is limited to 107 bytes, and one in the data folder can be longer, so the
        // folder is named by its descriptor.
        let opened = File::open(folder)?;
        let path = format!("/proc/self/fd/{}/{SOCKET}", opened.as_raw_fd());
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(Self(listener))
    }

    pub async fn accept(self) -> io::Result<(Arc<PodNetwork>, PodSockets)> {
        let (relay, _) = self.0.accept().await?;
        let name_server = UdpSocket::from_std(receive(&relay).await?.0.into())?;
        let (redirected, code) = receive(&relay).await?;
        let failure = (code != 0).then(|| io::Error::from_raw_os_error(code.into()));
        let sockets = PodSockets {
            name_server,
            redirected: TcpListener::from_std(redirected.into())?,
            failure,
        };
        Ok((Arc::new(PodNetwork(Mutex::new(relay))), sockets))
    }
}

impl PodNetwork {
    pub async fn close(&self) {
        let _ = self.0.lock().await.shutdown().await;
    }

    /// Returns a new socket in this network. If the call is cancelled, its socket serves the next one.
    pub async fn socket(&self) -> io::Result<TcpSocket> {
        let mut relay = self.0.lock().await;
        relay.write_u8(0).await?;
        Ok(TcpSocket::from_std_stream(receive(&relay).await?.0.into()))
    }
}

async fn receive(relay: &UnixStream) -> io::Result<(OwnedFd, u8)> {
    let read = || {
        let (mut space, mut code) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(relay, &mut [IoSliceMut::new(&mut code)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        Ok((
            socket
                .ok_or_else(|| io::Error::other("the relay has ended, or descriptors are short"))?,
            code[0],
        ))
    };
    relay.async_io(Interest::READABLE, read).await
}
