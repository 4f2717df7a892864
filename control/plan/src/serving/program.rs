//! Turns a pod spec into a program, with the current contents of its Secrets and ConfigMaps.

use std::time::Duration;

use leat_resources::fields::pod::{
    self, Action, Container, FileSource, Projection, PullPolicy, Security,
};
use leat_resources::kinds::{CONFIG_MAP, SECRET};
use leat_resources::{Admitted, Key, Kind, Lookup};
use leat_serving::program::{
    self, Check, Confinement, Content, File, Image, Mount, Probe, Program, Pull, Role, Variable,
};
use serde_json::{Map, Value, json};

use super::pod_facts::PodFacts;
use crate::PlanError;
use crate::entries::select_entry;

const USUAL_FILE_MODE: u32 = 0o644;

pub(super) struct Translator<'a> {
    pub pod: PodFacts<'a>,
    pub lookup: &'a dyn Lookup,
}

impl Translator<'_> {
    /// `port` is where the program takes requests. `grace` is the termination grace period in
    /// seconds, unless the pod sets its own.
    pub fn program(&self, port: Option<u16>, grace: u32) -> Result<Program, PlanError> {
        let (pod, mut containers) = (self.pod.spec, Vec::new());
        for container in &pod.init_containers {
            let role = if container.restart_policy.is_empty() { Role::Init } else { Role::Sidecar };
            containers.push(program::Container { role, ..self.container(container, port)? });
        }
        for (index, container) in pod.containers.iter().enumerate() {
            containers.push(program::Container {
                serves: index == pod.serving(port),
                ..self.container(container, port)?
            });
        }
        let h2c = pod
            .containers
            .iter()
            .flat_map(|container| &container.ports)
            .filter(|declared| declared.name == "h2c");
        let h2c = h2c.filter_map(|declared| {
            Some(declared.container_port).filter(|number| *number != 0).or(port)
        });
        let aliases = pod
            .host_aliases
            .iter()
            .flat_map(|alias| alias.hostnames.iter().map(|name| (name.clone(), alias.ip.clone())));
        Ok(Program {
            follows_port: containers.iter().all(|container| container.image.is_none()),
            containers,
            namespace: self.pod.namespace.to_owned(),
            port,
            h2c_ports: h2c.collect(),
            host_aliases: aliases.collect(),
            grace: Duration::from_secs(
                pod.termination_grace_period_seconds.unwrap_or(grace).into(),
            ),
            ..Program::default()
        })
    }

    fn container(
        &self,
        container: &Container,
        port: Option<u16>,
    ) -> Result<program::Container, PlanError> {
        let probe =
            |given: &Option<pod::Probe>| given.as_ref().map(|given| probe(given, container, port));
        let hook =
            |given: &Option<Action>| given.as_ref().map(|given| check(given, container, port));
        // Knative's default readiness probe is dropped, since Leat checks the port anyway.
        let is_usual =
            |given: &pod::Probe| given.period_seconds == 0 && given.initial_delay_seconds == 0;
        let readiness = probe(&container.readiness_probe).filter(|readiness| {
            readiness.check != Check::Tcp { port: None }
                || !container.readiness_probe.as_ref().is_some_and(is_usual)
        });
        Ok(program::Container {
            name: container.name.clone(),
            image: (!container.image.is_empty()).then(|| self.image(container)).transpose()?,
            command: container.command.clone(),
            args: container.args.clone(),
            working_dir: Some(container.working_dir.clone()).filter(|folder| !folder.is_empty()),
            env: self.variables(container)?,
            ports: container.ports.iter().map(|declared| declared.container_port).collect(),
            mounts: container
                .volume_mounts
                .iter()
                .map(|mount| self.mount(mount, container))
                .collect::<Result<_, _>>()?,
            startup: probe(&container.startup_probe),
            readiness,
            liveness: probe(&container.liveness_probe),
            post_start: hook(&container.lifecycle.post_start),
            pre_stop: hook(&container.lifecycle.pre_stop),
            ..Default::default()
        })
    }

    fn variables(&self, container: &Container) -> Result<Vec<(String, Variable)>, PlanError> {
        let mut variables = Vec::new();
        for source in &container.env_from {
            for (kind, whole) in
                [(&SECRET, &source.secret_ref), (&CONFIG_MAP, &source.config_map_ref)]
            {
                let found = whole
                    .as_ref()
                    .map(|whole| self.find(kind, &whole.name, whole.optional))
                    .transpose()?;
                let entries = found.iter().flatten().flat_map(|found| found.entries());
                variables.extend(entries.map(|(name, text)| {
                    (format!("{}{name}", source.prefix), Variable::Verbatim(text))
                }));
            }
        }
        for pod::Variable { name, value, value_from: from } in &container.env {
            let select =
                |kind, selector| select_entry(kind, self.pod.namespace, selector, self.lookup);
            let variable = match (&from.secret_key_ref, &from.config_map_key_ref, &from.field_ref) {
                (Some(selector), ..) => select(&SECRET, selector)?.map(Variable::Verbatim),
                (_, Some(selector), _) => select(&CONFIG_MAP, selector)?.map(Variable::Verbatim),
                (.., Some(field)) => self.pod.field(field),
                _ if let Some(resource) = &from.resource_field_ref => {
                    self.pod.resource(resource, container)
                }
                _ => Some(Variable::Template(value.clone())),
            };
            variables.extend(variable.map(|variable| (name.clone(), variable)));
        }
        Ok(variables)
    }

    fn image(&self, container: &Container) -> Result<Image, PlanError> {
        Ok(Image {
            reference: container.image.clone(),
            pull: match container.image_pull_policy {
                Some(PullPolicy::Always) => Pull::Always,
                Some(PullPolicy::Never) => Pull::Never,
                Some(PullPolicy::IfNotPresent) | None => Pull::IfNotPresent,
            },
            pinned: None,
            credentials: self.pull_credentials()?,
            confinement: confinement(container, &self.pod.spec.security_context),
        })
    }

    /// A Secret that is missing is passed over, as in Kubernetes, since the image may need none.
    fn pull_credentials(&self) -> Result<Option<String>, PlanError> {
        let mut registries = Map::new();
        for named in self.pod.spec.image_pull_secrets.iter().rev() {
            let Some(secret) = self.find(&SECRET, &named.name, true)? else { continue };
            let config: Option<Value> =
                secret.entry(".dockerconfigjson").and_then(|json| serde_json::from_str(&json).ok());
            let Some(Value::Object(own)) = config.as_ref().and_then(|config| config.get("auths"))
            else {
                let next = "make it with `kubectl create secret docker-registry`";
                return Err(format!(
                    "{} has no .dockerconfigjson with auths; {next}",
                    secret.key()
                )
                .into());
            };
            registries.extend(own.clone());
        }
        Ok((!registries.is_empty()).then(|| json!({"auths": registries}).to_string()))
    }

    fn mount(&self, mount: &pod::VolumeMount, container: &Container) -> Result<Mount, PlanError> {
        let volume = self.pod.spec.volumes.iter().find(|volume| volume.name == mount.name);
        let mut files = None;
        if let Some(volume) = volume.filter(|volume| volume.empty_dir.is_none()) {
            let mode = volume.projected.as_ref().and_then(|projected| projected.default_mode);
            let sources = volume
                .projected
                .iter()
                .flat_map(|projected| &projected.sources)
                .chain([&volume.files]);
            let all = sources
                .map(|source| self.project(source, mode.unwrap_or(USUAL_FILE_MODE), container));
            files = Some(all.collect::<Result<Vec<_>, _>>()?.concat());
        }
        Ok(Mount {
            volume: mount.name.clone(),
            sub_path: mount.sub_path.clone(),
            path: mount.mount_path.clone(),
            read_only: mount.read_only || files.is_some(),
            files,
        })
    }

    fn project(
        &self,
        source: &Projection,
        mode: u32,
        container: &Container,
    ) -> Result<Vec<File>, PlanError> {
        match (&source.secret, &source.config_map, &source.downward_api) {
            (Some(secret), ..) => self.files(&SECRET, secret, mode),
            (_, Some(config_map), _) => self.files(&CONFIG_MAP, config_map, mode),
            (.., Some(downward)) => {
                let files = downward.items.iter().filter_map(|item| {
                    let field = item.field_ref.as_ref().and_then(|field| self.pod.field(field));
                    let value = field.or_else(|| {
                        self.pod.resource(item.resource_field_ref.as_ref()?, container)
                    })?;
                    Some(File {
                        path: item.path.clone(),
                        mode: item.mode.or(downward.default_mode).unwrap_or(mode),
                        content: Content::Of(value),
                    })
                });
                Ok(files.collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    fn files(
        &self,
        kind: &'static Kind,
        source: &FileSource,
        usual_mode: u32,
    ) -> Result<Vec<File>, PlanError> {
        let Some(found) = self.find(kind, source.source_name(), source.optional)? else {
            return Ok(Vec::new());
        };
        let file = |path: &str, mode: Option<u32>, content| File {
            path: path.to_owned(),
            mode: mode.or(source.default_mode).unwrap_or(usual_mode),
            content: Content::Bytes(content),
        };
        if source.items.is_empty() {
            return Ok(found
                .entry_bytes()
                .map(|(name, content)| file(name, None, content))
                .collect());
        }
        let pick =
            |item: &pod::FileItem| match found.entry_bytes().find(|(name, _)| *name == item.key) {
                Some((_, content)) => Some(Ok(file(&item.path, item.mode, content))),
                None if source.optional => None,
                None => Some(Err(PlanError::Invalid(format!(
                    "{} has no entry {:?}; add it",
                    found.key(),
                    item.key
                )))),
            };
        source.items.iter().filter_map(pick).collect()
    }

    fn find(
        &self,
        kind: &'static Kind,
        name: &str,
        optional: bool,
    ) -> Result<Option<Admitted>, PlanError> {
        let key = Key::new(kind, self.pod.namespace, name);
        match self.lookup.get(&key) {
            None if !optional => Err(PlanError::Missing(key)),
            found => Ok(found),
        }
    }
}

fn confinement(container: &Container, pod: &Security) -> Confinement {
    let security = &container.security_context;
    let limit =
        |name: &str| container.resources.limits.get(name)?.get().filter(|limit| *limit > 0.0);
    Confinement {
        cores: limit("cpu"),
        requested_cores: container.resources.requests.get("cpu").and_then(|request| request.get()),
        memory_bytes: limit("memory").map(|bytes| bytes as u64),
        user: security.run_as_user.or(pod.run_as_user),
        group: security.run_as_group.or(pod.run_as_group),
        refuses_root: security.run_as_non_root.or(pod.run_as_non_root).unwrap_or(false),
        read_only_root: security.read_only_root_filesystem,
        no_new_privileges: security.allow_privilege_escalation == Some(false),
        added_capabilities: security.capabilities.add.clone(),
        dropped_capabilities: security.capabilities.drop.clone(),
    }
}

fn check(action: &Action, container: &Container, served: Option<u16>) -> Check {
    let port =
        container.port_number(action.port()).ok().flatten().filter(|port| Some(*port) != served);
    match action {
        Action { http_get: Some(get), .. } => Check::Http {
            port,
            path: format!("/{}", get.path.trim_start_matches('/')),
            headers: get
                .http_headers
                .iter()
                .map(|header| (header.name.clone(), header.value.clone()))
                .collect(),
        },
        Action { grpc: Some(grpc), .. } => Check::Grpc { port, service: grpc.service.clone() },
        Action { exec: Some(exec), .. } => Check::Exec(exec.command.clone()),
        Action { sleep: Some(sleep), .. } => {
            Check::Sleep(Duration::from_secs(sleep.seconds.into()))
        }
        _ => Check::Tcp { port },
    }
}

fn probe(given: &pod::Probe, container: &Container, served: Option<u16>) -> Probe {
    let or = |given: u32, usual: u32| if given == 0 { usual } else { given };
    let seconds = |count: u32| Duration::from_secs(count.into());
    Probe {
        check: check(&given.action, container, served),
        initial_delay: seconds(given.initial_delay_seconds),
        period: seconds(or(given.period_seconds, 10)),
        timeout: seconds(or(given.timeout_seconds, 1)),
        successes: or(given.success_threshold, 1),
        failures: or(given.failure_threshold, 3),
    }
}
