//! The steps of a run. A step that names something absent does nothing, so any subset of a script
//! is a valid script too.

use serde::{Deserialize, Serialize};

use super::topology::{Controls, Holder, Id, Kind, Part, REPLY, Topology, is_default};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Posts that many events to a holder.
    Post(Id, u32),
    /// Makes these changes in one reload, under load.
    Reload(Vec<Change>),
    /// Makes the changes with `leat apply` instead, unless they remove a resource or a pause.
    Apply(Vec<Change>),
    /// Kills the server under load, that many microseconds after it was told to make the changes.
    Kill(Vec<Change>, u64),
    /// Kills the server, makes the changes, and kills it again that long into its start.
    KillTwice(Vec<Change>, u64),
    /// The part's sink answers 503 until it is mended.
    Fail(Id),
    Mend(Id),
    /// Starts a redrive of the part's dead letters, and does not wait for it.
    Redrive(Id),
    /// Erases the event that was posted so many events ago.
    Erase(usize),
    /// Makes a backup, and goes on from that.
    Restore,
    /// Mends and resumes everything, waits for every backlog, and asks the oracle.
    Settle,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    AddHolder {
        id: Id,
        kind: Kind,
        #[serde(default, skip_serializing_if = "is_default")]
        controls: Controls,
        parts: Vec<Part>,
    },
    /// Removes a holder, along with the part that feeds it.
    RemoveHolder(Id),
    /// Adds a part to a holder, at a position in its list. A flow may get back a part that it has
    /// had before.
    Add(Id, usize, Part),
    Remove(Id),
    Rename(Id),
    /// Gives a part the name that it had before.
    RenameBack(Id),
    /// Moves a part to another position in its list.
    Move(Id, usize),
    Refilter(Id, u8),
    Readdress(Id),
    /// Pauses or resumes a Trigger, a Subscription or a flow.
    Pause(Id, bool),
}

impl Step {
    pub fn changes_mut(&mut self) -> Option<&mut Vec<Change>> {
        match self {
            Self::Reload(all) | Self::Apply(all) | Self::Kill(all, _) | Self::KillTwice(all, _) => {
                Some(all)
            }
            _ => None,
        }
    }
}

/// Writes a script as JSON, with one step on each line.
pub fn to_text(script: &[Step]) -> String {
    script.iter().map(|step| serde_json::to_string(step).unwrap() + "\n").collect()
}

pub fn from_text(text: &str) -> Vec<Step> {
    serde_json::Deserializer::from_str(text).into_iter().map(Result::unwrap).collect()
}

impl Topology {
    pub fn after(&self, changes: &[Change]) -> Self {
        let mut topology = self.clone();
        changes.iter().for_each(|change| _ = topology.change(change));
        topology
    }

    pub fn holder_of(&self, part: Id) -> Option<Id> {
        self.holders.iter().find(|(_, holder)| holder.part(part).is_some()).map(|(id, _)| *id)
    }

    /// Applies a change, or returns `None` if it does not apply.
    fn change(&mut self, change: &Change) -> Option<()> {
        match change.clone() {
            Change::AddHolder { id, kind, controls, parts } => {
                self.holders.insert(id, Holder { kind, controls, parts });
            }
            Change::RemoveHolder(id) => {
                let feeder = self.parts().find(|(_, part)| part.feeds == Some(id));
                if let Some(feeder) = feeder.map(|(_, part)| part.id) {
                    self.change(&Change::Remove(feeder))?;
                }
                self.holders.remove(&id);
            }
            Change::Add(holder, position, part) => {
                self.holder_of(part.id).is_none().then_some(())?;
                part.feeds.is_none_or(|fed| self.holders.contains_key(&fed)).then_some(())?;
                let parts = &mut self.holders.get_mut(&holder)?.parts;
                parts.insert(position.min(parts.len()), part);
            }
            Change::Remove(id) => {
                // Only a Broker may lose its last part, since the oracle sees that an event has
                // reached a holder only by where it goes next.
                let (holder, _) = self
                    .locate(id)
                    .filter(|(holder, _)| holder.kind == Kind::Broker || holder.parts.len() > 1)?;
                holder.parts.retain(|part| part.id != id);
            }
            Change::Rename(id) => {
                let (holder, index) =
                    self.locate(id).filter(|(holder, _)| !holder.kind.is_flow())?;
                holder.parts[index].name += 1;
            }
            Change::RenameBack(id) => {
                let (holder, index) = self.locate(id)?;
                holder.parts[index].name = holder.parts[index].name.checked_sub(1)?;
            }
            Change::Move(id, position) => {
                let (holder, index) = self.locate(id)?;
                let part = holder.parts.remove(index);
                holder.parts.insert(position.min(holder.parts.len()), part);
            }
            Change::Refilter(id, types) => {
                let (holder, index) = self.locate(id)?;
                let part = &mut holder.parts[index];
                // A Trigger that took its own replies would make a loop.
                part.types = if part.replies { types & !(1 << REPLY) } else { types };
            }
            Change::Readdress(id) => {
                let (holder, index) = self.locate(id)?;
                holder.parts[index].address += 1;
            }
            Change::Pause(id, paused) => match self.holders.get_mut(&id) {
                Some(holder) => holder.controls.paused = paused && holder.kind.is_flow(),
                None => {
                    let (holder, index) =
                        self.locate(id).filter(|(holder, _)| !holder.kind.is_flow())?;
                    holder.parts[index].controls.paused = paused;
                }
            },
        }
        Some(())
    }

    fn locate(&mut self, part: Id) -> Option<(&mut Holder, usize)> {
        let holder = self.holder_of(part)?;
        let holder = self.holders.get_mut(&holder)?;
        let index = holder.parts.iter().position(|candidate| candidate.id == part)?;
        Some((holder, index))
    }
}
