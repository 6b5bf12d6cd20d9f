//! Finds, installs or builds the binaries that a cluster needs. It says what it installs.

use std::path::{Path, PathBuf};
use std::process::Command;

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.4.16";
const CLUSTER_BINARIES: [&str; 7] = [
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "kubelet",
    "kubeadm",
];
/// What real kubelets and their scenarios need, each with its Debian package.
const NODE_BINARIES: [(&str, &str); 7] = [
    ("containerd", "containerd"),
    ("runc", "runc"),
    ("busybox", "busybox-static"),
    ("ip", "iproute2"),
    ("strace", "strace"),
    ("keepalived", "keepalived"),
    ("/usr/lib/cni/ptp", "containernetworking-plugins"),
];

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn search_path() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect()
}

fn find_in(directories: &[PathBuf], binary: &str) -> Option<PathBuf> {
    directories
        .iter()
        .map(|directory| directory.join(binary))
        .find(|path| path.is_file())
}

pub fn find(binary: &str) -> Option<PathBuf> {
    find_in(&search_path(), binary)
}

fn run(command: &mut Command) {
    let status = command.stdout(std::io::stderr()).status();
    assert!(
        status.as_ref().is_ok_and(|status| status.success()),
        "{:?} failed: {status:?}",
        command.get_program()
    );
}

/// Gets everything ready, with our own binaries in `bin`, and gives the PATH that has it all.
pub fn prepare(bin: &Path, real_nodes: bool) -> std::ffi::OsString {
    let assets = std::env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from);
    let mut path: Vec<PathBuf> = [bin.into()]
        .into_iter()
        .chain(assets.clone())
        .chain(search_path())
        .collect();
    if CLUSTER_BINARIES
        .iter()
        .any(|binary| find_in(&path, binary).is_none())
    {
        path.insert(1 + assets.iter().len(), kubernetes());
    }
    let missing: Vec<&str> = NODE_BINARIES
        .iter()
        .filter(|(binary, _)| find(binary).is_none())
        .map(|(_, package)| *package)
        .collect();
    if real_nodes && !missing.is_empty() {
        eprintln!(
            "Installing {} with apt-get. (E2E_NODES=simulated needs none of them.)",
            missing.join(", ")
        );
        run(Command::new("apt-get").args(["update", "-qq"]));
        run(Command::new("apt-get")
            .args(["install", "-qqy", "--no-install-recommends"])
            .args(missing)
            .env("DEBIAN_FRONTEND", "noninteractive"));
    }
    build(bin);
    std::env::join_paths(path).unwrap()
}

fn kubernetes() -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(
        || std::env::home_dir().unwrap().join(".cache"),
        PathBuf::from,
    );
    let prefix = cache.join(format!(
        "staticpod-installer/kubernetes-{KUBERNETES}-etcd-{ETCD}"
    ));
    if !prefix.join("complete").exists() {
        let binaries = CLUSTER_BINARIES.join(", ");
        assert!(
            find("micromamba").is_some(),
            "install micromamba, or put these on PATH or in $KUBEBUILDER_ASSETS: {binaries}"
        );
        eprintln!(
            "Installing Kubernetes {KUBERNETES} and etcd {ETCD} from conda-forge into {}",
            prefix.display()
        );
        std::fs::remove_dir_all(&prefix).ok();
        let packages = [
            format!("kubernetes-server={KUBERNETES}"),
            format!("kubernetes-client={KUBERNETES}"),
            format!("etcd={ETCD}"),
        ];
        run(Command::new("micromamba")
            .args(["create", "-qy", "-c", "conda-forge", "-p"])
            .arg(&prefix)
            .args(packages));
        std::fs::write(prefix.join("complete"), "").unwrap();
    }
    prefix.join("bin")
}

/// Builds our binaries, statically linked, in the profile that this binary was built in.
/// `$E2E_BINARIES` names a directory of ready ones instead.
pub fn build(bin: &Path) {
    std::fs::create_dir_all(bin).unwrap();
    let (profile, directory) = if cfg!(debug_assertions) {
        ("dev", "debug")
    } else {
        ("release", "release")
    };
    let target =
        std::env::var_os("CARGO_TARGET_DIR").map_or_else(|| "target".into(), PathBuf::from);
    for (package, kind, name, below) in [
        ("installer-cli", "--bin", "installer-cli", ""),
        ("installer-cli", "--bin", "kubectl-staticpod", ""),
        ("installer-controller", "--bin", "installer-controller", ""),
        (
            "installer-controller",
            "--example",
            "proxy_operator",
            "examples",
        ),
    ] {
        // Only scenarios run the example, and an optimized build of it is slow.
        if kind == "--example" && !cfg!(debug_assertions) {
            continue;
        }
        let built = std::env::var_os("E2E_BINARIES")
            .map(|directory| Path::new(&directory).join(name))
            .unwrap_or_else(|| {
                let mut cargo = Command::new(env!("CARGO"));
                // The variables that cargo sets for this package would make build scripts run again.
                let is_ours = |name: &String| {
                    ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
                        .iter()
                        .any(|prefix| name.starts_with(prefix))
                };
                for name in std::env::vars().map(|(name, _)| name).filter(is_ours) {
                    cargo.env_remove(name);
                }
                cargo.current_dir(workspace()).args([
                    "rustc",
                    "--quiet",
                    "--profile",
                    profile,
                    "-p",
                    package,
                    kind,
                    name,
                ]);
                run(cargo.args(["--", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"]));
                workspace()
                    .join(&target)
                    .join(directory)
                    .join(below)
                    .join(name)
            });
        std::fs::copy(&built, bin.join(name))
            .unwrap_or_else(|error| panic!("{}: {error}", built.display()));
    }
}
