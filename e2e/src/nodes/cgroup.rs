//! A cgroup for each node, under version 1 or 2.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";
const V1_CONTROLLERS: [&str; 8] = [
    "cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids",
];

pub fn version() -> u8 {
    if Path::new(ROOT).join("cgroup.controllers").exists() {
        2
    } else {
        1
    }
}

/// Each version 1 hierarchy that a kubelet needs, by its controllers, with our own cgroup in it.
fn hierarchies() -> Vec<(String, PathBuf)> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let is_needed = controllers == "name=systemd"
            || controllers
                .split(',')
                .any(|name| V1_CONTROLLERS.contains(&name));
        is_needed.then(|| {
            (
                controllers.to_owned(),
                Path::new(ROOT)
                    .join(controllers.trim_start_matches("name="))
                    .join(path),
            )
        })
    };
    own.lines().filter_map(parse).collect()
}

/// Under version 2, only the root may both hold processes and hand controllers down.
fn parents() -> Vec<PathBuf> {
    if version() == 2 {
        vec![ROOT.into()]
    } else {
        hierarchies().into_iter().map(|(_, own)| own).collect()
    }
}

fn prefix(sandbox: &Path) -> String {
    format!("{}-", sandbox.file_name().unwrap().display())
}

/// Makes the node's cgroups, and gives the shell commands that join them.
pub fn join_script(sandbox: &Path, node: &str) -> String {
    let join = |parent: PathBuf| {
        let cgroup = parent.join(prefix(sandbox) + node);
        fs::create_dir_all(&cgroup).unwrap();
        for file in ["cpuset.cpus", "cpuset.mems"]
            .into_iter()
            .filter(|file| version() == 1 && cgroup.join(file).exists())
        {
            fs::write(cgroup.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
        }
        format!("echo $$ > '{}/cgroup.procs'\n", cgroup.display())
    };
    parents().into_iter().map(join).collect()
}

/// The shell commands that mount the node's cgroups as its root, once it is in a cgroup namespace.
pub fn mount_script() -> String {
    if version() == 2 {
        return format!(
            "mount -t cgroup2 cgroup2 {ROOT}; mkdir -p {ROOT}/init; echo $$ > {ROOT}/init/cgroup.procs
             for c in $(<{ROOT}/cgroup.controllers); do echo +$c > {ROOT}/cgroup.subtree_control; done\n"
        );
    }
    let mount = |(controllers, _): (String, PathBuf)| {
        let directory = controllers.trim_start_matches("name=");
        let options = if directory == controllers {
            controllers.clone()
        } else {
            format!("none,{controllers}")
        };
        let links = directory
            .split(',')
            .filter(|name| *name != directory)
            .map(|name| format!("ln -s {directory} {ROOT}/{name}\n"));
        format!(
            "mkdir {ROOT}/{directory}; mount -t cgroup -o {options} cgroup {ROOT}/{directory}\n{}",
            links.collect::<String>()
        )
    };
    format!(
        "mount -t tmpfs tmpfs {ROOT}\n{}",
        hierarchies().into_iter().map(mount).collect::<String>()
    )
}

/// Removes the cgroups of the sandbox's nodes whose names begin with `node`, once their processes have gone.
pub fn remove(sandbox: &Path, node: &str) {
    fn remove_tree(cgroup: &Path) -> bool {
        children(cgroup).iter().all(|child| remove_tree(child)) && fs::remove_dir(cgroup).is_ok()
    }
    fn children(cgroup: &Path) -> Vec<PathBuf> {
        fs::read_dir(cgroup)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.is_dir())
            .collect()
    }
    let is_ours = |cgroup: &PathBuf| {
        cgroup
            .file_name()
            .unwrap()
            .to_string_lossy()
            .starts_with(&(prefix(sandbox) + node))
    };
    for cgroup in parents()
        .iter()
        .flat_map(|parent| children(parent))
        .filter(is_ours)
    {
        crate::wait_until("a node's processes to end", || remove_tree(&cgroup));
    }
}

pub fn remove_all(sandbox: &Path) {
    remove(sandbox, "");
}
