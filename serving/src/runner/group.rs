//! A process with all that it starts, none of which outlives Leat.
//!
//! The leader of their process group is a shell that waits on a pipe from Leat. When the pipe closes,
//! because Leat lets go of it or because Leat is dead, the shell kills the group, and the one that the
//! program may have made for itself.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};

use super::sockets::Family;

const WARDEN: &str =
    r#"trap '' HUP INT TERM; read -r own; read -r _; "$@"; kill -9 ${own:+-$own} 0"#;

pub(crate) struct Group {
    warden: Child,
    leash: PipeWriter,
    program: Child,
    /// Standard output and standard error together.
    pub output: Option<Receiver>,
}

impl Group {
    /// `clean_up` is a command for the warden to run before it kills; it may be empty. This blocks.
    pub fn spawn(mut command: Command, clean_up: &[OsString]) -> io::Result<Self> {
        let mut warden = Command::new("/bin/sh");
        warden.args(["-c", WARDEN, "leat-warden"]).args(clean_up).process_group(0);
        let (collar, mut leash) = io::pipe()?;
        let warden = warden.stdin(collar).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let program = command.process_group(warden.id().unwrap_or_default() as i32).spawn()?;
        program.id().map(|id| writeln!(leash, "{id}")).transpose()?;
        Ok(Self { warden, leash, program, output: Some(Receiver::from_owned_fd(reader.into())?) })
    }

    pub fn family(&self) -> Family {
        let [group, program] =
            [&self.warden, &self.program].map(|own| own.id().unwrap_or(u32::MAX));
        Family { group, program }
    }

    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.program.wait().await
    }

    pub fn terminate(&self) {
        let own = self.program.id().and_then(|id| Pid::from_raw(id as i32));
        for group in self.id().into_iter().chain(own) {
            let _ = kill_process_group(group, Signal::TERM);
        }
    }

    /// Returns once the group is gone.
    pub async fn kill(mut self) {
        let group = self.id();
        drop(self.leash);
        let ended = self.warden.wait().await;
        // A signal can reach a warden that has only just started, and end it too soon.
        if ended.is_ok_and(|status| status.signal() != Some(Signal::KILL.as_raw()))
            && let Some(group) = group.filter(|_| self.program.id().is_some())
        {
            let _ = kill_process_group(group, Signal::KILL);
        }
        let _ = self.program.kill().await;
    }

    /// Until the warden is reaped, no other group can have its number.
    fn id(&self) -> Option<Pid> {
        Pid::from_raw(self.warden.id()? as i32)
    }
}

/// As a shell gives it.
pub(crate) fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1)
}
