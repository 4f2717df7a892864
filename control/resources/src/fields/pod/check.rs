//! Validates a pod's spec. Each setting that Leat could not honour is refused with its field's
//! name.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::volumes::check_inner_path;
use super::{Container, EVENT_VOLUME, PodSpec, Security, TemplateMetadata, Variable, Volume};
use crate::fields::names::{check_label_value, check_name, check_namespace, check_qualified_name};
use crate::{FieldPath, Report};

const INJECTED: [&str; 4] = ["PORT", "K_SERVICE", "K_CONFIGURATION", "K_REVISION"];
/// Knative's queue-proxy sidecar uses these ports.
const RESERVED_PORTS: [u16; 6] = [8008, 8012, 8013, 8022, 9090, 9091];
const NEEDS_IMAGE: &str = "applies only to a container with an image; remove it, or give one";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contract {
    /// The pod belongs to a Revision, so Knative's runtime contract applies.
    Knative,
    Job,
    Plain,
}

impl TemplateMetadata {
    pub(crate) fn check(&self, path: &FieldPath, report: &mut Report) {
        for (name, value) in &self.labels {
            check_qualified_name(name, path.field("labels").field(name), report);
            check_label_value(value, path.field("labels").field(name), report);
        }
        for name in self.annotations.keys() {
            let path = path.field("annotations").field(name);
            check_qualified_name(&name.to_lowercase(), path.clone(), report);
            if name.starts_with("leat.dev/") {
                report.error(
                    path,
                    "a template takes no leat.dev setting; settings belong in the resource's own metadata",
                );
            }
        }
    }
}

impl PodSpec {
    pub(crate) fn check(&self, contract: Contract, path: &FieldPath, report: &mut Report) {
        let Some(first) = self.containers.first() else {
            return report.incomplete(path.field("containers"), "needs a container");
        };
        let mut names = BTreeSet::new();
        for (field, containers) in
            [("initContainers", &self.init_containers), ("containers", &self.containers)]
        {
            for (index, container) in containers.iter().enumerate() {
                let path = path.field(field).index(index);
                container.check(contract, &self.volumes, &path, report);
                container.check_role(field == "initContainers", &path, report);
                if container.image.is_empty() != first.image.is_empty() {
                    report.error(
                        path.field("image"),
                        "must be given for all of a pod's containers, or for none",
                    );
                }
                if self.containers.len() + self.init_containers.len() > 1 {
                    check_namespace(&container.name, path.field("name"), report);
                    if !names.insert(&container.name) {
                        report.error(path.field("name"), "is given twice");
                    }
                }
            }
        }
        let with_ports =
            self.containers.iter().filter(|container| !container.ports.is_empty()).count();
        if contract == Contract::Knative && self.containers.len() > 1 && with_ports != 1 {
            report.error(
                path.field("containers"),
                "exactly one of several containers must declare a port, and takes the requests",
            );
        }
        self.security_context.check(first, &path.field("securityContext"), report);
        match (contract == Contract::Job, self.restart_policy.as_str()) {
            (false, "" | "Always") | (true, "" | "Never" | "OnFailure") => {}
            (false, _) => report.error(path.field("restartPolicy"), "must be Always"),
            (true, _) => report.error(path.field("restartPolicy"), "must be Never or OnFailure"),
        }
        if !self.service_account_name.is_empty() {
            check_name(&self.service_account_name, path.field("serviceAccountName"), report);
        }
        for (index, alias) in self.host_aliases.iter().enumerate() {
            let path = path.field("hostAliases").index(index);
            if first.image.is_empty() {
                report.error(path.clone(), NEEDS_IMAGE);
            }
            if alias.ip.parse::<IpAddr>().is_err() {
                report.error(path.field("ip"), "expected an IP address");
            }
            alias
                .hostnames
                .iter()
                .for_each(|name| check_name(name, path.field("hostnames"), report));
        }
        for (index, volume) in self.volumes.iter().enumerate() {
            volume.check(&path.field("volumes").index(index), report);
        }
    }
}

impl Container {
    fn check(&self, contract: Contract, volumes: &[Volume], path: &FieldPath, report: &mut Report) {
        if self.image.is_empty() && self.command.first().is_none_or(String::is_empty) {
            report
                .incomplete(path.clone(), "needs an image, or a command to run as a local process");
        }
        if self.image.starts_with('-') || self.image.contains(|c: char| !c.is_ascii_graphic()) {
            report.error(path.field("image"), "expected the name of an image");
        }
        if contract == Contract::Knative && self.name == "queue-proxy" {
            report.error(path.field("name"), "is reserved by Knative; choose another");
        }
        self.check_environment(contract, path, report);
        self.check_ports(contract, &path.field("ports"), report);
        self.security_context.check(self, &path.field("securityContext"), report);
        for (name, quantity) in &self.resources.limits {
            let path = path.field("resources").field("limits").field(name);
            match name.as_str() {
                _ if self.image.is_empty() => report.error(path, NEEDS_IMAGE),
                "cpu" | "memory" if quantity.get().is_some() => {}
                "cpu" | "memory" => report.error(path, "expected a quantity such as 500m or 128Mi"),
                _ => report.error(path, "is not supported; Leat can limit cpu and memory"),
            }
        }
        for (index, mount) in self.volume_mounts.iter().enumerate() {
            let path = path.field("volumeMounts").index(index);
            if self.image.is_empty() {
                report.error(path, NEEDS_IMAGE);
                continue;
            }
            let is_event = contract == Contract::Job && mount.name == EVENT_VOLUME;
            if !is_event && !volumes.iter().any(|volume| volume.name == mount.name) {
                report.error(path.field("name"), format!("there is no volume {:?}", mount.name));
            }
            if !mount.mount_path.starts_with('/') || mount.mount_path.contains(':') {
                report.error(path.field("mountPath"), "expected an absolute path with no ':'");
            }
            check_inner_path(&mount.sub_path, path.field("subPath"), report);
        }
    }

    fn check_role(&self, is_init: bool, path: &FieldPath, report: &mut Report) {
        let is_sidecar = is_init && self.restart_policy == "Always";
        if !is_sidecar && !self.restart_policy.is_empty() {
            report.error(path.field("restartPolicy"), "can only be Always, on an init container");
        }
        let probes = [
            ("startupProbe", &self.startup_probe),
            ("readinessProbe", &self.readiness_probe),
            ("livenessProbe", &self.liveness_probe),
        ];
        let probes = probes
            .map(|(name, probe)| (path.field(name), probe.as_ref().map(|probe| &probe.action)));
        let hooks =
            [("postStart", &self.lifecycle.post_start), ("preStop", &self.lifecycle.pre_stop)];
        let hooks = hooks.map(|(name, hook)| (path.field("lifecycle").field(name), hook.as_ref()));
        for (path, action) in probes.into_iter().chain(hooks) {
            let Some(action) = action else { continue };
            action.check(&path, report);
            match self.port_number(action.port()) {
                _ if is_init && !is_sidecar => report.error(
                    path,
                    "is not for an init container, unless its restartPolicy is Always",
                ),
                Err(why) => report.error(path, why),
                Ok(_) => {}
            }
        }
    }

    fn check_environment(&self, contract: Contract, path: &FieldPath, report: &mut Report) {
        let is_name = |name: &str| {
            !name.starts_with('#') && name.chars().all(|c| c.is_ascii_graphic() && c != '=')
        };
        for (index, Variable { name, value, value_from: from }) in self.env.iter().enumerate() {
            let path = path.field("env").index(index);
            report.require(path.field("name"), name);
            if !is_name(name) {
                report.error(path.field("name"), "expected printable ASCII, with no space or '='");
            } else if contract == Contract::Knative && INJECTED.contains(&name.as_str()) {
                report.error(path.field("name"), format!("{name} is set by Leat; remove it"));
            }
            let selectors = [
                ("secretKeyRef", &from.secret_key_ref),
                ("configMapKeyRef", &from.config_map_key_ref),
            ];
            let selectors =
                selectors.iter().filter_map(|(field, selector)| Some((field, selector.as_ref()?)));
            if selectors.clone().count()
                + usize::from(from.field_ref.is_some())
                + usize::from(from.resource_field_ref.is_some())
                + usize::from(!value.is_empty())
                > 1
            {
                report.error(path.clone(), "has more than one value; keep one");
            }
            for (field, selector) in selectors {
                check_name(
                    &selector.name,
                    path.field("valueFrom").field(field).field("name"),
                    report,
                );
                report.require(path.field("valueFrom").field(field).field("key"), &selector.key);
            }
            let path = path.field("valueFrom");
            from.field_ref.iter().for_each(|field| field.check(&path.field("fieldRef"), report));
            from.resource_field_ref
                .iter()
                .for_each(|field| field.check(&path.field("resourceFieldRef"), report));
        }
        for (index, source) in self.env_from.iter().enumerate() {
            let path = path.field("envFrom").index(index);
            match (&source.secret_ref, &source.config_map_ref) {
                (Some(whole), None) | (None, Some(whole)) => {
                    check_name(&whole.name, path.clone(), report)
                }
                _ => report.incomplete(path.clone(), "needs either a secretRef or a configMapRef"),
            }
            if !is_name(&source.prefix) {
                report
                    .error(path.field("prefix"), "expected printable ASCII, with no space or '='");
            }
        }
    }

    fn check_ports(&self, contract: Contract, path: &FieldPath, report: &mut Report) {
        if contract == Contract::Knative && self.ports.len() > 1 {
            report.error(path.clone(), "may have one port, since a Revision serves one");
        }
        for (index, port) in self.ports.iter().enumerate() {
            let path = path.index(index);
            if !matches!(port.protocol.as_str(), "" | "TCP") {
                report.error(path.field("protocol"), "must be TCP");
            }
            if contract == Contract::Knative && !matches!(port.name.as_str(), "" | "http1" | "h2c")
            {
                report.error(path.field("name"), "must be http1 or h2c");
            }
            if contract == Contract::Knative && RESERVED_PORTS.contains(&port.container_port) {
                report.error(path.field("containerPort"), "is reserved by Knative; choose another");
            }
        }
    }
}

impl Security {
    fn check(&self, container: &Container, path: &FieldPath, report: &mut Report) {
        if container.image.is_empty() && *self != Self::default() {
            return report.error(path.clone(), NEEDS_IMAGE);
        }
        if self.seccomp_profile.get("type").is_some_and(|kind| kind != "RuntimeDefault") {
            report.error(
                path.field("seccompProfile"),
                "is supported only with the type RuntimeDefault",
            );
        }
        if self.run_as_group.is_some() && self.run_as_user.is_none() {
            report.error(path.field("runAsGroup"), "needs runAsUser beside it");
        }
    }
}
