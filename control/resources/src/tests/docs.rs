//! The tables in the docs say what the declarations do.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Backend, Kind, Role, all_settings, kinds};

type Table = BTreeMap<String, BTreeSet<String>>;

/// Reads the table with that header: from each row, its first cell and the list in `column`.
fn table(page: &str, header: &str, column: usize) -> Table {
    let path = format!("{}/../../docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let rows = text.lines().skip_while(|line| *line != header).skip(2);
    let row = |line: &str| {
        let cells: Vec<_> = line[1..].split('|').map(str::trim).collect();
        let items = cells[column].split(", ").filter(|item| !item.is_empty());
        let items = items.flat_map(|item| match item {
            "any channel" => Kind::with(Role::Channel).map(name).collect(),
            item => vec![item.trim_matches('`').trim_end_matches(" (to read)").to_owned()],
        });
        (cells[0].split('`').nth(1).unwrap().to_owned(), items.collect())
    };
    rows.take_while(|line| line.starts_with('|')).map(row).collect()
}

fn name(kind: &Kind) -> String {
    if kind == &kinds::SERVICE { "Core Service" } else { kind.name }.to_owned()
}

#[test]
fn each_annotation_is_listed_with_its_kinds() {
    let declared = all_settings().map(|setting| {
        let kinds = kinds::ALL.iter().filter(|kind| kind.takes(setting));
        (setting.name().to_owned(), kinds.map(|kind| name(kind)).collect())
    });
    assert_eq!(table("manifests.md", "| Annotation | On | Value |", 1), declared.collect());
}

#[test]
fn a_setting_names_only_kinds_that_exist() {
    for name in all_settings().flat_map(|setting| setting.scope().1) {
        assert!(kinds::ALL.iter().any(|kind| kind.name == *name), "{name}");
    }
}

#[test]
fn each_role_is_listed_with_its_kinds() {
    let mut declared = Table::new();
    for (kind, role) in
        kinds::ALL.iter().flat_map(|kind| kind.roles.iter().map(move |role| (kind, role)))
    {
        declared.entry(format!("{role:?}")).or_default().insert(name(kind));
    }
    assert_eq!(table("extending.md", "| Role | Meaning | Kinds |", 2), declared);
}

#[test]
fn each_of_knatives_kinds_is_listed_in_its_group() {
    let mut declared = Table::new();
    for kind in kinds::ALL.iter().filter(|kind| kind.group != "leat.dev") {
        let group = if kind.group.is_empty() { "v1" } else { kind.group };
        declared.entry(group.into()).or_default().insert(kind.name.into());
    }
    let mut listed = table("knative.md", "| Group | Supported | Absent |", 1);
    listed.retain(|_, supported| !supported.is_empty());
    assert_eq!(listed, declared);
}

#[test]
fn each_backend_is_listed_with_its_kind() {
    let kind_of =
        |backend| Kind::backing_channels().filter(move |kind| kind.backend == Some(backend));
    let declared =
        Backend::all().map(|backend| (backend.name.into(), kind_of(backend).map(name).collect()));
    let header = "| Backend | A 202 means | Kind | Replicas share it | Undelivered events are kept | Choose it for |";
    assert_eq!(table("manifests.md", header, 2), declared.collect());
}
