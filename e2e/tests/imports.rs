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
                        !text.contains(&format!("crate::{later}::")),
                        "{} imports {later}",
                        file.display()
                    );
                }
            }
        }
    }
}
