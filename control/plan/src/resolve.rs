//! Resolves a Destination to an address.

use leat_resources::Served;
use leat_resources::fields::{Destination, Reference};
use leat_resources::kinds::core::ServiceSpec;
use leat_resources::kinds::foreign::{self, Summary};
use leat_resources::kinds::serving::RouteSpec;
use leat_resources::kinds::{self, KNATIVE_SERVICE, LOG_SINK, POD, ROUTE, SERVICE};
use leat_resources::settings::TRUSTED_NAMESPACES;
use leat_resources::{Admitted, Key, Kind, Object, Role, did_you_mean};
use leat_serving::Place;
use url::{Position, Url};

use crate::OPENED;
use crate::addresses::endpoint_of;
use crate::backends::ingress_prefix;
use crate::policies_of;
use crate::serving::{entrance_name, is_port_entrance, public_url, service_entrance};
use crate::{Address, PlanError, Resolved, Resolver, entry_of, path_of};

impl Resolver<'_> {
    /// `from` is the resource that names the destination.
    pub fn resolve(&self, destination: &Destination, from: &Object) -> Resolved {
        let uri = destination.uri.as_deref().unwrap_or_default();
        let (mut ca_certs, mut audience) =
            (destination.ca_certs.clone(), destination.audience.clone());
        let url = match &destination.reference {
            Some(reference) => {
                let base = match self.foreign_address(reference, from).transpose()? {
                    Some(address) => {
                        (ca_certs, audience) =
                            (ca_certs.or(address.ca_certs), audience.or(address.audience));
                        address.url
                    }
                    None => self.url_of(reference, ca_certs.is_some(), from)?,
                };
                Url::parse(&base).and_then(|base| base.join(uri))
            }
            None => Url::parse(uri),
        };
        let url = url.map_err(|error| format!("{uri:?} makes no valid URL: {error}"))?;
        // `Url` drops a port that is the default for its scheme. Parsing again with an unknown
        // scheme, which has no default, recovers it.
        let port = url.port().or_else(|| Url::parse(&format!("x{}", uri.trim())).ok()?.port());
        let (url, port) = self.replace_service(&url, port).transpose()?.unwrap_or((url, port));
        if let Some(name) = self.entrance_at(&url, port, from).transpose()? {
            return Ok(Address::Served { name, url });
        }
        let Some(endpoint) = self.addresses.endpoint_at(&url).or_else(|| self.endpoint_named(&url))
        else {
            let audience = audience.filter(|audience| !audience.is_empty());
            return Ok(Address::External { url, ca_certs, audience });
        };
        // A plain reference was checked above. Its endpoint need not exist yet, since the
        // referenced resource's reconciler may still have to create it.
        if destination.reference.is_none() || !uri.is_empty() {
            self.find(&endpoint, from)?;
        }
        self.check_crossing(&endpoint, from)?;
        Ok(Address::Internal { url: self.addresses.url_of(&endpoint), endpoint })
    }

    /// In a cluster, finds the address of a resource that Leat does not serve.
    fn foreign_address(
        &self,
        reference: &Reference,
        from: &Object,
    ) -> Option<Result<foreign::Address, PlanError>> {
        let (cluster, own) = (self.addresses.cluster.as_ref()?, &from.metadata.namespace);
        let Reference { kind, name, .. } = reference;
        let (key, namespace) = (reference.key(own), reference.namespace_or(own));
        let is_served = key
            .as_ref()
            .is_some_and(|key| cluster.served.includes(key.kind) && self.lookup.get(key).is_some());
        if is_served
            || (kind == SERVICE.name && self.addresses.overridden(namespace, name).is_some())
        {
            return None;
        }
        let what = format!("{kind} {namespace}/{name}");
        let found = match Summary::find(
            &foreign::key(&reference.api_version(), kind, namespace, name),
            self.lookup,
        ) {
            None => Err(format!("{what} does not exist; events wait until it does")),
            Some(Summary { error: Some(why), .. }) => Err(format!("{what} cannot be read: {why}")),
            Some(Summary { addresses, .. }) => {
                let wanted = reference.address.as_ref().filter(|name| !name.is_empty());
                let mut all = addresses.into_iter();
                all.find(|address| wanted.is_none_or(|name| address.name == *name)).ok_or_else(
                    || {
                        let named =
                            wanted.map(|name| format!(" named {name:?}")).unwrap_or_default();
                        format!(
                            "{what} has no address{named} in its status; events wait until it has"
                        )
                    },
                )
            }
        };
        Some(found.map_err(PlanError::from))
    }

    /// In a cluster, an endpoint has to say that it takes events from another namespace's resources.
    fn check_crossing(&self, endpoint: &Key, from: &Object) -> Result<(), PlanError> {
        let sender = &from.metadata.namespace;
        if self.addresses.cluster.is_none() || endpoint.namespace == *sender {
            return Ok(());
        }
        let target = self
            .lookup
            .get(endpoint)
            .ok_or_else(|| PlanError::MissingDestination(endpoint.clone()))?;
        let is_trusted =
            target.setting(&TRUSTED_NAMESPACES).is_some_and(|all| all.contains(sender));
        if is_trusted || !policies_of(&target, *self).is_empty() {
            return Ok(());
        }
        Err(format!("{endpoint} is in another namespace; annotate it with {TRUSTED_NAMESPACES}: {sender}, or give it an EventPolicy").into())
    }

    /// Returns the path of the channel that has this host name.
    pub fn channel_path(&self, host: &str) -> Option<String> {
        let url = Url::parse(&format!("http://{host}/")).ok()?;
        self.endpoint_named(&url).map(|endpoint| path_of(&endpoint))
    }

    /// Where a cluster name leads for a program that Leat runs. Without a port, any will do.
    pub fn place_of(&self, host: &str, port: Option<u16>) -> Option<Place> {
        let url = Url::parse(&format!("http://{host}/")).ok()?;
        let (name, namespace) = cluster_name(&url)?;
        if let Some(replaced) = self.replace_service(&url, port) {
            let (url, _) = replaced.ok()?;
            return Some(Place::Elsewhere(format!(
                "{}:{}",
                url.host_str()?,
                url.port_or_known_default()?
            )));
        }
        // A program that works off a backlog may need what was removed with it.
        let mut caller = Object::new(&Key::new(&POD, namespace, ""));
        caller.metadata.deletion_timestamp = Some(jiff::Timestamp::UNIX_EPOCH);
        match self.entrance_at(&url, port, &caller) {
            Some(entrance) => entrance.ok().map(|name| {
                if is_port_entrance(&name) { Place::Port(name) } else { Place::Route(name) }
            }),
            None if port.is_some_and(|port| port != 80) => None,
            None => {
                let shared = ingress_prefix(name)
                    .filter(|_| namespace == "knative-eventing")
                    .map(str::to_owned);
                shared
                    .or_else(|| self.endpoint_named(&url).map(|endpoint| path_of(&endpoint)))
                    .map(Place::Ingress)
            }
        }
    }

    fn url_of(
        &self,
        reference: &Reference,
        secure: bool,
        from: &Object,
    ) -> Result<String, PlanError> {
        let (namespace, name) = (reference.namespace_or(&from.metadata.namespace), &reference.name);
        let key = reference.key(namespace);
        if let Some(url) =
            self.addresses.overridden(namespace, name).filter(|_| reference.kind == SERVICE.name)
        {
            return Ok(url.to_string());
        }
        match key {
            Some(key) if key.kind == &SERVICE => Ok(format!(
                "http{}://{name}.{namespace}.svc.cluster.local",
                if secure { "s" } else { "" }
            )),
            Some(key) if key.kind == &KNATIVE_SERVICE || key.kind == &ROUTE => self
                .find(&key, from)
                .map(|_| format!("http://{name}.{namespace}.svc.cluster.local")),
            Some(key) => {
                let found = self.find(&key, from)?;
                if self.addresses.cluster.is_some()
                    && key.kind.has(Role::Flow)
                    && found.status.annotation(OPENED).is_none()
                {
                    return Err(
                        format!("{key} is still being made; events wait until it is").into()
                    );
                }
                let entry = entry_of(&found).filter(|_| key.kind.has(Role::Addressable));
                Ok(self
                    .addresses
                    .url_of(&entry.ok_or_else(|| format!("{key} has no address to send to"))?))
            }
            None => {
                let same_name = kinds::ALL.iter().find(|kind| kind.name == reference.kind);
                let hint = match same_name {
                    Some(kind) => format!("its apiVersion is {:?}", kind.api_version()),
                    None => did_you_mean(&reference.kind, kinds::ALL.iter().map(|kind| kind.name)),
                };
                Err(PlanError::Invalid(format!(
                    "Leat has no kind {:?} of {:?}; {hint}",
                    reference.kind,
                    reference.api_version()
                )))
            }
        }
    }

    /// Looks up a resource that `from` refers to. A resource that is draining toward removal is
    /// visible only to others that are draining too.
    fn find(&self, key: &Key, from: &Object) -> Result<Admitted, PlanError> {
        let found = self.lookup.get(key).filter(|found| from.is_draining() || !found.is_draining());
        found.ok_or_else(|| PlanError::MissingDestination(key.clone()))
    }

    /// Replaces a cluster-internal host name with the address that `--resolve` or an ExternalName
    /// Service gives it. `port` is the port that the destination names explicitly, and the result
    /// includes the explicit port of the new URL.
    fn replace_service(
        &self,
        url: &Url,
        port: Option<u16>,
    ) -> Option<Result<(Url, Option<u16>), PlanError>> {
        let (name, namespace) = cluster_name(url)?;
        let (key, rest) = (Key::new(&SERVICE, namespace, name), &url[Position::BeforePath..]);
        let service =
            self.lookup.get(&key).map(|service| service.spec::<ServiceSpec>()).unwrap_or_default();
        let usual = url
            .port_or_known_default()
            .filter(|default| port.is_none() && service.has_port(*default));
        let wanted = port.or(usual).unwrap_or(service.usual_port());
        let for_port = self.addresses.overridden_port(namespace, name, wanted);
        if let Some(base) = for_port.or(self.addresses.overridden(namespace, name)) {
            let is_another = service.ports().next().is_some()
                && port.is_some_and(|port| port != service.usual_port());
            if for_port.is_none() && is_another {
                return Some(Err(PlanError::Invalid(format!(
                    "--resolve gives an address only to port {} of {key}; add --resolve {name}.{namespace}:{wanted}=URL",
                    service.usual_port()
                ))));
            }
            let joined = format!("{}{rest}", base[..Position::AfterPath].trim_end_matches('/'));
            let replaced = if rest == "/" { base.clone() } else { joined.parse().ok()? };
            return Some(Ok((replaced, base.port())));
        }
        let host = service.external_name()?;
        let mut replaced: Url = format!("{}://{host}{rest}", url.scheme()).parse().ok()?;
        let port = port.or(Some(wanted).filter(|number| *number != 80 && usual.is_none()));
        replaced.set_port(port).ok()?;
        Some(Ok((replaced, port)))
    }

    /// The name of the `Entrance` that `url` leads to, by its cluster-internal or its public host
    /// name.
    fn entrance_at(
        &self,
        url: &Url,
        port: Option<u16>,
        from: &Object,
    ) -> Option<Result<String, PlanError>> {
        let mut labels = url.domain()?.split('.');
        let (name, namespace) = labels.next().zip(labels.next())?;
        let is_inside = cluster_name(url).is_some();
        let tagged = name.match_indices('-').map(|(dash, _)| (&name[..dash], &name[dash + 1..]));
        for (tag, route_name) in [("", name)].into_iter().chain(tagged) {
            let find = |kind| self.find(&Key::new(kind, namespace, route_name), from).ok();
            let Some(route) = find(&KNATIVE_SERVICE).or_else(|| find(&ROUTE)) else { continue };
            let has_tag = tag.is_empty()
                || route.spec::<RouteSpec>().traffic.iter().any(|target| target.tag == tag);
            if has_tag
                && (is_inside
                    || public_url(&route, tag, *self)
                        .is_some_and(|public| public.origin() == url.origin()))
            {
                return Some(Ok(entrance_name(&route.key(), tag)));
            }
        }
        let service =
            self.lookup.get(&Key::new(&SERVICE, namespace, name)).filter(|_| is_inside)?;
        service_entrance(&service, port, self.lookup)
    }

    /// The endpoint that has this address in a Knative cluster.
    fn endpoint_named(&self, url: &Url) -> Option<Key> {
        let (name, namespace) = cluster_name(url)?;
        // Beside Knative, these names are its own.
        let served = self.addresses.cluster.as_ref().map(|cluster| cluster.served);
        if served == Some(Served::Brokers) {
            return None;
        }
        if let Some(prefix) = ingress_prefix(name).filter(|_| namespace == "knative-eventing") {
            return endpoint_of(&format!("{prefix}{}", url.path()));
        }
        let exists = |key: &Key| self.lookup.get(key).is_some();
        match name.strip_suffix("-kn-channel") {
            Some(channel) => {
                Kind::backing_channels().map(|kind| Key::new(kind, namespace, channel)).find(exists)
            }
            None => Some(Key::new(&LOG_SINK, namespace, name))
                .filter(|key| served.is_none() && exists(key)),
        }
    }
}

/// The name and namespace in `<name>.<namespace>.svc[.cluster.local]`.
fn cluster_name(url: &Url) -> Option<(&str, &str)> {
    let host = url.domain()?.trim_end_matches('.');
    host.strip_suffix(".cluster.local").unwrap_or(host).strip_suffix(".svc")?.rsplit_once('.')
}
