//! The processes of a measurement. The measured server (the subject) has one core; the load
//! generator and the sink share another.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const SUBJECT_CORE: &str = "0";
pub const RIG_CORE: &str = "1";
pub const BOTH_CORES: &str = "0,1";
/// The binary to measure. Naming another, such as an earlier release, allows a comparison.
pub static LEAT: LazyLock<String> =
    LazyLock::new(|| std::env::var("LEAT_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_leat").into()));
const PATIENCE: Duration = Duration::from_secs(60);

/// A running server. Dropping it kills the process.
pub struct Process {
    child: Child,
    pub port: u16,
}

impl Process {
    pub fn spawn(command: &mut Command, port: u16) -> Result<Self> {
        Ok(Self { child: command.spawn().context("cannot run taskset")?, port })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/default/default", self.port)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn threads(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/task", self.id()))?.count())
    }

    /// Ends the process with SIGTERM, and waits for that.
    pub fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        Ok(self.child.wait().map(drop)?)
    }

    pub fn cpu(&self) -> Result<Duration> {
        cpu_of(self.child.id())
    }

    /// Returns the process's memory in MiB. `field` is `VmRSS` for current use, or `VmHWM` for the
    /// peak.
    pub fn mib(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
            .context("no such field")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? / 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub struct Rig {
    pub http: reqwest::Client,
    pub sink: Process,
    pub dir: TempDir,
    subject_cores: &'static str,
    /// The command that runs each subject, such as a profiler, if any.
    pub launcher: Vec<String>,
}

impl Rig {
    pub async fn start(subject_cores: &'static str, sink_cores: &str) -> Result<Self> {
        let (dir, http) = (Self::folder()?, reqwest::Client::builder().no_proxy().build()?);
        let locations = "location / { return 202; } location = /count { stub_status; }";
        let sink = nginx(pinned(sink_cores, "nginx"), dir.path(), "", locations)?;
        answers(&http, &sink.url()).await?;
        Ok(Self { http, sink, dir, subject_cores, launcher: Vec::new() })
    }

    /// Makes a temporary folder on the disk that holds the build, since `/tmp` may be in memory.
    pub fn folder() -> Result<TempDir> {
        Ok(TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?)
    }

    pub fn subject(&self, program: &str) -> Command {
        let mut command = Command::new("taskset");
        command.args(["-c", self.subject_cores]).args(&self.launcher).arg(program);
        command
    }

    pub async fn proxy(&self) -> Result<Process> {
        self.proxy_to(self.sink.port).await
    }

    pub async fn proxy_to(&self, port: u16) -> Result<Process> {
        let upstream = format!(
            "upstream sink {{ server 127.0.0.1:{port}; keepalive 128; keepalive_requests 1000000000; }}"
        );
        let location = r#"location / { proxy_pass http://sink; proxy_http_version 1.1; proxy_set_header Connection ""; }"#;
        let proxy = nginx(self.subject("nginx"), self.dir.path(), &upstream, location)?;
        answers(&self.http, &proxy.url()).await?;
        Ok(proxy)
    }

    /// Serves `manifests` from `folder`, and returns once it is ready, with how long that took.
    pub async fn leat(
        &self,
        folder: &TempDir,
        manifests: &str,
        flags: &[&str],
    ) -> Result<(Process, Duration)> {
        fs::write(folder.path().join("manifests.yaml"), manifests)?;
        let (port, admin) = (free_port()?, free_port()?);
        let mut command = self.subject(LEAT.as_str());
        command.args([
            "serve",
            "-f",
            "manifests.yaml",
            "--api-listen=127.0.0.1:0",
            "--log-level=error",
        ]);
        command.args([
            format!("--listen=127.0.0.1:{port}"),
            format!("--admin-listen=127.0.0.1:{admin}"),
        ]);
        let started = Instant::now();
        let process =
            Process { child: command.args(flags).current_dir(folder.path()).spawn()?, port };
        answers(&self.http, &format!("http://127.0.0.1:{admin}/readyz")).await?;
        Ok((process, started.elapsed()))
    }

    /// A client command for the server in `folder`, with its output piped.
    pub fn client(folder: &TempDir, arguments: &[&str], stdin: &str) -> Result<Child> {
        let mut command = pinned(RIG_CORE, LEAT.as_str());
        command
            .args(arguments)
            .current_dir(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn()?;
        child.stdin.take().context("no stdin")?.write_all(stdin.as_bytes())?;
        Ok(child)
    }

    /// How many requests the sink has had, this one included.
    pub async fn count(&self) -> Result<u64> {
        let status = self
            .http
            .get(format!("http://127.0.0.1:{}/count", self.sink.port))
            .send()
            .await?
            .text()
            .await?;
        Ok(status
            .lines()
            .nth(2)
            .and_then(|line| line.split_whitespace().nth(2))
            .context("no count")?
            .parse()?)
    }

    /// Waits until the sink gets no more, and returns how many it has had since `before`.
    pub async fn delivered_since(&self, before: u64) -> Result<u64> {
        let (mut last, mut polls) = (before, 0);
        loop {
            tokio::time::sleep(Duration::from_millis(300)).await;
            let now = self.count().await?;
            polls += 1;
            if std::mem::replace(&mut last, now) + 1 == now {
                return Ok(now - before - polls);
            }
        }
    }
}

/// User plus system time, of all a process's threads.
pub fn cpu_of(process: u32) -> Result<Duration> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    // Linux counts these in hundredths of a second.
    Ok(Duration::from_millis(10 * ticks))
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

pub fn pinned(core: &str, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", core]).arg(program);
    command
}

pub fn nginx_config(port: &str, upstream: &str, locations: &str) -> String {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path {name};"));
    format!(
        "daemon off; master_process off; pid {port}.pid; events {{ worker_connections 8192; }} \
         http {{ access_log off; client_max_body_size 4m; client_body_buffer_size 2m; keepalive_requests 1000000000; {} {upstream} \
         server {{ listen 127.0.0.1:{port}; {locations} }} }}",
        temporary.concat()
    )
}

fn nginx(mut command: Command, dir: &Path, upstream: &str, locations: &str) -> Result<Process> {
    let port = free_port()?;
    let config = dir.join(format!("{port}.conf"));
    fs::write(&config, nginx_config(&port.to_string(), upstream, locations))?;
    Process::spawn(command.args(["-e", "stderr", "-p"]).arg(dir).arg("-c").arg(config), port)
}

pub async fn answers(http: &reqwest::Client, url: &str) -> Result<()> {
    let started = Instant::now();
    while !http
        .get(url)
        .timeout(PATIENCE)
        .send()
        .await
        .is_ok_and(|response| response.status().is_success())
    {
        ensure!(started.elapsed() < PATIENCE, "nothing answers at {url}; is nginx installed?");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}
