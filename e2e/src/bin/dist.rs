//! `make dist`: static binaries, the image archive, the manifests and their checksums.

use std::fs;

use e2e::image::{Image, sha256};
use e2e::tools;

fn main() {
    let (dist, bin) = (
        tools::workspace().join("dist"),
        tempfile::tempdir().unwrap(),
    );
    tools::build(bin.path());
    fs::remove_dir_all(&dist).ok();
    fs::create_dir(&dist).unwrap();
    for binary in ["installer-cli", "installer-controller", "kubectl-staticpod"] {
        fs::copy(bin.path().join(binary), dist.join(binary)).unwrap();
    }
    let name = concat!("staticpod-installer:", env!("CARGO_PKG_VERSION"));
    fs::write(
        dist.join("staticpod-installer.tar"),
        Image::product(bin.path()).archive(&[name], &[]),
    )
    .unwrap();
    fs::copy(
        tools::workspace().join("deploy/installer.yaml"),
        dist.join("installer.yaml"),
    )
    .unwrap();
    let mut files: Vec<_> = fs::read_dir(&dist)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    files.sort();
    let sums: String = files
        .iter()
        .map(|file| {
            format!(
                "{}  {}\n",
                sha256(&fs::read(file).unwrap()),
                file.file_name().unwrap().display()
            )
        })
        .collect();
    fs::write(dist.join("SHA256SUMS"), &sums).unwrap();
    print!("{sums}");
}
