//! Lets a container reach one port on this machine's loopback, and keep a network of its own.
//!
//! ```text
//! program ─▶ 127.0.0.1 in its network ─▶ `leat relay` ─▶ Unix socket ─▶ server ─▶ sink
//! ```
//!
//! The relay runs in a container that starts first, and whose network the program joins, as in a pod.
//! A Unix socket crosses networks under every engine, rootless too, and no firewall stands in its way.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::scratch::make_folder;
use super::{Group, Launch};
use crate::program::RelayedPort;

/// The paths at which Leat's program and the socket's folder are mounted in the relay's container.
const PROGRAM_FOLDER: &str = "/.leat/program";
const SOCKET_FOLDER: &str = "/.leat/socket";
const SOCKET: &str = "sink";
/// The line that the relay prints once the program may start.
const LISTENING: &str = "listening";
const START_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_OUTPUT_BYTES: u64 = 64 * 1024;
/// The most connections that are relayed at once. Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 1024;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A copy of Leat with its libraries, which runs in any image.
#[derive(Debug, Clone)]
pub(super) struct RelayProgram {
    folder: PathBuf,
    /// The dynamic loader's name, unless Leat is linked statically.
    loader: Option<String>,
}

impl RelayProgram {
    /// Copies the running program and its libraries into `folder`. This blocks.
    pub fn copy_to(folder: &Path) -> io::Result<Self> {
        make_folder(folder, 0o755)?;
        let copy = |from: &str, name: &str| {
            fs::copy(from, folder.join(name))?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))
        };
        // This is the running program even after an upgrade has replaced its file.
        copy("/proc/self/exe", "leat")?;
        let listed = std::process::Command::new("ldd").arg(folder.join("leat")).output();
        let (listed, mut loader) = (listed.map(|output| output.stdout).unwrap_or_default(), None);
        for line in String::from_utf8_lossy(&listed).lines() {
            let Some((line, _)) = line.trim().rsplit_once(" (0x") else { continue };
            let (name, path) = line.split_once(" => ").unwrap_or((line, line));
            let file = name.rsplit('/').next().unwrap_or(name);
            if path.starts_with('/') {
                copy(path, file)?;
            }
            if name.starts_with('/') {
                loader = Some(file.to_owned());
            }
        }
        Ok(Self { folder: folder.canonicalize()?, loader })
    }

    /// Appends the last arguments to an engine's `run` command, so that it runs the relay in
    /// `image`.
    pub fn run_in(&self, command: &mut Command, image: &str, port: u16, sockets: &Path) {
        for (folder, inside) in [(&*self.folder, PROGRAM_FOLDER), (sockets, SOCKET_FOLDER)] {
            let mut volume = folder.as_os_str().to_owned();
            volume.push(format!(":{inside}:ro"));
            command.arg("--volume").arg(volume);
        }
        command.args(["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]);
        // SELinux lets no labelled container connect to a socket of the host's.
        command.args(["--security-opt=label=disable", "--no-healthcheck", "--workdir=/"]);
        command.args(["--env=LD_PRELOAD=", "--env=TOKIO_WORKER_THREADS=1"]);
        let first = self.loader.as_deref().unwrap_or("leat");
        command.arg(format!("--entrypoint={PROGRAM_FOLDER}/{first}")).arg(image);
        if self.loader.is_some() {
            command.args(["--library-path", PROGRAM_FOLDER, &format!("{PROGRAM_FOLDER}/leat")]);
        }
        command.args(["relay", &port.to_string()]);
    }
}

/// The relay's container, and the server's end of it.
pub(crate) struct Relay {
    pub group: Group,
    _forwarding: AbortOnDropHandle<()>,
}

impl Relay {
    /// Listens on the Unix socket, and calls `spawn` with the socket's folder to start the
    /// container. This blocks.
    pub(super) fn start(
        launch: &Launch,
        relayed: &RelayedPort,
        spawn: impl FnOnce(&Path) -> io::Result<Group>,
    ) -> io::Result<Self> {
        let folder = launch.scratch.0.join("relay");
        make_folder(&folder, 0o755)?;
        // A socket's path is limited to 107 bytes, and one in the data folder can be longer, so the
        // folder is named by its descriptor.
        let opened = File::open(&folder)?;
        let path = format!("/proc/self/fd/{}/{SOCKET}", opened.as_raw_fd());
        let _ = fs::remove_file(&path);
        let (listener, to) = (UnixListener::bind(&path)?, relayed.to.clone());
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        let forwarding = AbortOnDropHandle::new(tokio::spawn(async move {
            let accept = || async { Ok(listener.accept().await?.0) };
            let connect = |to: String| async { without_delay(TcpStream::connect(to).await?) };
            forward(accept, || connect(to.clone())).await;
        }));
        Ok(Self { group: spawn(&folder.canonicalize()?)?, _forwarding: forwarding })
    }

    /// Returns once the relay reports that it is listening.
    pub async fn listens(&mut self) -> io::Result<()> {
        let output = self.group.output.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let (mut lines, mut last) = (BufReader::new(output.take(MAX_OUTPUT_BYTES)).lines(), None);
        let read = async {
            while let Some(line) = lines.next_line().await.ok()? {
                if line == LISTENING {
                    return Some(());
                }
                last = Some(line);
            }
            None
        };
        if let Ok(Some(())) = timeout(START_TIMEOUT, read).await {
            let mut rest = lines.into_inner().into_inner().into_inner();
            tokio::spawn(async move { tokio::io::copy(&mut rest, &mut tokio::io::sink()).await });
            return Ok(());
        }
        let why = last.unwrap_or_else(|| "it printed nothing".into());
        Err(io::Error::other(format!("cannot start the relay to its sink: {why:.300}")))
    }
}

/// Runs the container's end of the relay, for `leat relay`.
pub async fn relay(port: u16) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    writeln!(io::stdout(), "{LISTENING}")?;
    let accept = || async { without_delay(listener.accept().await?.0) };
    forward(accept, connect_to_server).await;
    Ok(())
}

/// Connects to the server's socket, and retries while its queue is full. A Unix socket then refuses
/// at once, where a TCP socket would make the caller wait.
async fn connect_to_server() -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(Path::new(SOCKET_FOLDER).join(SOCKET)).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(ACCEPT_PAUSE).await,
            done => return done,
        }
    }
}

fn without_delay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

/// Pipes each accepted connection to a new outgoing one. The future never completes, and dropping
/// it closes the connections.
async fn forward<Near, Far, Accepted, Connected>(
    accept: impl Fn() -> Accepted,
    connect: impl Fn() -> Connected,
) where
    Near: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Far: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Accepted: Future<Output = io::Result<Near>>,
    Connected: Future<Output = io::Result<Far>> + Send + 'static,
{
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = open.join_next() => {}
            accepted = accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                Ok(mut near) => {
                    let far = connect();
                    open.spawn(async move {
                        tokio::io::copy_bidirectional(&mut near, &mut far.await?).await
                    });
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}
