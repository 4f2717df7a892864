//! A process with all that it starts, none of which outlives Leat.
//!
//! The leader of their process group is a shell that waits on a pipe from Leat. When the pipe closes,
//! because Leat lets go of it or because Leat is dead, the shell kills the group.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};

const WARDEN: &str = r#"trap '' HUP INT TERM; read -r _; "$@"; kill -9 0"#;

pub(crate) struct Group {
    warden: Child,
    program: Child,
    /// Standard output and standard error together.
    pub output: Option<Receiver>,
}

impl Group {
    /// `clean_up` is a command for the warden to run before it kills; it may be empty. This blocks.
    pub fn spawn(mut command: Command, clean_up: &[OsString]) -> io::Result<Self> {
        let mut warden = Command::new("/bin/sh");
        warden.args(["-c", WARDEN, "leat-warden"]).args(clean_up).process_group(0);
        let warden =
            warden.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let program = command.process_group(warden.id().unwrap_or_default() as i32).spawn()?;
        Ok(Self { warden, program, output: Some(Receiver::from_owned_fd(reader.into())?) })
    }

    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.program.wait().await
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Returns once the group is gone.
    pub async fn kill(mut self) {
        // Waiting closes the pipe.
        let (group, ended) = (self.id(), self.warden.wait().await);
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

    fn signal(&self, signal: Signal) {
        let _ = self.id().map(|group| kill_process_group(group, signal));
    }
}

/// As a shell gives it.
pub(crate) fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1)
}
