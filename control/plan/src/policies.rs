//! Plans who may send to an endpoint, from its token-secret and the EventPolicies that cover it.

use std::sync::Arc;

use leat_broker::access::{Guard, Policies, Rule, Tokens};
use leat_resources::kinds::event_policy::INVALID;
use leat_resources::kinds::event_policy::{EventPolicySpec, Sender, takes_policies};
use leat_resources::kinds::foreign::{self, Summary};
use leat_resources::kinds::{EVENT_POLICY, PULL_SINK};
use leat_resources::knative_config;
use leat_resources::settings::{TOKEN_SECRET, TRUSTED_NAMESPACES};
use leat_resources::{Admitted, Key, Kind, Lookup, Role};

use crate::entries::read_secret;
use crate::{PlanError, Resolver};

const ACCOUNT: &str = "system:serviceaccount:";

/// The name under which a resource sends. It is that of its service account on Knative.
pub fn identity_of(Key { kind, namespace, name }: &Key) -> String {
    format!("{ACCOUNT}{namespace}:{name}-oidc-{}-{}", kind.group, kind.singular())
}

/// The resource that sends under that name.
pub fn sender_named(identity: &str) -> Option<Key> {
    let (namespace, account) = identity.strip_prefix(ACCOUNT)?.split_once(':')?;
    let name_as =
        |kind: &Kind| account.strip_suffix(&format!("-oidc-{}-{}", kind.group, kind.singular()));
    leat_resources::kinds::ALL
        .iter()
        .find_map(|kind| Some(Key::new(kind, namespace, name_as(kind)?)))
}

/// The audience that a JWT for this resource must have.
pub fn audience_of(Key { kind, namespace, name }: &Key) -> String {
    format!("{}/{}/{namespace}/{name}", kind.group, kind.singular())
}

/// One EventPolicy as it applies to one endpoint.
pub struct PolicyPlan {
    pub policy: Admitted,
    /// The names of the senders that it admits.
    pub subjects: Result<Vec<String>, PlanError>,
    /// Says why some of those could never show who they are.
    pub authentication: Result<(), PlanError>,
}

impl PolicyPlan {
    pub fn of(policy: Admitted, has_tokens: bool, resolver: Resolver<'_>) -> Self {
        let spec: EventPolicySpec = policy.spec();
        let named = spec
            .from
            .iter()
            .map(|sender| subjects_of(sender, &policy.metadata.namespace, resolver));
        let subjects = match policy.annotation(INVALID) {
            Some(_) => Err("it is not valid".into()),
            None => named.collect::<Result<Vec<_>, _>>().map(|all| all.concat()),
        };
        let may_be_leats = |sub: &&str| match sub.strip_suffix('*') {
            Some(prefix) => ACCOUNT.starts_with(prefix) || prefix.starts_with(ACCOUNT),
            None => sub.starts_with(ACCOUNT) && sub.contains("-oidc-"),
        };
        let mut named = spec.from.iter().filter_map(|sender| sender.sub.as_deref());
        let authentication = match named.find(|sub| !may_be_leats(sub)) {
            Some(sub) if !has_tokens && !resolver.addresses.takes_jwts() => Err(format!(
                "no sender can show that it is {sub:?}; give what the policy covers a \
                 {TOKEN_SECRET}, or start Leat with --oidc-issuer"
            )
            .into()),
            _ => Ok(()),
        };
        Self { policy, subjects, authentication }
    }

    /// Returns why the policy cannot be enforced, in which case it admits nobody.
    pub fn obstacle(&self) -> Option<&PlanError> {
        self.subjects.as_ref().err().or(self.authentication.as_ref().err())
    }
}

/// A sender is known by its name, so it need not exist yet.
fn subjects_of(
    sender: &Sender,
    namespace: &str,
    resolver: Resolver<'_>,
) -> Result<Vec<String>, PlanError> {
    let Some(reference) = &sender.reference else {
        return Ok(vec![sender.sub.clone().unwrap_or_default()]);
    };
    let key = reference.key(namespace).filter(|key| key.kind.sends());
    // In a cluster, a sender that another controller serves names its service accounts in its status.
    if let Some(cluster) = &resolver.addresses.cluster
        && key.as_ref().is_none_or(|key| {
            !cluster.served.includes(key.kind) || resolver.lookup.get(key).is_none()
        })
    {
        let namespace = reference.namespace_or(namespace);
        let summary = Summary::find(
            &foreign::key(&reference.api_version(), &reference.kind, namespace, &reference.name),
            resolver.lookup,
        );
        if let Some(Summary { accounts, .. }) =
            summary.filter(|summary| !summary.accounts.is_empty())
        {
            return Ok(accounts
                .iter()
                .map(|name| format!("{ACCOUNT}{namespace}:{name}"))
                .collect());
        }
    }
    let key = key.ok_or_else(|| {
        format!(
            "Leat does not deliver for a {:?} of {:?}, so it cannot tell that sender's events; \
             give the sender a token, and name it with sub",
            reference.kind,
            reference.api_version()
        )
    })?;
    Ok(vec![identity_of(&key)])
}

/// The Channel or the flow that a channel is part of. A policy for that covers all its parts.
fn owner_of(object: &Admitted, lookup: &dyn Lookup) -> Option<Admitted> {
    object.metadata.owner_references.iter().find_map(|owner| {
        let kind =
            Kind::find(&owner.api_version, &owner.kind).filter(|kind| takes_policies(kind))?;
        lookup.get(&Key::new(kind, &object.metadata.namespace, &owner.name))
    })
}

/// The policies that cover a resource. One that is no longer declared stays only for a resource that is
/// draining too.
pub fn policies_of(object: &Admitted, resolver: Resolver<'_>) -> Vec<PolicyPlan> {
    covering(object, resolver, |policy| !policy.is_draining() || object.is_draining())
}

fn covering(
    object: &Admitted,
    resolver: Resolver<'_>,
    is_wanted: impl Fn(&Admitted) -> bool,
) -> Vec<PolicyPlan> {
    if !takes_policies(object.kind) {
        return Vec::new();
    }
    let mut all = resolver.lookup.list(&EVENT_POLICY, Some(&object.metadata.namespace));
    all.retain(|policy| {
        let spec: EventPolicySpec = policy.spec();
        is_wanted(policy)
            && (spec.covers(object)
                || owner_of(object, resolver.lookup).is_some_and(|owner| spec.covers(&owner)))
    });
    let has_tokens = object.kind != &PULL_SINK && object.setting(&TOKEN_SECRET).is_some();
    all.into_iter().map(|policy| PolicyPlan::of(policy, has_tokens, resolver)).collect()
}

/// The tokens that a resource demands, each with its name, if it demands any.
pub fn tokens(
    object: &Admitted,
    lookup: &dyn Lookup,
) -> Option<Result<Vec<(String, String)>, PlanError>> {
    let read = |name: &str, value: &str| {
        let token = Some(value.trim())
            .filter(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        token.map(|token| (name.to_owned(), token.to_owned())).ok_or("is not one word of ASCII")
    };
    Some(read_secret(object, &object.setting(&TOKEN_SECRET)?, lookup, read))
}

fn token_rule(object: &Admitted, lookup: &dyn Lookup) -> Option<Tokens> {
    let entries = tokens(object, lookup)?.unwrap_or_default();
    let mut namespaces = object.setting(&TRUSTED_NAMESPACES).unwrap_or_default();
    namespaces.push(object.metadata.namespace.clone());
    Some(Tokens { entries, namespaces })
}

/// In a cluster that has Knative's OIDC turned on, an endpoint without a policy is not open either.
fn default_rule(object: &Admitted, resolver: Resolver<'_>) -> Option<Rule> {
    resolver.addresses.cluster.as_ref().filter(|_| takes_policies(object.kind))?;
    let subjects = match &*knative_config::authorization_mode(resolver.lookup)? {
        "allow-all" => vec!["*".to_owned()],
        "deny-all" => Vec::new(),
        _ => {
            let trusted = object.setting(&TRUSTED_NAMESPACES).unwrap_or_default();
            trusted
                .iter()
                .chain([&object.metadata.namespace])
                .map(|namespace| format!("{ACCOUNT}{namespace}:*"))
                .collect()
        }
    };
    Some(Rule { subjects, filter: leat_filter::Filter::EVERYTHING })
}

/// The guard for those who send to an endpoint.
pub fn guard(object: &Admitted, resolver: Resolver<'_>) -> Option<Arc<Guard>> {
    let tokens = token_rule(object, resolver.lookup).filter(|_| object.kind != &PULL_SINK);
    let plans = policies_of(object, resolver);
    let by_default =
        default_rule(object, resolver).filter(|_| plans.is_empty() && tokens.is_none());
    let policies = (!plans.is_empty() || by_default.is_some()).then(|| {
        let rule = |plan: &PolicyPlan| {
            let subjects = plan.subjects.clone().ok().filter(|_| plan.obstacle().is_none())?;
            Some(Rule { subjects, filter: plan.policy.spec::<EventPolicySpec>().filter() })
        };
        let owner = owner_of(object, resolver.lookup).map(|owner| owner.key());
        // Events that a flow has admitted move on between its channels.
        let hops = owner.iter().filter(|owner| owner.kind.has(Role::Flow));
        let hops = hops.map(|flow| Rule {
            subjects: vec![identity_of(flow)],
            filter: leat_filter::Filter::EVERYTHING,
        });
        Policies {
            rules: plans.iter().filter_map(rule).chain(hops).chain(by_default).collect(),
            draining_rules: covering(object, resolver, |policy| policy.is_draining())
                .iter()
                .filter_map(rule)
                .collect(),
            versions: plans
                .iter()
                .map(|plan| (plan.policy.metadata.uid.clone(), plan.policy.metadata.generation))
                .collect(),
            is_incomplete: plans.iter().any(|plan| plan.obstacle().is_some()),
            audiences: owner.iter().chain([&object.key()]).map(audience_of).collect(),
        }
    });
    (tokens.is_some() || policies.is_some()).then(|| Arc::new(Guard { tokens, policies }))
}

/// The guard for a PullSink's consumers. They get to read events, so it needs one wherever others can
/// reach the listener.
pub fn consumer_guard(
    sink: &Admitted,
    resolver: Resolver<'_>,
) -> Result<Option<Arc<Guard>>, PlanError> {
    let addresses = resolver.addresses;
    match token_rule(sink, resolver.lookup) {
        None if addresses.listen.ip().is_loopback() && addresses.external_url.is_none() => Ok(None),
        None => Err(format!(
            "anyone who can reach the listener could read its events; give it a {TOKEN_SECRET}"
        )
        .into()),
        tokens => Ok(Some(Arc::new(Guard { tokens, policies: None }))),
    }
}
