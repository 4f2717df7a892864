//! `leat relay`, which runs in an instance's first container. It sends the server the socket of the name
//! server, the listener for cluster addresses, and then a new TCP socket for each byte that it gets.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType, sendmsg,
    socket,
};

use super::firewall::{self, NAME_SERVER};

/// The path at which the relay's container has the folder that it shares with the server.
pub(crate) const RELAY_FOLDER: &str = "/.leat/shared";
pub(super) const SOCKET: &str = "socket";
/// Service meshes use this port for the same purpose, so programs leave it free.
const REDIRECT_PORT: u16 = 15001;

/// Runs the relay until the server goes.
pub fn relay() -> io::Result<()> {
    let mut server = UnixStream::connect(Path::new(RELAY_FOLDER).join(SOCKET))?;
    let failure =
        firewall::install(REDIRECT_PORT).err().map(|error| error.raw_os_error().unwrap_or(-1));
    send(&server, UdpSocket::bind((NAME_SERVER, 53))?, 0)?;
    send(
        &server,
        TcpListener::bind((Ipv4Addr::LOCALHOST, REDIRECT_PORT))?,
        failure.unwrap_or(0) as u8,
    )?;
    while server.read(&mut [0])? > 0 {
        send(&server, socket(AddressFamily::INET, SocketType::STREAM, None)?, 0)?;
    }
    Ok(())
}

/// `code` is the number of an error that goes with the socket, or zero.
fn send(server: &UnixStream, socket: impl AsFd, code: u8) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    let (mut space, sockets) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [socket.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(server, &[IoSlice::new(&[code])], &mut control, SendFlags::empty())?;
    Ok(())
}

/// Deletes all that is in the relay's folder, for a server that may not do that itself.
pub fn empty_relay_folder() -> io::Result<()> {
    Path::new(RELAY_FOLDER).read_dir()?.try_for_each(|entry| std::fs::remove_dir_all(entry?.path()))
}
