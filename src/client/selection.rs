//! Which resources a command is about.

use anyhow::{bail, ensure};
use leat_resources::{Key, Kind, Object, did_you_mean, kinds};
use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use super::Client;

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// KIND[,KIND...] [NAME...], or KIND/NAME...; "all" stands for every Knative kind
    #[arg(value_name = "RESOURCE")]
    pub words: Vec<String>,
    /// Only resources with these labels, such as app=shop
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

/// All of a kind, or one by name.
pub type Target<'a> = (&'static Kind, Option<&'a str>);

impl Selection {
    pub fn targets(&self) -> anyhow::Result<Vec<Target<'_>>> {
        let Some((first, names)) = self.words.split_first() else {
            bail!("name a kind, such as `brokers`, `trigger/NAME` or `all`");
        };
        let mut targets = Vec::new();
        if first.contains('/') {
            for word in &self.words {
                let Some((kind, name)) = word.split_once('/').filter(|(_, name)| !name.is_empty())
                else {
                    bail!("expected KIND/NAME, found {word:?}");
                };
                targets.extend(kinds_called(kind)?.into_iter().map(|kind| (kind, Some(name))));
            }
        } else {
            for kind in first.split(',').map(kinds_called).collect::<Result<Vec<_>, _>>()?.concat()
            {
                targets.extend(names.iter().map(|name| (kind, Some(name.as_str()))));
                targets.extend(names.is_empty().then_some((kind, None)));
            }
        }
        let by_name = targets.iter().any(|(_, name)| name.is_some());
        ensure!(
            !by_name || (self.selector.is_none() && !self.all_namespaces),
            "a name cannot be combined with -l or -A"
        );
        // The server would take these names for a request about the whole collection.
        ensure!(
            !targets.iter().any(|(_, name)| matches!(name, Some("" | "." | ".."))),
            "that is no resource's name"
        );
        Ok(targets)
    }

    pub fn request(&self, client: &Client, (kind, name): Target<'_>) -> RequestBuilder {
        match name {
            Some(name) => client.resource(Method::GET, &Key::new(kind, &client.namespace, name)),
            None => {
                let namespace = (!self.all_namespaces).then_some(client.namespace.as_str());
                client.collection(kind, namespace).query(&[("labelSelector", &self.selector)])
            }
        }
    }

    pub async fn fetch(&self, client: &Client) -> anyhow::Result<Vec<Object>> {
        let mut objects = Vec::new();
        let targets = self.targets()?;
        for (index, &target) in targets.iter().enumerate() {
            // `service/NAME` is whichever kind of Service has that name.
            let is_twin = |other: &Target<'_>| {
                other.0.name == target.0.name && other.0 != target.0 && other.1 == target.1
            };
            let has_twin = |object: &Object| is_twin(&(object.kind, Some(&object.metadata.name)));
            let request = self.request(client, target);
            let answer = if targets[index..].iter().any(is_twin) || objects.iter().any(has_twin) {
                let Some(found) = client.json_if_found(request).await? else { continue };
                found
            } else {
                client.json(request).await?
            };
            objects.extend(match target.1 {
                Some(_) => vec![serde_json::from_value(answer)?],
                None => items_of(target.0, answer)?,
            });
        }
        Ok(objects)
    }

    pub fn report_nothing(&self, client: &Client) {
        let in_namespace = if self.all_namespaces {
            String::new()
        } else {
            format!(" in the namespace {}", client.namespace)
        };
        eprintln!("No resources found{in_namespace}.");
    }
}

/// The one resource that `KIND/NAME` names, or `NAME` of the usual kind.
pub fn key_of(word: &str, usual: &'static Kind, client: &Client) -> anyhow::Result<Key> {
    let (kind, name) = match word.split_once('/') {
        Some((kind, name)) => (kinds_called(kind)?.pop().unwrap_or(usual), name),
        None => (usual, word),
    };
    ensure!(!matches!(name, "" | "." | ".."), "that is no resource's name");
    Ok(Key::new(kind, &client.namespace, name))
}

/// Finds the kinds that `word` names by plural, singular, short name or category, with or without
/// the group.
fn kinds_called(word: &str) -> anyhow::Result<Vec<&'static Kind>> {
    let word = word.to_lowercase();
    let (name, group) = word.split_once('.').unwrap_or((&word, ""));
    let is_called = |kind: &&Kind| {
        let is_name =
            kind.plural == name || kind.singular() == name || kind.short_names.contains(&name);
        (is_name && kind.group.starts_with(group)) || kind.categories().contains(&word.as_str())
    };
    let found: Vec<_> = kinds::ALL.iter().copied().filter(is_called).collect();
    ensure!(
        !found.is_empty(),
        "unknown kind {word:?}; {}",
        did_you_mean(name, kinds::ALL.iter().map(|kind| kind.plural))
    );
    Ok(found)
}

/// Reads a list. Kubernetes leaves the kind out of the items of its own kinds.
pub(super) fn items_of(kind: &Kind, mut list: Value) -> serde_json::Result<Vec<Object>> {
    let items: Vec<serde_json::Map<String, Value>> = serde_json::from_value(list["items"].take())?;
    let complete = |mut item: serde_json::Map<String, Value>| {
        item.extend([
            ("apiVersion".into(), kind.api_version().into()),
            ("kind".into(), kind.name.into()),
        ]);
        serde_json::from_value(item.into())
    };
    items.into_iter().map(complete).collect()
}
