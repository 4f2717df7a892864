//! Asks an instance whether it has started, is ready, or is alive.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http::header::{HOST, USER_AGENT};
use http_body_util::{Either, Full};
use leat_platform::unblock;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::program::{Check, Probe};
use crate::proxy::Endpoint;
use crate::runner::{Group, Launch, Listener, Runner, exit_code};

/// How long to watch for a new connection being closed. A container engine's port forwarder accepts
/// connections before the program listens, and then closes them.
const FORWARDER_TIMEOUT: Duration = Duration::from_millis(100);
/// Until a probe passes, the pause between tries is the time taken so far divided by this.
const PAUSE_DIVISOR: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const SHORTEST_EXEC_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const NOT_LISTENING: &str = "nothing listens on its port; it must listen where PORT says";

pub(super) struct Prober<'a> {
    pub runner: &'a dyn Runner,
    pub launch: &'a Arc<Launch>,
    /// The listener on the instance's main port.
    pub listener: Option<&'a Listener>,
}

impl Prober<'_> {
    /// Returns once the probe has passed as often in a row as it must. After a failure it is
    /// retried sooner than its period, since requests may be waiting. `note` is called with each
    /// failure.
    pub async fn passes(&self, probe: &Probe, note: impl Fn(String)) {
        let (started, mut successes) = (Instant::now(), 0);
        let shortest = if matches!(probe.check, Check::Exec(_)) {
            SHORTEST_EXEC_PAUSE
        } else {
            SHORTEST_PAUSE
        };
        loop {
            let pause = match self.ask(probe).await {
                Ok(()) if successes + 1 >= probe.successes => return,
                Ok(()) => {
                    successes += 1;
                    probe.period
                }
                Err(why) => {
                    successes = 0;
                    note(why);
                    (started.elapsed() / PAUSE_DIVISOR).clamp(shortest, LONGEST_PAUSE)
                }
            };
            sleep(pause).await;
        }
    }

    /// Returns the last failure, once the probe has failed as often in a row as it may.
    pub async fn fails(&self, probe: &Probe) -> String {
        let mut failures = 0;
        loop {
            sleep(probe.period).await;
            match self.ask(probe).await {
                Ok(()) => failures = 0,
                Err(why) if failures + 1 >= probe.failures => return why,
                Err(_) => failures += 1,
            }
        }
    }

    async fn ask(&self, probe: &Probe) -> Result<(), String> {
        // The port's owner is verified outside the probe's timeout, since a container engine may
        // take longer than that to answer.
        if probe.check == (Check::Tcp { port: None })
            && let Some(listener) = self.listener.filter(|listener| !listener.is_traced())
        {
            let connected = timeout(probe.timeout, TcpStream::connect(listener.address)).await;
            connected.ok().and_then(Result::ok).ok_or(NOT_LISTENING)?;
            listener.trace().await.map_err(|cause| cause.to_string())?;
        }
        let address = |port| self.launch.ports.address(port).ok_or("it has no port to probe");
        let ask = async {
            match &probe.check {
                Check::Tcp { port } => self.connect(address(*port)?).await,
                Check::Http { port, path, headers } => {
                    let h2c = port.is_none() && self.launch.program.speaks_h2c(None);
                    get(&Endpoint::for_probe(address(*port)?, h2c), path, headers).await
                }
                Check::Exec(words) => self.run(words).await,
            }
        };
        timeout(probe.timeout, ask)
            .await
            .unwrap_or_else(|_| Err(format!("no answer within {:?}", probe.timeout)))
    }

    async fn connect(&self, address: SocketAddr) -> Result<(), String> {
        let mut stream = TcpStream::connect(address).await.map_err(|_| NOT_LISTENING)?;
        let is_forwarded = self.launch.program.image.is_some();
        if is_forwarded && let Ok(Err(_)) = timeout(FORWARDER_TIMEOUT, stream.read_u8()).await {
            return Err(NOT_LISTENING.into());
        }
        Ok(())
    }

    async fn run(&self, words: &[String]) -> Result<(), String> {
        let command = self.runner.beside(self.launch, words);
        let spawned =
            unblock(|| Group::spawn(command, &[])).await.map_err(|error| error.to_string())?;
        let mut group = spawned.map_err(|cause| format!("cannot run its command: {cause}"))?;
        if let Some(mut output) = group.output.take() {
            tokio::spawn(async move { tokio::io::copy(&mut output, &mut tokio::io::sink()).await });
        }
        match group.exited().await.map(exit_code) {
            Ok(0) => Ok(()),
            code => Err(format!("its command exited with {}", code.unwrap_or(-1))),
        }
    }
}

async fn get(endpoint: &Endpoint, path: &str, headers: &[(String, String)]) -> Result<(), String> {
    let request = headers
        .iter()
        .fold(Request::get(path), |request, (name, value)| request.header(name, value));
    let mut request =
        request.body(Either::Right(Full::new(Bytes::new()))).map_err(|error| error.to_string())?;
    for (name, usual) in [(HOST, "localhost"), (USER_AGENT, "kube-probe/leat")] {
        request.headers_mut().entry(name).or_insert(http::HeaderValue::from_static(usual));
    }
    let mut connection =
        endpoint.connection().await.map_err(|cause| format!("cannot connect: {cause}"))?;
    match connection.send(request).await.map_err(|error| error.to_string())?.status() {
        status if (200..400).contains(&status.as_u16()) => Ok(()),
        status => Err(format!("GET {path} answered {status}")),
    }
}
