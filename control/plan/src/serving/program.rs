//! Turns a pod spec into a program, with the current contents of its Secrets and ConfigMaps.

use std::time::Duration;

use leat_resources::fields::pod::{self, Container, FileSource, PodSpec, PullPolicy, Security};
use leat_resources::kinds::{CONFIG_MAP, SECRET};
use leat_resources::{Admitted, Key, Kind, Lookup};
use leat_serving::program::{
    Check, Confinement, File, Image, Mount, Probe, Program, Pull, Variable,
};

use crate::PlanError;
use crate::entries::select_entry;

const USUAL_FILE_MODE: u32 = 0o644;

pub(super) struct Translator<'a> {
    pub namespace: &'a str,
    pub lookup: &'a dyn Lookup,
}

impl Translator<'_> {
    /// `port` is where the program takes requests. `grace` is the termination grace period in
    /// seconds, unless the pod sets its own.
    pub fn program(
        &self,
        pod: &PodSpec,
        port: Option<u16>,
        grace: u32,
    ) -> Result<Program, PlanError> {
        let container = pod.containers.first().ok_or("it has no container")?;
        let image =
            (!container.image.is_empty()).then(|| self.image(pod, container)).transpose()?;
        let probe =
            |given: &Option<pod::Probe>| given.as_ref().map(|given| probe(given, container, port));
        // Knative's default readiness probe is dropped, since Leat checks the port anyway.
        let is_usual = |given: &pod::Probe| {
            given.tcp_socket.is_some()
                && given.period_seconds == 0
                && given.initial_delay_seconds == 0
        };
        let readiness = probe(&container.readiness_probe).filter(|readiness| {
            readiness.check != Check::Tcp { port: None }
                || !container.readiness_probe.as_ref().is_some_and(is_usual)
        });
        let h2c = container.ports.iter().filter(|declared| declared.name == "h2c");
        let h2c = h2c.filter_map(|declared| {
            Some(declared.container_port).filter(|number| *number != 0).or(port)
        });
        Ok(Program {
            follows_port: image.is_none(),
            image,
            command: container.command.clone(),
            args: container.args.clone(),
            working_dir: Some(container.working_dir.clone()).filter(|folder| !folder.is_empty()),
            env: self.variables(container)?,
            port,
            more_ports: Default::default(),
            h2c_ports: h2c.collect(),
            startup: probe(&container.startup_probe),
            readiness,
            liveness: probe(&container.liveness_probe),
            grace: Duration::from_secs(
                pod.termination_grace_period_seconds.unwrap_or(grace).into(),
            ),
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
            let select = |kind, selector| select_entry(kind, self.namespace, selector, self.lookup);
            let variable = match (&from.secret_key_ref, &from.config_map_key_ref, &from.field_ref) {
                (Some(selector), ..) => select(&SECRET, selector)?.map(Variable::Verbatim),
                (_, Some(selector), _) => select(&CONFIG_MAP, selector)?.map(Variable::Verbatim),
                (.., Some(field)) if field.field_path == "metadata.name" => {
                    Some(Variable::InstanceName)
                }
                (.., Some(_)) => Some(Variable::Verbatim(self.namespace.to_owned())),
                _ => Some(Variable::Template(value.clone())),
            };
            variables.extend(variable.map(|variable| (name.clone(), variable)));
        }
        Ok(variables)
    }

    fn image(&self, pod: &PodSpec, container: &Container) -> Result<Image, PlanError> {
        let mut mounts = Vec::new();
        for mount in &container.volume_mounts {
            let volume = pod.volumes.iter().find(|volume| volume.name == mount.name);
            let source = volume.and_then(|volume| {
                (volume.secret.as_ref().map(|source| (&SECRET, source)))
                    .or(volume.config_map.as_ref().map(|source| (&CONFIG_MAP, source)))
            });
            mounts.push(Mount {
                volume: mount.name.clone(),
                sub_path: mount.sub_path.clone(),
                path: mount.mount_path.clone(),
                read_only: mount.read_only || source.is_some(),
                files: source.map(|(kind, source)| self.files(kind, source)).transpose()?,
            });
        }
        Ok(Image {
            reference: container.image.clone(),
            pull: match container.image_pull_policy {
                Some(PullPolicy::Always) => Pull::Always,
                Some(PullPolicy::Never) => Pull::Never,
                Some(PullPolicy::IfNotPresent) | None => Pull::IfNotPresent,
            },
            pinned: None,
            relay: None,
            mounts,
            confinement: confinement(container, &pod.security_context),
        })
    }

    fn files(&self, kind: &'static Kind, source: &FileSource) -> Result<Vec<File>, PlanError> {
        let Some(found) = self.find(kind, source.source_name(), source.optional)? else {
            return Ok(Vec::new());
        };
        let file = |path: &str, mode: Option<u32>, content| File {
            path: path.to_owned(),
            mode: mode.or(source.default_mode).unwrap_or(USUAL_FILE_MODE),
            content,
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
        let key = Key::new(kind, self.namespace, name);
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

fn probe(given: &pod::Probe, container: &Container, served: Option<u16>) -> Probe {
    let port =
        container.port_number(given.port()).ok().flatten().filter(|port| Some(*port) != served);
    let or = |given: u32, usual: u32| if given == 0 { usual } else { given };
    let seconds = |count: u32| Duration::from_secs(count.into());
    Probe {
        check: match (&given.http_get, &given.exec) {
            (Some(get), _) => Check::Http {
                port,
                path: format!("/{}", get.path.trim_start_matches('/')),
                headers: get
                    .http_headers
                    .iter()
                    .map(|header| (header.name.clone(), header.value.clone()))
                    .collect(),
            },
            (_, Some(exec)) => Check::Exec(exec.command.clone()),
            _ => Check::Tcp { port },
        },
        initial_delay: seconds(given.initial_delay_seconds),
        period: seconds(or(given.period_seconds, 10)),
        timeout: seconds(or(given.timeout_seconds, 1)),
        successes: or(given.success_threshold, 1),
        failures: or(given.failure_threshold, 3),
    }
}
