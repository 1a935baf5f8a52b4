//! The direction of imports among the library's modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Graph = BTreeMap<String, BTreeSet<String>>;

/// The source at `path`, a file or a folder, without its comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().filter(|line| !line.trim().starts_with("//"));
    lines.flat_map(|line| [line, " "]).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// What follows each `crate::`: one name, or all in its braces.
fn names_from_the_root(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::").skip(1).flat_map(|rest| {
        let (scope, count) = match rest.starts_with('{') {
            true => (rest.split(';').next().unwrap(), usize::MAX),
            false => (rest, 1),
        };
        words(scope).take(count)
    })
}

/// For each top-level module, those that it names, also through the root's exports.
fn imports() -> Graph {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut modules = BTreeMap::new();
    for entry in fs::read_dir(source).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let whole: &mut String = modules.entry(name).or_default();
        whole.push_str(&code(&path));
    }
    let root = modules.remove("lib").unwrap();
    let mut homes: BTreeMap<&str, &str> = modules.keys().map(|name| (&**name, &**name)).collect();
    for export in root.split("pub use ").skip(1) {
        let mut path = words(export.split(';').next().unwrap()).filter(|word| *word != "crate");
        let module = path.next().unwrap();
        homes.extend(path.map(|name| (name, module)));
    }
    let imported = |code| {
        let found = names_from_the_root(code).filter_map(|name| homes.get(name));
        found.map(|module| (*module).to_owned()).collect()
    };
    let rows = modules.iter();
    rows.map(|(name, code)| (name.clone(), imported(code)))
        .collect()
}

/// The shortest chain of imports from `from` to `to`.
fn chain<'a>(graph: &'a Graph, from: &'a str, to: &str) -> Option<Vec<&'a str>> {
    let mut chains = std::collections::VecDeque::from([vec![from]]);
    let mut seen = BTreeSet::new();
    while let Some(chain) = chains.pop_front() {
        for next in graph.get(*chain.last()?).into_iter().flatten() {
            let longer = [&chain[..], &[next]].concat();
            if next == to {
                return Some(longer);
            } else if seen.insert(next) {
                chains.push_back(longer);
            }
        }
    }
    None
}

#[test]
fn no_import_circle_runs_through_control() {
    let graph = imports();
    assert!(chain(&graph, "nic", "control").is_some());
    assert!(chain(&graph, "control", "core").is_some());
    assert_eq!(chain(&graph, "control", "control"), None);
}
