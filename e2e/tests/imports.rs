//! Imports go one way: each top-level module uses only those that its crate's `lib.rs` lists before it.

use std::path::{Path, PathBuf};

fn source_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.with_extension("rs")];
    }
    std::fs::read_dir(path)
        .unwrap()
        .flat_map(|entry| source_files(&entry.unwrap().path()))
        .collect()
}

#[test]
fn no_module_imports_one_that_comes_after_it() {
    for name in ["installer-api", "installer-controller", "installer-cli"] {
        let src = e2e::tools::workspace().join(name).join("src");
        let lib = std::fs::read_to_string(src.join("lib.rs")).unwrap();
        let modules: Vec<&str> = lib
            .lines()
            .filter_map(|line| {
                line.trim_start_matches("pub ")
                    .strip_prefix("mod ")?
                    .strip_suffix(';')
            })
            .collect();
        assert!(modules.len() >= 5, "{name} lists {modules:?}");
        for (index, module) in modules.iter().enumerate() {
            for file in source_files(&src.join(module)) {
                let text = std::fs::read_to_string(&file).unwrap();
                for later in &modules[index + 1..] {
                    assert!(
                        !imported(&text, "crate::").contains(later),
                        "{} imports {later}",
                        file.display()
                    );
                }
            }
        }
    }
}

/// The first name of each path after `prefix`, in either form: `prefix::a::b` or `prefix::{a, c::d}`.
fn imported<'a>(text: &'a str, prefix: &str) -> Vec<&'a str> {
    let first_name = |path: &'a str| {
        path.trim()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .next()
            .unwrap()
    };
    let mut names = Vec::new();
    for rest in text.split(prefix).skip(1) {
        match rest.strip_prefix('{') {
            Some(group) => {
                names.extend(group.split(';').next().unwrap().split(',').map(first_name))
            }
            None => names.push(first_name(rest)),
        }
    }
    names
}

#[test]
fn no_two_files_of_a_directory_import_each_other() {
    for name in ["installer-api", "installer-controller", "installer-cli"] {
        for file in source_files(&e2e::tools::workspace().join(name).join("src")) {
            let text = std::fs::read_to_string(&file).unwrap_or_default();
            let own_name = file.file_stem().unwrap().to_str().unwrap();
            for sibling in imported(&text, "super::") {
                let theirs = std::fs::read_to_string(file.with_file_name(format!("{sibling}.rs")));
                assert!(
                    !imported(&theirs.unwrap_or_default(), "super::").contains(&own_name),
                    "{} and {sibling} import each other",
                    file.display()
                );
            }
        }
    }
}
