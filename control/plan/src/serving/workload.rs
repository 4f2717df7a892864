//! What runs for a Revision or a Deployment.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use leat_resources::fields::pod::USUAL_PORT;
use leat_resources::kinds::serving::{PROGRESS_DEADLINE, RevisionSpec, labels};
use leat_resources::kinds::sources::SinkBindingSpec;
use leat_resources::kinds::workloads::DeploymentSpec;
use leat_resources::kinds::{KNATIVE_SERVICE, SINK_BINDING};
use leat_resources::serving_config::{self, AUTOSCALER, Autoscaling, parse_duration};
use leat_resources::{Admitted, FieldPath, Key, Object, Report, Truth};
use leat_serving::program::{Program, RelayedPort, Variable};
use leat_serving::{Metric, Pinned, Scaling, Timeouts, WorkloadSpec};
use serde_json::{Value, json};
use url::{Host, Position, Url};

use super::Routing;
use super::ports::{main_port, served_ports};
use super::program::Translator;
use crate::{Address, Addresses, PlanError, Resolver, path_of};

/// This key in a Revision's `status.annotations` says that it has been ready, so it need not be
/// started to check that after a restart.
pub const HAS_BEEN_READY: &str = "leat.dev/has-been-ready";

const USUAL_PROGRESS_DEADLINE: Duration = Duration::from_secs(600);
const USUAL_GRACE_SECONDS: u32 = 30;
/// How many events an instance gets at once if its autoscaling target is not a concurrency.
const USUAL_PACE: usize = 100;
const DEPLOYMENT_TIMEOUT: Duration = Duration::from_secs(600);
/// Knative keeps this port for its sidecar, so images leave it free.
const FIRST_RELAY_PORT: u16 = 8012;

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub resolver: Resolver<'a>,
    /// Returns the path on the main listener at which a program reaches the `Entrance` of that
    /// name.
    pub inside_path: &'a (dyn Fn(&str) -> String + Sync),
}

impl Planner<'_> {
    pub fn revision(
        &self,
        revision: &Admitted,
        routing: &Routing,
    ) -> Result<WorkloadSpec, PlanError> {
        let (spec, metadata): (RevisionSpec, _) = (revision.spec(), &revision.metadata);
        let given = spec.pod.containers.first().and_then(|container| container.ports.first());
        let port =
            given.map(|port| port.container_port).filter(|port| *port != 0).unwrap_or(USUAL_PORT);
        let mut program =
            self.translator(revision).program(&spec.pod, Some(port), spec.timeout_seconds)?;
        program.follows_port = true;
        let names = [
            ("K_SERVICE", revision.label(labels::SERVICE)),
            ("K_CONFIGURATION", revision.label(labels::CONFIGURATION)),
            ("K_REVISION", &metadata.name),
        ];
        set_variables(&mut program, names.map(|(name, value)| (name, value.to_owned())));
        program.image.iter_mut().for_each(|image| image.pinned = pinned(revision));
        let service =
            Key::new(&KNATIVE_SERVICE, &metadata.namespace, revision.label(labels::SERVICE));
        let binding =
            self.resolver.lookup.get(&service).and_then(|service| self.binding_of(&service));
        let incarnation = self.bind(&mut program, binding.as_ref())?;

        let config = self.resolver.lookup.get(&serving_config::key(AUTOSCALER));
        let (limit, ignored) = (spec.container_concurrency, &mut Report::default());
        let autoscaling = Autoscaling::of(
            &metadata.annotations,
            limit,
            config.as_deref(),
            &FieldPath::default(),
            ignored,
        );
        let concurrency = if limit == 0 { usize::MAX } else { limit as usize };
        let seconds = |count: u32| (count > 0).then(|| Duration::from_secs(count.into()));
        let has_failed = revision.status.ready().is_some_and(|ready| ready.status == Truth::False);
        Ok(WorkloadSpec {
            prefix: format!("{}-deployment", metadata.name),
            program: Arc::new(program),
            incarnation,
            concurrency,
            pace: concurrency.min(if autoscaling.is_rps {
                USUAL_PACE
            } else {
                autoscaling.target.ceil() as usize
            }),
            scaling: scaling(&autoscaling),
            timeouts: Timeouts {
                total: seconds(spec.timeout_seconds).unwrap_or(DEPLOYMENT_TIMEOUT),
                response_start: seconds(spec.response_start_timeout_seconds),
                idle: seconds(spec.idle_timeout_seconds),
            },
            is_routed: routing.is_routed(),
            needs_initial_scale: revision.status.annotation(HAS_BEEN_READY).is_none()
                && (routing.is_routed() || routing.is_latest || !has_failed),
            progress_deadline: revision
                .annotation(PROGRESS_DEADLINE)
                .and_then(parse_duration)
                .or(Some(USUAL_PROGRESS_DEADLINE)),
        })
    }

    /// Returns `None` if no Service or SinkBinding selects the Deployment.
    pub fn deployment(&self, deployment: &Admitted) -> Option<Result<WorkloadSpec, PlanError>> {
        let (served, binding) =
            (served_ports(deployment, self.resolver), self.binding_of(deployment));
        if served.is_none() && binding.is_none() {
            return None;
        }
        let plan = || {
            let (spec, served) = (deployment.spec::<DeploymentSpec>(), served.unwrap_or_default());
            let (pod, port) = (spec.pod()?, main_port(&served, &spec));
            let mut program =
                self.translator(deployment).program(&pod, port, USUAL_GRACE_SECONDS)?;
            let targets = served.iter().map(|served| served.target);
            program.more_ports = targets.filter(|target| Some(*target) != port).collect();
            let ports = json!([port, program.more_ports]);
            let bound = self.bind(&mut program, binding.as_ref())?;
            Ok(WorkloadSpec {
                prefix: deployment.metadata.name.chars().take(200).collect(),
                program: Arc::new(program),
                incarnation: json!([deployment.get("spec.template"), ports, bound]).to_string(),
                scaling: Scaling::fixed(spec.replicas as usize),
                concurrency: usize::MAX,
                pace: usize::MAX,
                timeouts: Timeouts { total: DEPLOYMENT_TIMEOUT, response_start: None, idle: None },
                is_routed: true,
                needs_initial_scale: false,
                progress_deadline: None,
            })
        };
        Some(plan())
    }

    fn translator<'a>(&'a self, owner: &'a Object) -> Translator<'a> {
        Translator { namespace: &owner.metadata.namespace, lookup: self.resolver.lookup }
    }

    fn binding_of(&self, subject: &Object) -> Option<Admitted> {
        let bindings = self.resolver.lookup.list(&SINK_BINDING, Some(&subject.metadata.namespace));
        bindings
            .into_iter()
            .find(|binding| binding.spec::<SinkBindingSpec>().subject.selects(subject))
    }

    /// Sets the program's variables from the SinkBinding. Returns a text that changes whenever
    /// their values do.
    fn bind(&self, program: &mut Program, binding: Option<&Admitted>) -> Result<String, PlanError> {
        let Some(binding) = binding else { return Ok(String::new()) };
        let source = binding.spec::<SinkBindingSpec>().source;
        // The external URL is not used here, since it may not be reachable from this machine.
        let Addresses { listen, plain_listen, .. } = *self.resolver.addresses;
        let here = plain_listen.unwrap_or(Addresses::reachable(listen));
        let sink = match self.resolver.resolve(&source.sink, binding)? {
            Address::Internal { endpoint, .. } => format!("http://{here}{}", path_of(&endpoint)),
            Address::Served { name, url } => format!(
                "http://{here}{}{}",
                (self.inside_path)(&name),
                &url[Position::BeforePath..]
            ),
            Address::External { url, .. } => url.into(),
        };
        let relayed = relay_to(&sink, program);
        let extensions = &source.ce_overrides.extensions;
        let overrides = if extensions.is_empty() {
            String::new()
        } else {
            json!({"extensions": extensions}).to_string()
        };
        let given = [
            ("K_SINK", relayed.or(Some(sink.clone()))),
            ("K_CE_OVERRIDES", Some(overrides)),
            ("K_CA_CERTS", source.sink.ca_certs),
        ];
        let summary = format!("{sink} {given:?}");
        set_variables(program, given.into_iter().filter_map(|(name, value)| Some((name, value?))));
        Ok(summary)
    }
}

/// Adds each variable twice: first, so that the program's own variables can refer to it, and last,
/// so that none of them overrides it.
fn set_variables<'a>(
    program: &mut Program,
    variables: impl IntoIterator<Item = (&'a str, String)>,
) {
    for (name, value) in variables {
        let variable = (name.to_owned(), Variable::Verbatim(value));
        program.env.insert(0, variable.clone());
        program.env.push(variable);
    }
}

/// A container has its own loopback interface, so a sink on the host's loopback is relayed to a
/// port in the container. Returns the URL to use in that case.
fn relay_to(sink: &str, program: &mut Program) -> Option<String> {
    let mut url = Url::parse(sink).ok()?;
    let is_loopback = match url.host()? {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(ip) => ip.is_loopback(),
        Host::Ipv6(ip) => ip.is_loopback(),
    };
    let port = (FIRST_RELAY_PORT..=u16::MAX)
        .find(|port| program.port != Some(*port) && !program.other_ports().contains(port))?;
    let image = program.image.as_mut().filter(|_| is_loopback)?;
    let to = format!("{}:{}", url.host_str()?, url.port_or_known_default()?);
    if url.domain().is_none() {
        url.set_ip_host(Ipv4Addr::LOCALHOST.into()).ok()?;
    }
    url.set_port(Some(port)).ok()?;
    image.relay = Some(RelayedPort { port, to });
    Some(url.into())
}

fn pinned(revision: &Object) -> Option<Pinned> {
    let container: &Value = revision.status.fields.get("containerStatuses")?.get(0)?;
    Some(Pinned {
        digest: container["imageDigest"].as_str()?.to_owned(),
        id: container["imageID"].as_str()?.to_owned(),
    })
}

fn scaling(autoscaling: &Autoscaling) -> Scaling {
    Scaling {
        metric: if autoscaling.is_rps { Metric::Rps } else { Metric::Concurrency },
        target: autoscaling.target * autoscaling.utilization,
        window: autoscaling.window,
        panic_window: (autoscaling.window as f64 * autoscaling.panic_window_share).round() as u64,
        panic_threshold: autoscaling.panic_threshold,
        up_rate: autoscaling.up_rate,
        down_rate: autoscaling.down_rate,
        down_delay: autoscaling.down_delay,
        last_instance_stays: autoscaling.retention,
        min: autoscaling.min,
        max: autoscaling.max.unwrap_or(usize::MAX),
        initial: autoscaling.initial,
        activation: autoscaling.activation,
    }
}
