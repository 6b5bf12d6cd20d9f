//! `make generate`.

fn main() {
    let bin = tempfile::tempdir().unwrap();
    e2e::tools::build(bin.path());
    for (path, text) in e2e::generated::files(bin.path()) {
        std::fs::write(path, text).unwrap();
    }
}
