//! One run of an instance: what was started, and how it is reached.

use std::io;
use std::process::ExitStatus;
use std::sync::Arc;

use leat_platform::unblock;
use tokio_util::sync::CancellationToken;

use crate::proxy::{Endpoint, Upstream};
use crate::runner::{Group, Launch, Listener, Relay, Runner};

pub(super) struct Run {
    pub group: Group,
    relay: Option<Relay>,
}

impl Run {
    /// Returns `None` if the instance is retired before the program starts.
    pub async fn start(
        runner: &Arc<dyn Runner>,
        launch: &Arc<Launch>,
        retired: &CancellationToken,
    ) -> io::Result<Option<Self>> {
        let (relay_runner, relay_launch) = (runner.clone(), launch.clone());
        let mut relay = match launch.program.image {
            Some(_) => unblock(move || relay_runner.start_relay(&relay_launch))
                .await
                .map_err(io::Error::other)??,
            None => None,
        };
        let start = async {
            if let Some(relay) = &mut relay
                && retired.run_until_cancelled(relay.listens()).await.transpose()?.is_none()
            {
                return Ok(None);
            }
            let (runner, launch) = (runner.clone(), launch.clone());
            unblock(move || runner.start(&launch)).await.map_err(io::Error::other)?.map(Some)
        };
        match start.await {
            Ok(Some(group)) => Ok(Some(Self { group, relay })),
            not_started => {
                if let Some(relay) = relay {
                    relay.group.kill().await;
                }
                not_started.map(|_| None)
            }
        }
    }

    /// Returns the listener on the main port and the endpoints of all ports, or `None` if the
    /// program takes no requests.
    pub fn reach(
        &self,
        runner: &dyn Runner,
        launch: &Launch,
    ) -> Option<(Arc<Listener>, Arc<Upstream>)> {
        let (program, holder) = (&launch.program, runner.holder(launch, &self.group));
        let listener = |port| Some(Listener::new(launch.ports.address(port)?, holder.clone()));
        let endpoint = |port: u16, listener| {
            (port, Arc::new(Endpoint::new(listener, program.speaks_h2c(Some(port)))))
        };
        let main = listener(None)?;
        let mut all = vec![endpoint(program.port?, main.clone())];
        for &port in &program.more_ports {
            all.push(endpoint(port, listener(Some(port))?));
        }
        Some((main, Arc::new(Upstream::new(all))))
    }

    /// Gives the program's status, or `None` if its relay ended first.
    pub async fn ended(&mut self) -> Option<io::Result<ExitStatus>> {
        let Some(relay) = &mut self.relay else { return Some(self.group.exited().await) };
        tokio::select! {
            biased;
            status = self.group.exited() => Some(status),
            _ = relay.group.exited() => None,
        }
    }

    /// Kills the program and its relay, and returns once both are gone.
    pub async fn kill(self) {
        self.group.kill().await;
        if let Some(relay) = self.relay {
            relay.group.kill().await;
        }
    }
}
