//! Imports run one way: each directory of `src/` uses only those before it.

use std::fs;
use std::path::{Path, PathBuf};

/// A new directory takes its place here, in `src/lib.rs` and in docs/architecture.md.
const ORDER: &[&str] = &[
    "base", "format", "cleanup", "log", "store", "protocol", "client", "archive", "shred",
    "replay", "offload", "maintain", "restore", "export", "embedded", "serve", "admin", "config",
    "app", "api", "cli",
];
/// The same within a directory. Those in one inner list may not use each other either.
const SERVE_ORDER: &[&[&str]] = &[&["tiered", "groups"], &["standalone", "proxy"]];
/// These are compiled only for tests and fuzzing, and may use anything.
const FOR_TESTS: &[&str] = &["testing", "simulation"];

fn source_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).expect("a directory").map(|entry| entry.expect("an entry").path()).collect()
}

/// Without the files of tests.
fn source_files(path: &Path) -> Vec<PathBuf> {
    match path.file_stem() {
        Some(name) if name == "tests" => Vec::new(),
        _ if path.is_dir() => entries(path).iter().flat_map(|path| source_files(path)).collect(),
        _ => Vec::from_iter(path.extension().filter(|it| *it == "rs").map(|_| path.to_owned())),
    }
}

/// Every path that `text` names through `crate::` or `super::`, from the crate's root on.
fn paths_in(module: &[&str], text: &str) -> Vec<Vec<String>> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    let code: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n").replace("pub(in crate::", "");
    let mut paths = Vec::new();
    for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if code[..at].ends_with("::") {
            continue;
        }
        let rest = &code[at..];
        let len =
            rest.find(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).unwrap_or(rest.len());
        let mut path: Vec<String> = module.iter().map(|name| name.to_string()).collect();
        for name in rest[..len].split("::").filter(|name| !name.is_empty()) {
            match name {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                _ => path.push(name.to_owned()),
            }
        }
        match rest[len..].strip_prefix('{').and_then(|list| list.split(';').next()) {
            Some(list) => paths.extend(list.split(',').filter_map(|item| {
                let name = item.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next()?;
                (!name.is_empty()).then(|| [path.clone(), vec![name.to_owned()]].concat())
            })),
            None => paths.push(path),
        }
    }
    paths
}

fn may_use(module: &[&str], path: &[String]) -> bool {
    let place = |name: &str| ORDER.iter().position(|it| *it == name);
    let serve_place = |name: &str| SERVE_ORDER.iter().position(|names| names.contains(&name));
    match (module, path) {
        (["serve", own, ..], [top, other, ..]) if top == "serve" => {
            own == other || serve_place(other) < serve_place(own)
        }
        // An item that the crate's root re-exports has no place, and would hide where it is from.
        ([own, ..], [other, ..]) => place(other).is_some() && place(other) <= place(own),
        _ => false,
    }
}

fn wrong_imports(module: &[&str], text: &str) -> Vec<String> {
    let wrong = paths_in(module, text).into_iter().filter(|path| !may_use(module, path));
    wrong.map(|path| format!("{} uses {}", module.join("::"), path.join("::"))).collect()
}

#[test]
fn each_directory_imports_only_those_before_it() {
    let mut wrong = Vec::new();
    for dir in entries(&source_dir()).iter().filter(|path| path.is_dir()) {
        let name = dir.file_name().unwrap().to_str().unwrap();
        if FOR_TESTS.contains(&name) {
            continue;
        }
        assert!(ORDER.contains(&name), "give src/{name} a place in ORDER");
        for file in source_files(dir) {
            let relative = file.strip_prefix(source_dir()).unwrap().with_extension("");
            let module = relative.iter().map(|name| name.to_str().unwrap());
            let module: Vec<_> = module.filter(|name| *name != "mod").collect();
            wrong.extend(wrong_imports(&module, &fs::read_to_string(&file).unwrap()));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// `scripts/check-install --for-real` also compiles the library without them, which takes minutes.
#[test]
fn only_the_command_uses_the_crates_of_its_feature() {
    let manifest = fs::read_to_string(source_dir().join("../Cargo.toml")).unwrap();
    let manifest: toml::Table = manifest.parse().unwrap();
    let crates = manifest["features"]["cli"].as_array().unwrap().iter();
    let crates: Vec<_> =
        crates.map(|it| it.as_str().unwrap()[4..].replace('-', "_") + "::").collect();
    assert!(crates.contains(&"clap::".to_owned()) && crates.contains(&"mimalloc::".to_owned()));
    let is_command = |file: &PathBuf| {
        ["cli", "export", "main.rs"].iter().any(|it| file.starts_with(source_dir().join(it)))
    };
    for file in source_files(&source_dir()).into_iter().filter(|file| !is_command(file)) {
        let text = fs::read_to_string(&file).unwrap();
        for line in text.lines().filter(|line| !line.contains(r#"cfg_attr(feature = "cli""#)) {
            assert!(crates.iter().all(|name| !line.contains(name)), "{}: {line}", file.display());
        }
    }
}

#[test]
fn each_way_to_write_a_wrong_import_is_caught() {
    for (module, text, count) in [
        (&["client", "cluster"][..], "use crate::base::Error; use super::{Network, Tcp};", 0),
        (&["client", "cluster"], "use crate::serve::proxy::Proxy;", 1),
        (&["client", "cluster"], "use crate::{base, archive::Topic, cli};", 2),
        (&["client", "cluster"], "fn f() { super::super::cli::main() }", 1),
        (&["client"], "use super::archive;", 1),
        (&["client"], "use crate::Reader;", 1),
        (&["serve", "proxy", "session"], "use crate::serve::tiered::Tiers;", 0),
        (&["serve", "proxy", "session"], "use crate::serve::standalone::Broker;", 1),
        (&["serve", "tiered"], "use super::proxy::Proxy;", 1),
    ] {
        assert_eq!(wrong_imports(module, text).len(), count, "{text}");
    }
}

#[test]
fn the_manual_lists_the_directories_in_that_order() {
    let manual = fs::read_to_string(source_dir().join("../docs/architecture.md")).unwrap();
    let table = manual.split("| Directory | Job |").nth(1).unwrap().split("\n\n").next().unwrap();
    let listed: Vec<_> = table.lines().filter_map(|row| row.split('`').nth(1)).collect();
    assert_eq!(listed, ORDER);
}
