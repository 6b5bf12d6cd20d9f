//! Real kubelets on containerd, each in namespaces of its own on one bridge.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::json;

use super::cgroup;
use crate::image::PAUSE;
use crate::process::{Process, Run, shell};

/// The `kubernetes` Service's own address, so that pods need no kube-proxy.
pub const API_ADDRESS: &str = "10.96.0.1";
pub const HUB_ADDRESS: &str = "10.77.0.1";
/// The kubelet overwrites these unless they already read so. Each node sees private files in their place.
const TUNABLES: [(&str, u8); 4] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
];

pub fn address_of(index: usize) -> String {
    format!("10.77.0.{}", 10 + index)
}

pub struct Kubelets {
    dir: PathBuf,
    running: Mutex<HashMap<String, Process>>,
}

impl Kubelets {
    /// Builds the network and the nodes' disks, inside the sandbox's namespaces.
    pub fn new(dir: &Path, nodes: &[String]) -> Self {
        assert_eq!(
            std::process::id(),
            1,
            "real nodes are only made inside the sandbox"
        );
        shell(&format!(
            "mount -t tmpfs tmpfs /run; ip link set lo up; ip link add hub type bridge
             ip addr add {HUB_ADDRESS}/24 dev hub; ip addr add {API_ADDRESS}/32 dev hub; ip link set hub up"
        ));
        let this = Self {
            dir: dir.into(),
            running: Mutex::default(),
        };
        for (index, node) in nodes.iter().enumerate() {
            let (address, pods) = (address_of(index), format!("10.244.{index}.0/24"));
            shell(&format!(
                "ip netns add {node}; ip link add to-{node} type veth peer name eth0 netns {node}
                 ip link set to-{node} master hub up; ip route add {pods} via {address}
                 ip netns exec {node} bash -ec 'ip link set lo up; ip addr add {address}/24 dev eth0; ip link set eth0 up
                     ip route add default via {HUB_ADDRESS}; echo 1 > /proc/sys/net/ipv4/ip_forward'"
            ));
            this.write_disk(node, &address, &pods);
        }
        this
    }

    fn write_disk(&self, node: &str, address: &str, pods: &str) {
        let disk = self.dir.join(node);
        for directory in [
            "etc/kubernetes/manifests",
            "etc-upper",
            "etc-work",
            "var/lib",
            "var/log",
            "cni",
        ] {
            fs::create_dir_all(disk.join(directory)).unwrap();
        }
        let (write, root) = (
            |name: &str, text: String| fs::write(disk.join(name), text).unwrap(),
            disk.display(),
        );
        let addresses =
            json!({ "type": "host-local", "subnet": pods, "routes": [{ "dst": "0.0.0.0/0" }] });
        write(
            "cni/pods.conf",
            json!({ "cniVersion": "0.4.0", "name": "pods", "type": "ptp", "ipam": addresses })
                .to_string(),
        );
        // Root may lack CAP_SYS_RESOURCE here, so neither binary insists on lowering limits or OOM scores.
        write(
            "containerd.toml",
            format!(
                "version = 2\n[plugins.'io.containerd.internal.v1.opt']\npath = '/run/opt'\n[plugins.'io.containerd.grpc.v1.cri']\n\
             sandbox_image = '{PAUSE}'\nrestrict_oom_score_adj = true\ndisable_apparmor = true\ndisable_hugetlb_controller = true\n\
             cni = {{ bin_dir = '/usr/lib/cni', conf_dir = '{root}/cni' }}\n"
            ),
        );
        write(
            "kubelet.json",
            json!({
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "featureGates": { "KubeletInUserNamespace": true },
                "staticPodPath": "/etc/kubernetes/manifests",
                "volumePluginDir": "/run/volume-plugins",
                "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
                "authorization": { "mode": "AlwaysAllow" },
                "nodeLeaseDurationSeconds": 12,
                "cgroupsPerQOS": false,
                "enforceNodeAllocatable": [],
                "failSwapOn": false,
                "makeIPTablesUtilChains": false,
                "resolvConf": "",
                "imageGCHighThresholdPercent": 100,
                "evictionHard": { "memory.available": "1Mi" },
                "localStorageCapacityIsolation": false,
            })
            .to_string(),
        );
        write(
            "boot",
            format!(
                "hostname {node}; mount -t sysfs sysfs /sys\n{}exec unshare --pid --kill-child --mount-proc bash -e '{root}/init'\n",
                cgroup::mount_script()
            ),
        );
        let tunables = TUNABLES.map(|(key, value)| {
            format!("echo {value} > /run/tunable; mount --bind /run/tunable /proc/sys/{key}; rm /run/tunable\n")
        });
        // The kubelet reports this ID, by which the controller knows of a reboot.
        let boot_id = "cat /proc/sys/kernel/random/uuid > /run/boot_id; mount --bind /run/boot_id /proc/sys/kernel/random/boot_id";
        // An overlay on /etc gives /etc/kubernetes a mount point without making one on the host.
        write("init", format!(
            "cd '{root}'; mount -t tmpfs tmpfs /run; mkdir /run/lock; {boot_id}\n{}\
             mount -t overlay overlay -o lowerdir=/etc,upperdir=etc-upper,workdir=etc-work /etc; mkdir -p /etc/kubernetes
             for directory in etc/kubernetes var/lib var/log; do mount --bind $directory /$directory; done; mount --make-rshared /
             containerd --config containerd.toml &
             until [ -S /run/containerd/containerd.sock ]; do sleep 0.05; done
             while true; do
                 until [ ! -e kubelet.off ]; do sleep 0.1; done
                 kubelet --config kubelet.json --kubeconfig ../{node}.conf --node-ip {address} & echo $! > kubelet.pid; wait $! || sleep 0.1
             done\n",
            tunables.concat()
        ));
    }

    pub fn power_on(&self, node: &str) {
        let boot = self.dir.join(node).join("boot");
        let script = format!(
            "{}exec nsenter --net=/run/netns/{node} unshare --mount --uts --ipc --cgroup bash -e '{}'",
            cgroup::join_script(&self.dir, node),
            boot.display()
        );
        shell(&format!("ip link set to-{node} up"));
        let process = Process::start(
            Command::new("bash").args(["-ec", &script]),
            &self.dir.join(format!("{node}.log")),
        );
        self.running.lock().unwrap().insert(node.into(), process);
    }

    /// Every process on the node ends at once, and the node stops answering.
    pub fn power_off(&self, node: &str) {
        shell(&format!("ip link set to-{node} down"));
        self.running.lock().unwrap().remove(node);
        cgroup::remove(&self.dir, node);
    }

    /// Stops the kubelet alone, or lets it start again. Containers go on running.
    pub fn set_kubelet(&self, node: &str, is_on: bool) {
        let disk = self.dir.join(node);
        if is_on {
            return fs::remove_file(disk.join("kubelet.off")).unwrap();
        }
        fs::write(disk.join("kubelet.off"), "").unwrap();
        let kubelet = fs::read_to_string(disk.join("kubelet.pid")).unwrap();
        self.command(node, "bash")
            .args(["-c", &format!("kill -KILL {kubelet}")])
            .run()
            .ok();
    }

    /// A command that runs on the node.
    pub fn command(&self, node: &str, binary: &str) -> Command {
        let parent = self.running.lock().unwrap()[node].id();
        let init = crate::wait_for("the node to boot", || {
            let init = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))
                .ok()?
                .trim()
                .to_owned();
            Path::new(&format!("/proc/{init}/root/run/containerd/containerd.sock"))
                .exists()
                .then_some(init)
        });
        let mut command = Command::new("nsenter");
        command.args(["--target", &init, "--mount", "--pid", "--net", binary]);
        command
    }

    pub fn load(&self, node: &str, archive: &[u8]) {
        self.command(node, "ctr")
            .args(["-n", "k8s.io", "images", "import", "-"])
            .run_with_input(archive)
            .ok();
    }
}
