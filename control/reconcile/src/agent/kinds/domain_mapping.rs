use std::sync::Arc;

use async_trait::async_trait;
use leat_channel::LogError;
use leat_plan::serving::domain_url;
use leat_plan::{PlanError, claim_domain, domain_certificate, mapped_entrance};
use leat_platform::tls::Identity;
use leat_resources::{Admitted, ConditionState, Object, Status, Truth};
use leat_serving::Domain;
use serde_json::json;

use crate::agent::Runtime;
use crate::context::Context;
use crate::reconciler::Agent;

pub(crate) struct DomainMapping(pub Arc<Runtime>);

#[async_trait]
impl Agent for DomainMapping {
    type Report = Status;

    async fn apply(&self, mapping: &Admitted, context: &Context) -> Status {
        let (claimed, target) = (
            claim_domain(mapping, context.resolver()),
            mapped_entrance(mapping, context.resolver()),
        );
        let certificate = domain_certificate(mapping, context).map(|certificate| {
            match self.0.settings.certificates {
                Some(_) => certificate,
                None => Err(PlanError::from(
                    "the listener has no TLS; start Leat with --tls-cert and --tls-key",
                )),
            }
        });
        // A domain whose target is missing answers 503, and does not fall through to ingress.
        let (entrance, host) = target.clone().unwrap_or_default();
        let domain = claimed.clone().ok().zip(host.parse().ok()).map(|((), host)| Domain {
            owner: mapping.key().to_string(),
            entrance,
            host,
        });
        let identity = certificate.as_ref().and_then(|certificate| certificate.as_ref().ok());
        self.set(mapping, domain, identity.filter(|_| claimed.is_ok()));

        let mut status = Status::default();
        status.mark("DomainClaimed", ConditionState::of(&claimed, "DomainAlreadyClaimed"));
        status.mark("ReferenceResolved", ConditionState::of(&target, "ResolveFailed"));
        status
            .mark("IngressReady", ConditionState::of(&claimed.and(target), "IngressNotConfigured"));
        let certificate =
            certificate.map(|certificate| ConditionState::of(&certificate, "CertificateNotReady"));
        status.mark(
            "CertificateProvisioned",
            certificate.unwrap_or(ConditionState::new(Truth::True, "TLSNotEnabled", "")),
        );
        if let Some(url) = domain_url(&mapping.metadata.name, context.resolver()) {
            let url = url.as_str().trim_end_matches('/');
            status.set("url", url);
            status.set("address", json!({"url": url}));
        }
        status
    }

    async fn clean_up(&self, deleted: &Object, _: &Context) -> Result<(), LogError> {
        self.set(deleted, None, None);
        Ok(())
    }
}

impl DomainMapping {
    fn set(&self, mapping: &Object, domain: Option<Domain>, identity: Option<&Identity>) {
        let name = &mapping.metadata.name;
        if self.0.serving.set_domain(name, &mapping.key().to_string(), domain)
            && let Some(certificates) = &self.0.settings.certificates
        {
            certificates.set_for_host(name, identity);
        }
    }
}
