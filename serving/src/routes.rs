//! Which workloads stand behind a name.

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderValue;

use crate::Workload;
use crate::proxy::Upstream;
use crate::workload::{Caller, Permit, Refusal};

#[derive(Debug, Default, PartialEq)]
pub struct Split {
    /// Workloads, each with its share of the traffic.
    pub shares: Vec<(Arc<Workload>, u32)>,
    /// The programs' port that the traffic goes to; `None` stands for their main port.
    pub port: Option<u16>,
    /// This is set only while requests may choose their tag by a header.
    pub tags: Option<Tags>,
}

#[derive(Debug, PartialEq)]
pub enum Tags {
    /// The split is that of this tag.
    Own(String),
    /// The split is a route's main one, and these are the route's tags.
    Others(HashMap<String, Arc<Split>>),
}

/// A name, and optionally a host, under which a route's traffic split is reached.
#[derive(Debug)]
pub struct Entrance {
    /// The name that event deliveries and the programs that Leat runs use.
    pub name: String,
    /// The host name that all other callers use, or `None` if the route is not exposed to them.
    pub host: Option<String>,
    /// Whether this belongs to a traffic tag. An untagged entrance of the same name or host takes
    /// precedence.
    pub is_tag: bool,
    pub split: Arc<Split>,
}

impl Split {
    /// Picks a workload at random, weighted by the shares. Failed workloads are left out unless all
    /// have failed.
    pub(crate) fn choose(&self) -> Option<&Arc<Workload>> {
        let healthy = self.shares.iter().filter(|(workload, _)| !workload.pool.has_failed());
        let total: u32 = healthy.clone().map(|(_, share)| share).sum();
        let mut drawn = fastrand::u32(..total.max(1));
        let mut chosen = healthy
            .filter(|(_, share)| drawn.checked_sub(*share).inspect(|rest| drawn = *rest).is_none());
        chosen
            .next()
            .or(self.shares.iter().find(|(_, share)| *share > 0))
            .map(|(workload, _)| workload)
    }

    /// Waits for a request slot on `first`, or on another workload if that one fails.
    pub(crate) async fn permit<'a>(
        &'a self,
        mut first: &'a Arc<Workload>,
        caller: Caller,
    ) -> Result<(Permit, Arc<Upstream>), Refusal> {
        loop {
            let refusal = match first.pool.permit(caller).await {
                Err(refusal @ Refusal::Failed(_)) => refusal,
                other => return other,
            };
            first = self.choose().filter(|next| !next.pool.has_failed()).ok_or(refusal)?;
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Routes {
    owned: HashMap<String, Vec<Arc<Entrance>>>,
    /// Several entrances may claim one name or host; the first in the list is used.
    names: HashMap<String, Vec<Arc<Entrance>>>,
    hosts: HashMap<String, Vec<Arc<Entrance>>>,
    /// The domains that are mapped to entrances.
    pub domains: HashMap<String, Domain>,
}

#[derive(Debug, Clone)]
pub struct Domain {
    /// The resource that has the domain.
    pub owner: String,
    pub entrance: String,
    /// The host that the program is told.
    pub host: HeaderValue,
}

impl Routes {
    pub fn set(&mut self, owner: &str, entrances: Vec<Entrance>) {
        for old in self.owned.remove(owner).unwrap_or_default() {
            for (table, key) in
                [(&mut self.names, Some(&old.name)), (&mut self.hosts, old.host.as_ref())]
            {
                let Some((key, claims)) = key.and_then(|key| Some((key, table.get_mut(key)?)))
                else {
                    continue;
                };
                claims.retain(|claim| !Arc::ptr_eq(claim, &old));
                if claims.is_empty() {
                    table.remove(key);
                }
            }
        }
        for new in entrances.into_iter().map(Arc::new) {
            for (table, key) in
                [(&mut self.names, Some(&new.name)), (&mut self.hosts, new.host.as_ref())]
            {
                let Some(claims) = key.map(|key| table.entry(key.clone()).or_default()) else {
                    continue;
                };
                claims.push(new.clone());
                claims.sort_by_key(|claim| claim.is_tag);
            }
            self.owned.entry(owner.to_owned()).or_default().push(new);
        }
    }

    pub fn named(&self, name: &str) -> Option<Arc<Split>> {
        Some(self.names.get(name)?.first()?.split.clone())
    }

    pub fn at(&self, host: &str) -> Option<Arc<Split>> {
        Some(self.hosts.get(host)?.first()?.split.clone())
    }
}
