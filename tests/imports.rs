//! No two files import each other, directly or by way of others. A name counts as imported from
//! the file that defines it, so a file that only re-exports is in no circle.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::Visit;
use syn::{Attribute, Item, UseTree, Visibility};

type ItemPath = Vec<String>;
type Crate = BTreeMap<ItemPath, Module>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// The full path of each name that the file imports or re-exports.
    imports: BTreeMap<String, ItemPath>,
    /// The paths that the file's own code depends on, as they are written.
    mentions: Vec<ItemPath>,
}

impl Visit<'_> for Module {
    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test =
        |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test))
}

fn flatten(tree: &UseTree, prefix: &[String], found: &mut Vec<(String, ItemPath)>) {
    let with = |name: &syn::Ident| match name.to_string() {
        name if name == "self" && !prefix.is_empty() => prefix.to_vec(),
        name => [prefix, &[name]].concat(),
    };
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident), found),
        UseTree::Name(name) => found.push((with(&name.ident).pop().unwrap(), with(&name.ident))),
        UseTree::Rename(name) => found.push((name.rename.to_string(), with(&name.ident))),
        UseTree::Group(group) => group.items.iter().for_each(|tree| flatten(tree, prefix, found)),
        UseTree::Glob(_) => panic!("import names one by one, not with {}::*", prefix.join("::")),
    }
}

fn load(file: PathBuf, path: ItemPath, all: &mut Crate) {
    let items = syn::parse_file(&std::fs::read_to_string(&file).unwrap()).unwrap().items;
    let only_lists = items.iter().all(|item| matches!(item, Item::Use(_) | Item::Mod(_)));
    let mut module = Module { file: file.clone(), ..Module::default() };
    for item in &items {
        match item {
            Item::Mod(inner) if is_for_tests(&inner.attrs) => {}
            Item::Mod(inner) if inner.content.is_none() => {
                let (name, folder) =
                    (inner.ident.to_string(), file.with_file_name(inner.ident.to_string()));
                let file = if folder.join("mod.rs").exists() {
                    folder.join("mod.rs")
                } else {
                    folder.with_extension("rs")
                };
                load(file, [&path[..], &[name]].concat(), all);
            }
            Item::Use(import) => {
                let mut found = Vec::new();
                flatten(&import.tree, &[], &mut found);
                if !only_lists && matches!(import.vis, Visibility::Inherited) {
                    module.mentions.extend(found.iter().map(|(_, path)| path.clone()));
                }
                module.imports.extend(found);
            }
            other => module.visit_item(other),
        }
    }
    all.insert(path, module);
}

/// Follows `path` from the module `at`. Returns the module that it ends in, and whether it names an
/// item there and not the module itself. Returns `None` for what is not in this crate.
fn resolve(all: &Crate, mut at: ItemPath, path: &[String]) -> Option<(ItemPath, bool)> {
    for (index, name) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(name)].concat();
        match (name.as_str(), all[&at].imports.get(name)) {
            ("crate", _) => at.clear(),
            ("super", _) => drop(at.pop()),
            ("self", _) => {}
            // A macro or a function may have the name of a module, and is then the last word.
            _ if all.contains_key(&child)
                && (index + 1 < path.len() || !all[&at].imports.contains_key(name)) =>
            {
                at = child
            }
            (_, Some(target)) if target[0] == *name => return None,
            (_, Some(target)) => match resolve(all, at, target)? {
                (module, false) => at = module,
                item => return Some(item),
            },
            _ => return (index > 0).then_some((at, true)),
        }
    }
    Some((at, false))
}

/// Returns each set of files that reach each other through their imports.
fn circles(root: PathBuf) -> BTreeSet<Vec<PathBuf>> {
    let mut all = Crate::new();
    load(root, Vec::new(), &mut all);
    let imports = |from: &ItemPath| -> BTreeSet<ItemPath> {
        let found = all[from].mentions.iter().filter_map(|path| resolve(&all, from.clone(), path));
        found.filter(|(to, is_item)| *is_item && to != from).map(|(to, _)| to).collect()
    };
    let edges: BTreeMap<_, _> = all.keys().map(|from| (from, imports(from))).collect();
    let reach = |from: &ItemPath| {
        let (mut reached, mut unvisited) = (BTreeSet::new(), Vec::from_iter(&edges[from]));
        while let Some(next) = unvisited.pop() {
            unvisited.extend(reached.insert(next).then(|| &edges[next]).into_iter().flatten());
        }
        reached
    };
    let reached: BTreeMap<_, _> = all.keys().map(|from| (from, reach(from))).collect();
    let circle = |from: &ItemPath| -> Vec<_> {
        let members = reached[from].iter().filter(|to| reached[**to].contains(from));
        members.map(|member| all[*member].file.clone()).collect()
    };
    all.keys().map(circle).filter(|files| !files.is_empty()).collect()
}

#[test]
fn no_files_import_each_other() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folders = [top.to_owned(), top.join("control")]
        .into_iter()
        .flat_map(|parent| parent.read_dir().unwrap());
    let libraries = folders
        .map(|folder| folder.unwrap().path().join("src/lib.rs"))
        .filter(|root| root.exists());
    let roots: Vec<_> = libraries.chain([top.join("src/main.rs")]).collect();
    assert!(roots.len() > 10, "{roots:?}");
    let found: Vec<_> = roots.into_iter().flat_map(circles).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("lib.rs", "mod a; mod b; mod c; mod d; pub use a::A;"),
        ("a.rs", "use super::b::B; pub struct A(B);"),
        ("b.rs", "use crate::c; pub struct B(c::C);"),
        ("c.rs", "pub struct C(Box<crate::A>);"),
        ("d.rs", "use crate::A; pub struct D(A);"),
    ] {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    let expected = ["a.rs", "b.rs", "c.rs"].map(|name| dir.path().join(name));
    assert_eq!(circles(dir.path().join("lib.rs")), [expected.to_vec()].into());
}
