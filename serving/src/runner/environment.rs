//! An instance's variables, and Kubernetes' `$(NAME)`.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::Launch;
use crate::program::{Container, Variable};

/// The longest variable or argument that Linux accepts. Expansion stops here, since references
/// could otherwise double a text without end.
const MAX_BYTES: usize = 128 * 1024;

pub(super) struct Environment(pub BTreeMap<String, String>);

impl Environment {
    pub fn of(launch: &Launch, container: &Container) -> Self {
        let port = launch.port_number(None).filter(|_| container.serves);
        let port = port.map(|port| ("PORT".to_owned(), port.to_string()));
        let mut known = Self(port.clone().into_iter().collect());
        for (name, variable) in &container.env {
            known.0.insert(name.clone(), known.value_of(variable, launch));
        }
        known.0.extend(port.filter(|_| launch.program.follows_port));
        known
    }

    pub fn value_of(&self, variable: &Variable, launch: &Launch) -> String {
        match variable {
            Variable::Template(text) => self.expand(text),
            Variable::Verbatim(text) => text.clone(),
            Variable::InstanceName => launch.instance.to_string(),
            Variable::InstanceUid => {
                Uuid::new_v5(&Uuid::NAMESPACE_OID, launch.instance.as_bytes()).to_string()
            }
            Variable::VolumeFolder(volume) => {
                launch.scratch.folder_of(volume).display().to_string()
            }
        }
    }

    /// Expands each `$(NAME)`. `$$` becomes `$`, and a reference to an unknown variable stays as it
    /// is.
    pub fn expand(&self, mut text: &str) -> String {
        let mut expanded = String::new();
        while let Some((before, after)) =
            text.split_once('$').filter(|_| expanded.len() <= MAX_BYTES)
        {
            expanded += before;
            let reference = after.strip_prefix('(').and_then(|rest| rest.split_once(')'));
            let (value, rest) =
                match reference.and_then(|(name, rest)| Some((self.0.get(name)?, rest))) {
                    Some((value, rest)) => (value.as_str(), rest),
                    None => ("$", after.strip_prefix('$').unwrap_or(after)),
                };
            expanded += value;
            text = rest;
        }
        expanded + text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_expand_as_in_kubernetes() {
        let known = Environment([("A".to_owned(), "$(A)1".to_owned())].into());
        for (text, expanded) in [
            ("-p=$(A)$(A)", "-p=$(A)1$(A)1"),
            ("$$(A) $$", "$(A) $"),
            ("$(B) $A $(A $", "$(B) $A $(A $"),
        ] {
            assert_eq!(known.expand(text), expanded);
        }
    }
}
