//! What runs for a Revision, a Deployment or a Job.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use leat_resources::fields::pod::{EVENT_VOLUME, PodSpec, TemplateMetadata, USUAL_PORT};
use leat_resources::kinds::jobs::JobSpec;
use leat_resources::kinds::serving::{PROGRESS_DEADLINE, RevisionSpec, labels};
use leat_resources::kinds::sources::SinkBindingSpec;
use leat_resources::kinds::workloads::DeploymentSpec;
use leat_resources::kinds::{KNATIVE_SERVICE, SINK_BINDING};
use leat_resources::serving_config::{self, AUTOSCALER, Autoscaling, parse_duration};
use leat_resources::settings::{SOURCE, TOKEN_SECRET};
use leat_resources::{Admitted, FieldPath, Key, Object, Report, Truth};
use leat_serving::program::{
    Container, Content, File, Mount, Program, RelayedPort, Source, Variable,
};
use leat_serving::{JobLimits, Metric, Pinned, Scaling, Timeouts, WorkloadSpec};
use serde_json::{Value, json};
use url::{Host, Position, Url};

use super::Routing;
use super::pod_facts::PodFacts;
use super::ports::{main_port, served_ports};
use super::program::Translator;
use crate::{Address, Addresses, PlanError, Resolver, path_of};

/// This key in a Revision's `status.annotations` says that it has been ready, so it need not be
/// started to check that after a restart.
pub const HAS_BEEN_READY: &str = "leat.dev/has-been-ready";

const USUAL_PROGRESS_DEADLINE: Duration = Duration::from_secs(600);
const USUAL_GRACE_SECONDS: u32 = 30;
const USUAL_BACKOFF_LIMIT: u32 = 6;
const USUAL_EVENT_PATH: &str = "/etc/jobsink-event";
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
    /// Returns the path at which a program of that namespace reaches the endpoint at that path without a token.
    pub trusted_path: &'a (dyn Fn(&str, &str) -> String + Sync),
}

impl Planner<'_> {
    pub fn revision(
        &self,
        revision: &Admitted,
        routing: &Routing,
    ) -> Result<WorkloadSpec, PlanError> {
        let (spec, metadata): (RevisionSpec, _) = (revision.spec(), &revision.metadata);
        let given = spec
            .pod
            .containers
            .get(spec.pod.serving(None))
            .and_then(|container| container.ports.first());
        let port =
            given.map(|port| port.container_port).filter(|port| *port != 0).unwrap_or(USUAL_PORT);
        let mut program = self
            .translator(revision, &spec.pod, &pod_labels(revision), &metadata.annotations)
            .program(Some(port), spec.timeout_seconds)?;
        program.follows_port = true;
        let names = [
            ("K_SERVICE", revision.label(labels::SERVICE)),
            ("K_CONFIGURATION", revision.label(labels::CONFIGURATION)),
            ("K_REVISION", &metadata.name),
        ];
        set_variables(&mut program, names.map(|(name, value)| (name, value.to_owned())));
        for container in &mut program.containers {
            container
                .image
                .iter_mut()
                .for_each(|image| image.pinned = pinned(revision, &container.name));
        }
        let source = revision.setting(&SOURCE).and_then(|folder| std::path::absolute(folder).ok());
        program.source = source.map(|folder| Source {
            folder,
            id: metadata.uid.clone(),
            is_copied: revision.status.annotation(HAS_BEEN_READY).is_some(),
        });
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
            job: None,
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
            let TemplateMetadata { labels, annotations, .. } = &pod.metadata;
            let mut program = self
                .translator(deployment, &pod.spec, labels, annotations)
                .program(port, USUAL_GRACE_SECONDS)?;
            program.stops_first = deployment.text("spec.strategy.type") == "Recreate";
            let targets = served.iter().map(|served| served.target);
            program.more_ports = targets.filter(|target| Some(*target) != port).collect();
            let ports = json!([port, program.more_ports]);
            let bound = self.bind(&mut program, binding.as_ref())?;
            Ok(WorkloadSpec {
                incarnation: json!([deployment.get("spec.template"), ports, bound]).to_string(),
                ..fixed(deployment, program, spec.replicas as usize)
            })
        };
        Some(plan())
    }

    /// `event` is that of a JobSink's Job, in the JSON format.
    pub fn job(&self, job: &Admitted, event: Option<&[u8]>) -> Result<WorkloadSpec, PlanError> {
        let spec = JobSpec::of(job)?;
        let (labels, annotations) = (spec.pod_labels(job), &spec.template.metadata.annotations);
        let program = self
            .translator(job, &spec.template.spec, &labels, annotations)
            .program(None, USUAL_GRACE_SECONDS)?;
        let mut program = Program { completes: true, ..program };
        if let Some(event) = event {
            program.containers.iter_mut().for_each(|container| give_event(container, event));
        }

        let limits = JobLimits {
            retries: spec.backoff_limit.unwrap_or(USUAL_BACKOFF_LIMIT),
            failures: job.status.number("failed") as u32,
            deadline: spec.deadline(job),
        };
        Ok(WorkloadSpec { job: Some(limits), ..fixed(job, program, 1) })
    }

    fn translator<'a>(
        &'a self,
        owner: &'a Object,
        spec: &'a PodSpec,
        labels: &'a BTreeMap<String, String>,
        annotations: &'a BTreeMap<String, String>,
    ) -> Translator<'a> {
        let pod = PodFacts { spec, namespace: &owner.metadata.namespace, labels, annotations };
        Translator { pod, lookup: self.resolver.lookup }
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
            Address::Internal { endpoint, .. } => {
                let (path, found) = (path_of(&endpoint), self.resolver.lookup.get(&endpoint));
                match found.and_then(|found| found.setting(&TOKEN_SECRET)) {
                    Some(_) => format!(
                        "http://{here}{}",
                        (self.trusted_path)(&binding.metadata.namespace, &path)
                    ),
                    None => format!("http://{here}{path}"),
                }
            }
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

/// The labels of a Revision's instances.
pub fn pod_labels(revision: &Object) -> BTreeMap<String, String> {
    let mut labels = revision.metadata.labels.clone();
    labels.remove(labels::ROUTING_STATE);
    labels.insert(labels::REVISION.into(), revision.metadata.name.clone());
    labels
}

/// A workload that is not scaled with its load.
fn fixed(owner: &Object, program: Program, instances: usize) -> WorkloadSpec {
    WorkloadSpec {
        prefix: owner.metadata.name.chars().take(200).collect(),
        program: Arc::new(program),
        incarnation: String::new(),
        scaling: Scaling::fixed(instances),
        concurrency: usize::MAX,
        pace: usize::MAX,
        timeouts: Timeouts { total: DEPLOYMENT_TIMEOUT, response_start: None, idle: None },
        is_routed: true,
        needs_initial_scale: false,
        progress_deadline: None,
        job: None,
    }
}

fn give_event(container: &mut Container, event: &[u8]) {
    let own = container.mounts.iter().position(|mount| mount.volume == EVENT_VOLUME);
    let path = own.map_or(USUAL_EVENT_PATH.into(), |own| container.mounts.remove(own).path);
    let folder = match container.image {
        Some(_) => Variable::Verbatim(path.clone()),
        None => Variable::VolumeFolder(EVENT_VOLUME.into()),
    };
    let file = File { path: "event".into(), mode: 0o644, content: Content::Bytes(event.to_vec()) };
    container.mounts.push(Mount {
        volume: EVENT_VOLUME.into(),
        sub_path: String::new(),
        path,
        read_only: true,
        files: Some(vec![file]),
    });
    let variables = [
        ("K_EVENT_PATH".into(), folder),
        ("K_EXECUTION_MODE".into(), Variable::Verbatim("batch".into())),
    ];
    container.env.splice(..0, variables);
}

/// Adds each variable twice: first, so that the program's own variables can refer to it, and last,
/// so that none of them overrides it.
fn set_variables<'a>(
    program: &mut Program,
    variables: impl IntoIterator<Item = (&'a str, String)>,
) {
    for (name, value) in variables {
        let variable = (name.to_owned(), Variable::Verbatim(value));
        for container in &mut program.containers {
            container.env.insert(0, variable.clone());
            container.env.push(variable.clone());
        }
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
    let is_free = |port: &u16| {
        program.port != Some(*port)
            && !program.more_ports.contains(port)
            && program.containers.iter().all(|container| !container.ports.contains(port))
    };
    let port = (FIRST_RELAY_PORT..=u16::MAX)
        .find(is_free)
        .filter(|_| is_loopback && program.has_images())?;
    let to = format!("{}:{}", url.host_str()?, url.port_or_known_default()?);
    if url.domain().is_none() {
        url.set_ip_host(Ipv4Addr::LOCALHOST.into()).ok()?;
    }
    url.set_port(Some(port)).ok()?;
    program.relay = Some(RelayedPort { port, to });
    Some(url.into())
}

fn pinned(revision: &Object, name: &str) -> Option<Pinned> {
    let lists = ["containerStatuses", "initContainerStatuses"]
        .into_iter()
        .filter_map(|list| revision.status.fields.get(list)?.as_array());
    let container: &Value = lists.flatten().find(|container| container["name"] == name)?;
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
