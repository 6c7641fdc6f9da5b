//! `docs/architecture.md` says that data flows one way. This keeps that true.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::bed::repository;

type Module = Vec<String>;

/// The text of every module of the crate in this directory, without its tests.
fn modules(directory: &Path, module: &Module, found: &mut BTreeMap<Module, String>) {
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let child = [module.clone(), vec![name.clone()]].concat();
        if path.is_dir() && name != "bin" {
            modules(&path, &child, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") && name != "tests" {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned();
            let is_parent = matches!(name.as_str(), "mod" | "lib" | "main");
            found.insert(if is_parent { module.clone() } else { child }, code);
        }
    }
}

/// The paths of a `use` tree such as `a::{b, c::{d, e}}`.
fn paths(tree: &str) -> Vec<String> {
    let (mut prefixes, mut word, mut found) = (Vec::new(), String::new(), Vec::new());
    for c in tree.chars().chain([',']).filter(|c| !c.is_whitespace()) {
        match c {
            '{' => prefixes.push(std::mem::take(&mut word)),
            ',' | '}' => {
                if !word.is_empty() {
                    found.push(prefixes.concat() + &std::mem::take(&mut word));
                }
                if c == '}' {
                    prefixes.pop();
                }
            }
            _ => word.push(c),
        }
    }
    found
}

/// Which modules each one imports from.
fn imports(source: PathBuf) -> BTreeMap<Module, BTreeSet<Module>> {
    let mut texts = BTreeMap::new();
    modules(&source, &Module::new(), &mut texts);
    let mut imports = BTreeMap::new();
    for (module, text) in &texts {
        let statements = text.split("\nuse ").skip(1).chain(text.split("\npub use ").skip(1));
        let mut imported = BTreeSet::new();
        for path in statements.flat_map(|statement| paths(statement.split(';').next().unwrap())) {
            let mut target = module.clone();
            for part in path.split("::") {
                match part {
                    "crate" => target.clear(),
                    "super" => drop(target.pop()),
                    _ if texts.contains_key(&[target.clone(), vec![part.into()]].concat()) => {
                        target.push(part.into());
                    }
                    _ => break,
                }
            }
            imported.insert(target);
        }
        imported.remove(module);
        imports.insert(module.clone(), imported);
    }
    imports
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for source in ["src", "src/bin/clsteer"] {
        let mut left = imports(repository().join(source));
        assert!(left.values().map(BTreeSet::len).sum::<usize>() > 100);
        // What imports nothing that is left is in no circle.
        while let Some(leaf) =
            left.iter().find(|(_, imported)| !imported.iter().any(|other| left.contains_key(other)))
        {
            left.remove(&leaf.0.clone());
        }
        assert!(left.is_empty(), "{:?}", left.keys().collect::<Vec<_>>());
    }
}

#[test]
fn each_part_of_the_library_uses_only_those_before_it() {
    let order =
        ["host", "inventory", "config", "plan", "reentry", "settings", "rocr", "opencl", "vulkan"];
    // `lib.rs` has the empty name, and comes after all of the parts.
    let rank = |module: &Module| match module.first() {
        None => order.len(),
        Some(name) => {
            let position = order.iter().position(|part| part == name);
            position.unwrap_or_else(|| panic!("`{name}` has no place in the order of the parts"))
        }
    };
    for (module, imported) in imports(repository().join("src")) {
        let own = rank(&module);
        assert!(imported.iter().all(|other| rank(other) <= own), "{module:?}: {imported:?}");
    }
    for (module, imported) in imports(repository().join("src/bin/clsteer")) {
        let is_command = |module: &Module| module.len() == 2 && module[0] == "commands";
        assert!(module.is_empty() || !imported.iter().any(is_command), "{module:?}");
    }
}
