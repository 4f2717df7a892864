//! The subscribers of a local log, and how far each has come.

use std::collections::{BTreeMap, HashMap};

use tokio::sync::mpsc;

use crate::{AppendError, Checkpoint, Offset, Ownership, Parked, Progress, Resume, SubscriberId};

const PARKED_LIMIT: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub accounts: HashMap<SubscriberId, Account>,
}

#[derive(Debug, Default)]
pub(super) struct Account {
    pub progress: Progress,
    pub parked: BTreeMap<Offset, Parked>,
    pub rules: Option<String>,
}

/// The oldest offset that some subscriber still needs, and who that is.
#[derive(Debug, Clone, Default)]
pub(super) struct Hold(Option<(Offset, SubscriberId)>);

impl Ledger {
    /// A local subscriber owns the one partition for good.
    pub fn subscribe(&mut self, id: &SubscriberId, end: Offset) -> mpsc::Receiver<Ownership> {
        let account = self.accounts.entry(id.clone()).or_insert_with(|| Account {
            progress: Progress { next: end, in_flight: Vec::new() },
            ..Account::default()
        });
        let resume = Resume {
            progress: account.progress.clone(),
            parked: account.parked.clone().into_iter().collect(),
            parked_limit: PARKED_LIMIT,
            rules: account.rules.clone(),
        };
        let (sender, ownership) = mpsc::channel(1);
        let _ = sender.try_send(Ownership::Gained(0, resume));
        ownership
    }

    pub fn checkpoint(&mut self, checkpoint: Checkpoint) {
        if let Some(account) = self.accounts.get_mut(&checkpoint.subscriber) {
            account.progress = checkpoint.progress;
            for offset in checkpoint.released {
                account.parked.remove(&offset);
            }
        }
    }

    pub fn park(&mut self, id: &SubscriberId, offset: Offset, parked: Parked) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.parked.insert(offset, parked);
        }
    }

    pub fn set_rules(&mut self, id: &SubscriberId, rules: String) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.rules = Some(rules);
        }
    }

    pub fn hold(&self) -> Hold {
        let floors = self.accounts.iter().map(|(id, account)| (account.floor(), id));
        Hold(floors.min().map(|(floor, id)| (floor, id.clone())))
    }

    /// The first offset that no subscriber has heard of.
    pub fn horizon(&self) -> Offset {
        let beyond = |account: &Account| {
            let parked = account.parked.last_key_value().map_or(0, |(offset, _)| offset + 1);
            parked.max(account.progress.next)
        };
        self.accounts.values().map(beyond).max().unwrap_or(0)
    }
}

impl Account {
    fn floor(&self) -> Offset {
        let exceptions = self.progress.in_flight.iter().chain(self.parked.keys().next());
        exceptions.fold(self.progress.next, |floor, &offset| floor.min(offset))
    }
}

impl Hold {
    /// Whether everything below `offset` is settled.
    pub fn is_at_least(&self, offset: Offset) -> bool {
        self.0.as_ref().is_none_or(|(floor, _)| *floor >= offset)
    }

    pub fn refusal(&self, limit: &'static str, end: Offset) -> AppendError {
        let holder = self.0.clone().filter(|(floor, _)| *floor < end).map(|(_, holder)| holder);
        AppendError::Full { limit, holder }
    }
}
