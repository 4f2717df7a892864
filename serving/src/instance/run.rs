//! One run of an instance: starts its containers in order, tells how they are reached, and stops them.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all, select_all};
use leat_platform::unblock;
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::probe::Prober;
use crate::names::serve_pod;
use crate::network::{Dialer, Door, Listener};
use crate::program::{Container, Role};
use crate::proxy::{Endpoint, Upstream};
use crate::runner::{Group, exit_code};
use crate::{Origin, Workload};

const RELAY_TIMEOUT: Duration = Duration::from_secs(300);
const RELAY_EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const HOOK_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_RELAY_OUTPUT_BYTES: u64 = 1000;
/// How long to wait for a program's remaining output after it has ended.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) enum End {
    /// The container at that index has exited with that code.
    Exited(usize, i32),
    Unhealthy(String),
    NotStarted(io::Error),
    Retired,
}

pub(super) struct Run {
    pub prober: Prober,
    /// The containers that have been started, each with its index.
    groups: Vec<(usize, Group)>,
    exited: Vec<Group>,
    /// The relay, and the task that serves its network.
    relay: Option<Group>,
    serving: Option<AbortOnDropHandle<()>>,
    collecting: JoinSet<()>,
}

impl Run {
    pub fn new(prober: Prober) -> Self {
        Self {
            prober,
            groups: Vec::new(),
            exited: Vec::new(),
            relay: None,
            serving: None,
            collecting: JoinSet::new(),
        }
    }

    pub fn origin(&self, index: usize) -> Origin {
        let launch = &self.prober.launch;
        let container = match &launch.program.containers[..] {
            [_] => "",
            all => &all[index].name,
        };
        Origin { instance: launch.instance.clone(), run: launch.run, container: container.into() }
    }

    /// Starts the network and then each container, and waits for those that others depend on.
    /// The future must not be dropped, since an engine that is killed while it makes a container may leave that behind.
    pub async fn start(
        &mut self,
        workload: &Workload,
        retired: &CancellationToken,
        note: impl Fn(String),
    ) -> Result<(), End> {
        let program = self.prober.launch.program.clone();
        if program.has_images() {
            let opened = self.open_network(workload, retired).await;
            opened.map_err(|cause| {
                if retired.is_cancelled() { End::Retired } else { End::NotStarted(cause) }
            })?;
        }
        for (index, container) in program.containers.iter().enumerate() {
            if retired.is_cancelled() {
                return Err(End::Retired);
            }
            let Prober { runner, launch, .. } = self.prober.clone();
            let spawned =
                unblock(move || runner.start(&launch, &launch.program.containers[index])).await;
            let mut group = spawned.map_err(io::Error::other).flatten().map_err(End::NotStarted)?;
            if let Some(pipe) = group.output.take() {
                let (output, origin) = (workload.output.clone(), self.origin(index));
                self.collecting.spawn(async move { output.collect(pipe, origin).await });
            }
            match (container.role, &container.post_start, &container.startup) {
                (Role::Init, ..) => {
                    note(format!("its init container {} has not ended", container.name))
                }
                (_, Some(_), _) => {
                    note(format!("{} has not ended", self.prober.its(container, "postStart hook")))
                }
                (Role::Sidecar, _, Some(_)) => {
                    note(format!("the startup probe of {} has not passed", container.name))
                }
                _ => {}
            }
            let (_, group) = self.groups.push_mut((index, group));
            tokio::select! {
                biased;
                () = retired.cancelled() => return Err(End::Retired),
                begun = begin(&self.prober, container), if container.role != Role::Init => begun.map_err(End::Unhealthy)?,
                status = group.exited() => match (status.map_or(-1, exit_code), container.role) {
                    (0, Role::Init) => self.exited.extend(self.groups.pop().map(|(_, group)| group)),
                    (code, _) => return Err(End::Exited(index, code)),
                },
            }
        }
        Ok(())
    }

    async fn open_network(
        &mut self,
        workload: &Workload,
        retired: &CancellationToken,
    ) -> io::Result<()> {
        let Prober { runner, launch, .. } = self.prober.clone();
        let start = move || {
            io::Result::Ok((Door::open(&launch.relay_folder())?, runner.start_relay(&launch)?))
        };
        let (door, relay) = unblock(start).await.map_err(io::Error::other)??;
        let relay = self.relay.insert(relay.ok_or(io::ErrorKind::Unsupported)?);
        let accepted = tokio::select! {
            accepted = timeout(RELAY_TIMEOUT, door.accept()) => accepted.ok().and_then(Result::ok),
            _ = relay.exited() => None,
            () = retired.cancelled() => return Err(io::ErrorKind::Interrupted.into()),
        };
        let Some((network, mut sockets)) = accepted else {
            let mut said = Vec::new();
            if let Some(output) = &mut relay.output {
                let _ = timeout(
                    Duration::from_secs(1),
                    output.take(MAX_RELAY_OUTPUT_BYTES).read_to_end(&mut said),
                )
                .await;
            }
            let said = Vec::from_iter(String::from_utf8_lossy(&said).split_whitespace()).join(" ");
            return Err(io::Error::other(format!(
                "cannot start the relay for its network: {said}"
            )));
        };
        if let Some(error) = sockets.failure.take() {
            tracing::warn!(
                workload = workload.label(),
                %error,
                "cluster names do not work in this instance, and other containers can reach it; load Linux's nf_tables"
            );
        }
        let mut sink = None;
        if let Some(relayed) = &self.prober.launch.program.relay {
            let socket = network.socket().await?;
            socket.bind((Ipv4Addr::LOCALHOST, relayed.port).into())?;
            sink = Some((socket.listen(1024)?, relayed.to.clone()));
        }
        let serving = serve_pod(workload.shared.names.clone(), sockets, sink);
        (self.serving, self.prober.network) =
            (Some(AbortOnDropHandle::new(tokio::spawn(serving))), Some(network));
        Ok(())
    }

    /// Returns the endpoints of all ports, or `None` if the program takes no requests.
    pub fn reach(&self) -> Option<Arc<Upstream>> {
        let (launch, program) = (&self.prober.launch, &self.prober.launch.program);
        let owner = |port: u16| {
            let mut groups =
                self.groups.iter().map(|(index, group)| (&program.containers[*index], group));
            let declaring = groups.clone().find(|(container, _)| {
                Some(port) != program.port && container.ports.contains(&port)
            });
            Some(declaring.or_else(|| groups.find(|(container, _)| container.serves))?.1.family())
        };
        let endpoint = |declared: u16, number: u16| {
            let dialer = match &self.prober.network {
                Some(network) => Dialer::Pod(network.clone(), number),
                None => Dialer::Traced(Listener::new(
                    (Ipv4Addr::LOCALHOST, number).into(),
                    owner(declared)?,
                )),
            };
            Some((declared, Arc::new(Endpoint::new(dialer, program.speaks_h2c(Some(declared))))))
        };
        let main = endpoint(program.port?, launch.port_number(None)?);
        let all =
            [main].into_iter().chain(program.more_ports.iter().map(|port| endpoint(*port, *port)));
        Some(Arc::new(Upstream::new(all.collect::<Option<_>>()?)))
    }

    /// Returns once a container or the relay has ended, unless that is one step toward completion.
    pub async fn ended(&mut self) -> End {
        let program = self.prober.launch.program.clone();
        let is_app = |index: usize| program.containers[index].role == Role::App;
        while !self.groups.is_empty() {
            let exits =
                select_all(self.groups.iter_mut().map(|(_, group)| Box::pin(group.exited())));
            let (status, position) = tokio::select! {
                biased;
                (status, position, _) = exits => (status, position),
                Some(_) = OptionFuture::from(self.relay.as_mut().map(Group::exited)) => break,
            };
            let ((index, group), code) =
                (self.groups.remove(position), status.map_or(-1, exit_code));
            self.exited.push(group);
            let is_step = program.completes && code == 0 && is_app(index);
            if !is_step || !self.groups.iter().any(|(index, _)| is_app(*index)) {
                return End::Exited(index, code);
            }
        }
        End::Unhealthy("the relay for its network has ended".into())
    }

    /// Lets the requests finish, runs the hooks and sends SIGTERM, all within the grace period.
    pub async fn stop(&mut self, draining: Option<&Upstream>) {
        let (prober, program) = (self.prober.clone(), self.prober.launch.program.clone());
        let deadline = Instant::now() + program.grace;
        if let Some(upstream) = draining {
            tokio::select! {
                _ = timeout_at(deadline, upstream.drained()) => upstream.hang_up(),
                _ = self.ended() => {}
            }
        }

        let sidecars =
            self.groups.partition_point(|(index, _)| program.containers[*index].role != Role::App);
        let (sidecars, apps) = self.groups.split_at_mut(sidecars);
        join_all(apps.iter_mut().map(|(index, group)| stop(&prober, *index, group, deadline)))
            .await;
        for (index, group) in sidecars.iter_mut().rev() {
            stop(&prober, *index, group, deadline).await;
        }
    }

    /// Kills what is left, and returns once that is gone and its output is collected.
    pub async fn kill(&mut self) {
        join_all(
            self.groups
                .drain(..)
                .map(|(_, group)| group)
                .chain(self.exited.drain(..))
                .map(Group::kill),
        )
        .await;
        let _ =
            timeout(OUTPUT_TIMEOUT, async { while self.collecting.join_next().await.is_some() {} })
                .await;
        if let Some(mut relay) = self.relay.take() {
            // The relay ends once it has no server, also if its container is only now being made.
            OptionFuture::from(self.prober.network.as_ref().map(|network| network.close())).await;
            let _ = timeout(RELAY_EXIT_TIMEOUT, relay.exited()).await;
            relay.kill().await;
        }
    }
}

/// Does what has to be done for a container that has been started before the next may start.
async fn begin(prober: &Prober, container: &Container) -> Result<(), String> {
    if let Some(hook) = &container.post_start {
        prober.runner.running(&prober.launch, container).await;
        let done = timeout(HOOK_TIMEOUT, prober.perform(container, hook)).await;
        let done = done.unwrap_or_else(|_| Err(format!("it takes over {HOOK_TIMEOUT:?}")));
        done.map_err(|why| format!("{} failed: {why}", prober.its(container, "postStart hook")))?;
    }
    if container.role == Role::Sidecar {
        prober.started(container).await?;
    }
    Ok(())
}

async fn stop(prober: &Prober, index: usize, group: &mut Group, deadline: Instant) {
    let container = &prober.launch.program.containers[index];
    if let Some(hook) = &container.pre_stop {
        let _ = timeout_at(deadline, prober.perform(container, hook)).await;
    }
    group.terminate();
    let _ = timeout_at(deadline, group.exited()).await;
}
