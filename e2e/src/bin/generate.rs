//! `make generate`.

fn main() {
    let bin = tempfile::tempdir().unwrap();
    e2e::tools::build(bin.path());
    e2e::generated::files(bin.path()).into_iter().for_each(|(path, text)| std::fs::write(path, text).unwrap());
}
