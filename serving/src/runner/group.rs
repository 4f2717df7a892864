//! A process and everything that it starts, none of which outlives Leat.
//!
//! The leader of their process group is the watchdog, a shell that waits on a pipe from Leat. The
//! pipe closes when Leat drops it or dies. The watchdog then kills the group, and any group that
//! the program has made for itself.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};

use crate::network::Family;

const WATCHDOG: &str =
    r#"trap '' HUP INT TERM; read -r own; read -r _; "$@"; kill -9 ${own:+-$own} 0"#;

pub(crate) struct Group {
    watchdog: Child,
    watchdog_pipe: PipeWriter,
    program: Child,
    /// Standard output and standard error together.
    pub output: Option<Receiver>,
}

impl Group {
    /// Starts a command in a new process group. `clean_up` is a command for the watchdog to run
    /// before it kills the group; it may be empty. This blocks.
    pub fn spawn(mut command: Command, clean_up: &[OsString]) -> io::Result<Self> {
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", WATCHDOG, "leat-warden"]).args(clean_up).process_group(0);
        let (watchdog_stdin, mut watchdog_pipe) = io::pipe()?;
        let watchdog =
            watchdog.stdin(watchdog_stdin).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let program = command.process_group(watchdog.id().unwrap_or_default() as i32).spawn()?;
        program.id().map(|id| writeln!(watchdog_pipe, "{id}")).transpose()?;
        Ok(Self {
            watchdog,
            watchdog_pipe,
            program,
            output: Some(Receiver::from_owned_fd(reader.into())?),
        })
    }

    pub fn family(&self) -> Family {
        let [group, program] =
            [&self.watchdog, &self.program].map(|child| child.id().unwrap_or(u32::MAX));
        Family { group, program }
    }

    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.program.wait().await
    }

    pub fn terminate(&self) {
        let program_group = self.program.id().and_then(|id| Pid::from_raw(id as i32));
        for group in self.id().into_iter().chain(program_group) {
            let _ = kill_process_group(group, Signal::TERM);
        }
    }

    /// Kills the group, and returns once it is gone.
    pub async fn kill(mut self) {
        let group = self.id();
        drop(self.watchdog_pipe);
        let ended = self.watchdog.wait().await;
        // A signal can reach a watchdog that has only just started, and end it before it kills the
        // group.
        if ended.is_ok_and(|status| status.signal() != Some(Signal::KILL.as_raw()))
            && let Some(group) = group.filter(|_| self.program.id().is_some())
        {
            let _ = kill_process_group(group, Signal::KILL);
        }
        let _ = self.program.kill().await;
    }

    /// Returns the process group's id. No other group can reuse it until the watchdog is reaped.
    fn id(&self) -> Option<Pid> {
        Pid::from_raw(self.watchdog.id()? as i32)
    }
}

/// Returns the exit code as a shell reports it: 128 plus the signal's number for a killed process.
pub(crate) fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1)
}
