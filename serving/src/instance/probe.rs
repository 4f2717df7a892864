//! Asks an instance whether it has started, is ready, or is alive, and runs its hooks.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::request::Builder;
use http::{Request, Response};
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::Incoming;
use leat_platform::unblock;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::network::{Dialer, PodNetwork};
use crate::program::{Check, Container, Probe};
use crate::proxy::{Connection, Endpoint};
use crate::runner::{Group, Launch, Runner, exit_code};

/// Until a probe passes, the pause between tries is the time taken so far divided by this.
const PAUSE_DIVISOR: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const SHORTEST_EXEC_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const NOT_LISTENING: &str = "nothing listens on its port; it must listen where PORT says";

/// gRPC's frame for a health check's answer that says SERVING.
const GRPC_SERVING: [u8; 7] = [0, 0, 0, 0, 2, 8, 1];

#[derive(Clone)]
pub(super) struct Prober {
    pub runner: Arc<dyn Runner>,
    pub launch: Arc<Launch>,
    pub network: Option<Arc<PodNetwork>>,
}

impl Prober {
    /// Names a probe or a hook, along with its container if there are several.
    pub fn its(&self, container: &Container, what: &str) -> String {
        match self.launch.program.containers.len() {
            1 => format!("its {what}"),
            _ => format!("the {what} of {}", container.name),
        }
    }

    /// Returns the time at which the container began to run, once it has passed its startup probe.
    pub async fn started(&self, container: &Container) -> Result<Instant, String> {
        if container.startup.is_some() || container.liveness.is_some() {
            self.runner.running(&self.launch, container).await;
        }
        let (began, failure) = (Instant::now(), Mutex::new(String::new()));
        let Some(probe) = &container.startup else { return Ok(began) };
        sleep(probe.initial_delay).await;
        let passing = self.passes(container, probe, |why| *failure.lock() = why);
        match timeout(probe.period.saturating_mul(probe.failures), passing).await {
            Ok(()) => Ok(began),
            Err(_) => {
                Err(format!("{} failed: {}", self.its(container, "startup probe"), failure.lock()))
            }
        }
    }

    /// Returns once the probe has passed as often in a row as it must. After a failure it is
    /// retried sooner than its period, since requests may be waiting. `note` is called with each
    /// failure.
    pub async fn passes(&self, container: &Container, probe: &Probe, note: impl Fn(String)) {
        let (started, mut successes) = (Instant::now(), 0);
        let shortest = if matches!(probe.check, Check::Exec(_)) {
            SHORTEST_EXEC_PAUSE
        } else {
            SHORTEST_PAUSE
        };
        loop {
            let pause = match self.ask(container, probe).await {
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
    pub async fn fails(&self, container: &Container, probe: &Probe) -> String {
        let mut failures = 0;
        loop {
            sleep(probe.period).await;
            match self.ask(container, probe).await {
                Ok(()) => failures = 0,
                Err(why) if failures + 1 >= probe.failures => return why,
                Err(_) => failures += 1,
            }
        }
    }

    /// Returns once the instance accepts connections on its main port, and is known to hold that.
    pub async fn listens(&self, main: &Dialer, note: impl Fn(String)) {
        let started = Instant::now();
        while let Err(cause) = main.connect().await {
            note(if cause.kind() == ErrorKind::ConnectionRefused {
                NOT_LISTENING.into()
            } else {
                cause.to_string()
            });
            sleep((started.elapsed() / PAUSE_DIVISOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn ask(&self, container: &Container, probe: &Probe) -> Result<(), String> {
        let answer = timeout(probe.timeout, self.perform(container, &probe.check)).await;
        answer.unwrap_or_else(|_| Err(format!("no answer within {:?}", probe.timeout)))
    }

    pub async fn perform(&self, container: &Container, check: &Check) -> Result<(), String> {
        let dialer = |port: &Option<u16>| {
            let number = self.launch.port_number(*port).ok_or("it has no port to probe")?;
            Ok::<_, String>(
                self.network
                    .clone()
                    .map_or(Dialer::Unchecked(number), |network| Dialer::Pod(network, number)),
            )
        };
        match check {
            Check::Tcp { port } => dialer(port)?
                .connect()
                .await
                .map(drop)
                .map_err(|cause| format!("cannot connect: {cause}")),
            Check::Http { port, path, headers } => {
                let h2c = port.is_none() && self.launch.program.speaks_h2c(None);
                get(&Endpoint::new(dialer(port)?, h2c), path, headers).await
            }
            Check::Grpc { port, service } => {
                check_health(&Endpoint::new(dialer(port)?, true), service).await
            }
            Check::Exec(words) => self.run(container, words).await,
            Check::Sleep(time) => {
                sleep(*time).await;
                Ok(())
            }
        }
    }

    async fn run(&self, container: &Container, words: &[String]) -> Result<(), String> {
        let command = self.runner.beside(&self.launch, container, words);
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
    match send(endpoint, request, Vec::new()).await?.0.status() {
        status if (200..400).contains(&status.as_u16()) => Ok(()),
        status => Err(format!("GET {path} answered {status}")),
    }
}

/// Asks as gRPC's health protocol has it.
async fn check_health(endpoint: &Endpoint, service: &str) -> Result<(), String> {
    let mut message = Vec::new();
    prost::encoding::string::encode(1, &service.to_owned(), &mut message);
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let request = Request::post("/grpc.health.v1.Health/Check")
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers");
    let (response, _connection) = send(endpoint, request, frame).await?;
    let answer = Limited::new(response.into_body(), 1024)
        .collect()
        .await
        .map_err(|error| error.to_string())?;
    (answer.to_bytes()[..] == GRPC_SERVING)
        .then_some(())
        .ok_or_else(|| "its gRPC health check does not say SERVING".into())
}

async fn send(
    endpoint: &Endpoint,
    request: Builder,
    body: Vec<u8>,
) -> Result<(Response<Incoming>, Connection), String> {
    let mut request = request
        .body(Either::Right(Full::new(Bytes::from(body))))
        .map_err(|error| error.to_string())?;
    for (name, usual) in [(HOST, "localhost"), (USER_AGENT, "kube-probe/leat")] {
        request.headers_mut().entry(name).or_insert(http::HeaderValue::from_static(usual));
    }
    let mut connection =
        endpoint.connection().await.map_err(|cause| format!("cannot connect: {cause}"))?;
    Ok((connection.send(request).await.map_err(|error| error.to_string())?, connection))
}
