//! Image archives, built with no daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::process::Run;
use crate::tools;

pub const INSTALLER: &str = "localhost/staticpod-installer:1";
pub const WEB: &str = "localhost/web:1";
/// The same content as [`WEB`].
pub const WEB_2: &str = "localhost/web:2";
pub const PAUSE: &str = "localhost/pause:1";
/// On no node and in no registry.
pub const MISSING: &str = "localhost/missing:1";

/// One layer of binaries.
#[derive(Default)]
pub struct Image {
    files: BTreeMap<String, PathBuf>,
    applets: Vec<&'static str>,
}

impl Image {
    /// What the Containerfile builds: the two binaries in `bin`, and nothing else.
    pub fn product(bin: &Path) -> Self {
        let binaries = ["installer-cli", "installer-controller"];
        Self {
            files: binaries
                .map(|name| (format!("usr/bin/{name}"), bin.join(name)))
                .into(),
            applets: Vec::new(),
        }
    }

    pub fn busybox() -> Self {
        Self {
            applets: vec!["sh", "sleep", "httpd", "cat", "echo"],
            ..Self::default()
        }
        .with(&tools::find("busybox").unwrap())
    }

    /// Adds a binary, and the libraries that it links.
    pub fn with(mut self, binary: &Path) -> Self {
        self.files.insert(
            format!("usr/bin/{}", binary.file_name().unwrap().display()),
            binary.into(),
        );
        // Some Go binaries need the loader and do not say so to ldd. The shell's libraries bring it in.
        let linked = Command::new("ldd").arg(binary).arg("/bin/sh").run().stdout;
        for library in linked
            .split_whitespace()
            .filter(|word| word.starts_with('/') && word.contains(".so"))
            .map(Path::new)
        {
            let name = library.file_name().unwrap().to_string_lossy();
            let inside = if name.starts_with("ld-") {
                library.to_string_lossy()[1..].to_owned()
            } else {
                format!("usr/lib/{name}")
            };
            self.files.insert(inside, library.into());
        }
        self
    }

    /// An archive in the form of `docker save`.
    pub fn archive(&self, names: &[&str], command: &[&str]) -> Vec<u8> {
        let mut layer = tar::Builder::new(Vec::new());
        for (inside, source) in &self.files {
            add(&mut layer, inside, &std::fs::read(source).unwrap());
        }
        for applet in &self.applets {
            let mut link = header(0);
            link.set_entry_type(tar::EntryType::Symlink);
            layer
                .append_link(&mut link, format!("usr/bin/{applet}"), "busybox")
                .unwrap();
        }
        let layer = layer.into_inner().unwrap();
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": { "Env": ["PATH=/usr/bin"], "Cmd": command },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))] },
        });
        let manifest =
            json!([{ "Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"] }]);
        let mut archive = tar::Builder::new(Vec::new());
        add(&mut archive, "layer.tar", &layer);
        add(&mut archive, "config.json", config.to_string().as_bytes());
        add(
            &mut archive,
            "manifest.json",
            manifest.to_string().as_bytes(),
        );
        archive.into_inner().unwrap()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

fn header(size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

fn add(archive: &mut tar::Builder<Vec<u8>>, path: &str, bytes: &[u8]) {
    archive
        .append_data(&mut header(bytes.len()), path, bytes)
        .unwrap();
}
