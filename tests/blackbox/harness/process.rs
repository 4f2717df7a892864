use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use super::{PATIENCE, until};

pub fn leat(arguments: &[&str]) -> Command {
    let program = std::env::var("LEAT_UNDER_TEST");
    let mut command = Command::new(program.as_deref().unwrap_or(env!("CARGO_BIN_EXE_leat")));
    // With no attempts, glibc fails a look-up without asking any name server.
    command.args(arguments).env_clear().env("RES_OPTIONS", "attempts:0");
    // No test talks to an engine that it has not set up.
    command.env("LEAT_CONTAINER_ENGINE", "/nonexistent/engine");
    command
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn refused(self) -> String {
        assert_eq!(self.status.code(), Some(1), "{self:#?}");
        self.stderr
    }
}

pub async fn run(command: &mut Command, stdin: &str) -> Output {
    let mut process = Process::spawn(command);
    let _ = process.child.stdin.take().unwrap().write_all(stdin.as_bytes()).await;
    process.wait().await
}

/// A child whose output is collected as it comes. Dropping it kills the child.
pub struct Process {
    child: Child,
    stdout: Arc<Mutex<String>>,
    stderr: Arc<Mutex<String>>,
    readers: JoinSet<()>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let mut readers = JoinSet::new();
        let stdout = collect(child.stdout.take().unwrap(), &mut readers);
        let stderr = collect(child.stderr.take().unwrap(), &mut readers);
        Self { child, stdout, stderr, readers }
    }

    /// Starts `leat listen`, and returns it with its URL.
    pub async fn listen(arguments: &[&str]) -> (Self, String) {
        let process = Self::spawn(leat(&["listen"]).args(arguments).env("PORT", "0"));
        let url = process.logged("listening on ").await.replace("listening on ", "");
        (process, url)
    }

    pub fn stdout(&self) -> String {
        self.stdout.lock().clone()
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().clone()
    }

    /// Waits for a line of standard error that has `text`.
    pub async fn logged(&self, text: &str) -> String {
        until(text, async || {
            self.stderr().lines().find(|line| line.contains(text)).map(String::from)
        })
        .await
    }

    pub async fn printed(&self, text: &str) {
        until(text, async || self.stdout().contains(text).then_some(())).await;
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }

    /// Returns the process's memory in KiB. `field` is `VmRSS` for current use, or `VmHWM` for the
    /// peak.
    pub fn memory(&self, field: &str) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.id().as_raw_pid())).unwrap();
        status.split_once(field).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    pub fn threads(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/task", self.id().as_raw_pid())).unwrap().count()
    }

    /// How many bytes the process has read, from files and sockets.
    pub fn bytes_read(&self) -> u64 {
        let io = std::fs::read_to_string(format!("/proc/{}/io", self.id().as_raw_pid())).unwrap();
        io.split_once("rchar:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn descriptors(&self) -> u64 {
        std::fs::read_dir(format!("/proc/{}/fd", self.id().as_raw_pid())).unwrap().count() as u64
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Kills the process, unless it has ended.
    pub async fn kill(&mut self) {
        let _ = self.child.start_kill();
        self.wait().await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    pub async fn wait(&mut self) -> Output {
        let status = tokio::time::timeout(PATIENCE, self.child.wait()).await.unwrap().unwrap();
        while self.readers.join_next().await.is_some() {}
        Output { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("a child's standard error:\n{}", self.stderr());
        }
    }
}

fn collect(
    pipe: impl AsyncRead + Unpin + Send + 'static,
    readers: &mut JoinSet<()>,
) -> Arc<Mutex<String>> {
    let text = Arc::<Mutex<String>>::default();
    let (mut lines, shared) = (BufReader::new(pipe).split(b'\n'), text.clone());
    readers.spawn(async move {
        while let Ok(Some(line)) = lines.next_segment().await {
            *shared.lock() += &(String::from_utf8_lossy(&line) + "\n");
        }
    });
    text
}

/// Returns the command with two worker threads, under the limits that a line of `ulimit` sets.
pub fn limited(command: &Command, limits: &str) -> Command {
    let mut outer =
        launched_by("/bin/sh", &["-c", &format!("{limits}; exec \"$@\""), "sh"], command);
    outer.env("TOKIO_WORKER_THREADS", "2");
    outer
}

/// Returns the command as the last arguments of another program.
pub fn launched_by(program: &str, arguments: &[&str], command: &Command) -> Command {
    let (inner, mut outer) = (command.as_std(), Command::new(program));
    outer.args(arguments).arg(inner.get_program()).args(inner.get_args());
    outer.env_clear().envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    inner.get_current_dir().map(|folder| outer.current_dir(folder));
    outer
}
