//! Which workloads stand behind a name.

use std::collections::HashMap;
use std::sync::Arc;

use crate::Workload;
use crate::proxy::Upstream;
use crate::workload::{Caller, Lease, Refusal};

#[derive(Debug, Default, PartialEq)]
pub struct Split {
    /// Workloads, each with its share of the traffic.
    pub shares: Vec<(Arc<Workload>, u32)>,
    /// The programs' port that it leads to; `None` stands for their main one.
    pub port: Option<u16>,
}

/// One way into a route.
#[derive(Debug)]
pub struct Entrance {
    /// What events and Leat's own programs know it by.
    pub name: String,
    /// What everyone else knows it by, if they may enter.
    pub host: Option<String>,
    /// It gives way to one that is no tag's and has the same name.
    pub is_tag: bool,
    pub split: Arc<Split>,
}

impl Split {
    /// By their shares, among those that have not failed if there are any.
    pub(crate) fn choose(&self) -> Option<&Arc<Workload>> {
        let sound = self.shares.iter().filter(|(workload, _)| !workload.pool.has_failed());
        let total: u32 = sound.clone().map(|(_, share)| share).sum();
        let mut drawn = fastrand::u32(..total.max(1));
        let mut holds_it = sound
            .filter(|(_, share)| drawn.checked_sub(*share).inspect(|rest| drawn = *rest).is_none());
        holds_it
            .next()
            .or(self.shares.iter().find(|(_, share)| *share > 0))
            .map(|(workload, _)| workload)
    }

    /// Waits for a place on `first`, or on another if that one fails.
    pub(crate) async fn lease<'a>(
        &'a self,
        mut first: &'a Arc<Workload>,
        caller: Caller,
    ) -> Result<(Lease, Arc<Upstream>), Refusal> {
        loop {
            let refusal = match first.pool.lease(caller).await {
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
    /// Several may claim a name or a host; the first counts.
    names: HashMap<String, Vec<Arc<Entrance>>>,
    hosts: HashMap<String, Vec<Arc<Entrance>>>,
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
