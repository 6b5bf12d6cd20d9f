//! The whole cluster.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use futures::StreamExt;
use installer_api::manifest::items;
use serde_json::{Value, json};

use crate::control_plane::ControlPlane;
use crate::image::{self, Image};
use crate::kube::{Kube, RUNTIME};
use crate::nodes::real::{self, Kubelets};
use crate::nodes::simulated::Simulation;
use crate::{sandbox, wait_until};

enum Nodes {
    Real(Kubelets),
    Simulated(Arc<Simulation>),
}

pub struct Cluster {
    pub dir: PathBuf,
    pub kube: Kube,
    pub nodes: Vec<String>,
    pub control_plane: Arc<ControlPlane>,
    kind: Nodes,
}

/// A port that nothing here has been given, from below the range that the kernel hands out itself.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 20_000 + (std::process::id() % 20) as u16 * 600;
    std::iter::repeat_with(|| base + NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// The body of a 200 reply over plain HTTP.
pub fn http_get(address: &str, path: &str) -> Option<String> {
    http(address, &format!("GET {path} HTTP/1.0\r\n\r\n"))
}

pub fn http(address: &str, request: &str) -> Option<String> {
    let mut stream =
        TcpStream::connect_timeout(&address.parse().unwrap(), Duration::from_secs(2)).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    stream.write_all(request.as_bytes()).ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    head.lines()
        .next()?
        .contains(" 200 ")
        .then(|| body.to_owned())
}

impl Cluster {
    /// Enters the sandbox, and starts a cluster there that lasts as long as the binary.
    pub fn start(node_count: usize) -> &'static Self {
        let (dir, is_real) = (sandbox::enter(), sandbox::has_real_nodes());
        let nodes: Vec<String> = (0..node_count)
            .map(|index| format!("node-{index}"))
            .collect();
        let kubelets = is_real.then(|| Kubelets::new(&dir, &nodes));
        let control_plane = Arc::new(ControlPlane::new(
            &dir,
            is_real,
            if is_real { &nodes } else { &[] },
        ));
        for binary in ["etcd", "kube-apiserver"] {
            control_plane.start(binary);
        }
        let kube = Kube::new(&dir.join("admin.conf"));
        await_api(&kube);
        for binary in ["kube-controller-manager", "kube-scheduler"] {
            control_plane.start(binary);
        }
        let kind = match kubelets {
            Some(kubelets) => Nodes::Real(kubelets),
            None => Nodes::Simulated(Simulation::start(
                &dir,
                &kube.0,
                control_plane.clone(),
                &nodes,
            )),
        };
        let this = Box::leak(Box::new(Self {
            dir,
            kube,
            nodes,
            control_plane,
            kind,
        }));
        if is_real {
            for node in this.nodes.iter() {
                this.kubelets().power_on(node);
            }
            this.load(&Image::busybox().archive(
                &[image::PAUSE, image::WEB, image::WEB_2],
                &["sleep", "2147483647"],
            ));
            this.load(&Image::product(&this.dir.join("bin")).archive(&[image::INSTALLER], &[]));
            for node in this.nodes.iter() {
                this.await_node(node, true);
            }
        }
        this.label_nodes();
        this.kube.install_crd(&installer_api::resource::crd());
        this
    }

    pub fn label_nodes(&self) {
        let labels = &json!({ "metadata": { "labels": { "node-role.kubernetes.io/control-plane": "", "node-role.kubernetes.io/master": "" } } });
        let label = |node| async move {
            _ = self
                .kube
                .0
                .merge(&format!("/api/v1/nodes/{node}"), labels)
                .await
                .unwrap()
        };
        RUNTIME.block_on(futures::stream::iter(&self.nodes).for_each_concurrent(8, label));
    }

    /// Which kind of node this is, for people.
    pub fn describe(&self) -> String {
        match self.kind {
            Nodes::Real(_) => {
                format!(
                    "{} real kubelets on cgroup v{}",
                    self.nodes.len(),
                    crate::nodes::cgroup::version()
                )
            }
            Nodes::Simulated(_) => {
                format!("{} simulated nodes on a real API server", self.nodes.len())
            }
        }
    }

    #[track_caller]
    pub fn kubelets(&self) -> &Kubelets {
        match &self.kind {
            Nodes::Real(kubelets) => kubelets,
            Nodes::Simulated(_) => panic!("this needs real kubelets"),
        }
    }

    pub fn load(&self, archive: &[u8]) {
        std::thread::scope(|scope| {
            self.nodes
                .iter()
                .for_each(|node| _ = scope.spawn(|| self.kubelets().load(node, archive)))
        });
    }

    pub fn address(&self, node: &str) -> String {
        real::address_of(self.nodes.iter().position(|name| name == node).unwrap())
    }

    /// Where a node's absolute `path` is, as seen from here.
    pub fn on_node(&self, node: &str, path: &str) -> PathBuf {
        self.dir.join(node).join(&path[1..])
    }

    /// What a web server on `node` serves now.
    pub fn page(&self, node: &str, full_name: &str, port: u16) -> Option<String> {
        match &self.kind {
            Nodes::Real(_) => http_get(&format!("{}:{port}", self.address(node)), "/"),
            Nodes::Simulated(simulation) => simulation.page(node, full_name),
        }
    }

    pub fn await_node(&self, node: &str, is_ready: bool) {
        wait_until(&format!("{node} to have Ready {is_ready}"), || {
            let node = self.kube.get(&format!("/api/v1/nodes/{node}"));
            items(&node["status"]["conditions"])
                .iter()
                .any(|condition| {
                    condition["type"] == "Ready" && (condition["status"] == "True") == is_ready
                })
        });
    }

    pub fn start_api(&self) {
        self.control_plane.start("kube-apiserver");
        await_api(&self.kube);
    }

    pub fn admin_config(&self) -> PathBuf {
        self.dir.join("admin.conf")
    }

    /// A binary with the admin's kubeconfig.
    pub fn command(&self, binary: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(binary);
        command
            .env("KUBECONFIG", self.admin_config())
            .env("KUBECACHEDIR", self.dir.join("kubectl-cache"));
        command
    }

    /// A kubeconfig that works outside the sandbox.
    pub fn expose(&self) -> PathBuf {
        let port = RUNTIME.block_on(sandbox::expose(
            &self.dir,
            self.control_plane.address.clone(),
        ));
        let (inside, path) = (
            std::fs::read_to_string(self.admin_config()).unwrap(),
            self.dir.join("kubeconfig"),
        );
        std::fs::write(
            &path,
            inside.replace(&self.control_plane.address, &format!("127.0.0.1:{port}")),
        )
        .unwrap();
        path
    }

    /// How far the audit log has got. It holds the requests of all but the admin and the nodes.
    pub fn audit_mark(&self) -> u64 {
        self.dir
            .join("audit.log")
            .metadata()
            .map_or(0, |log| log.len())
    }

    /// The requests since `mark`, each once. A watch counts when it starts.
    pub fn requests_since(&self, mark: u64) -> Vec<Value> {
        let mut log = std::fs::File::open(Path::new(&self.dir).join("audit.log")).unwrap();
        std::io::Seek::seek(&mut log, std::io::SeekFrom::Start(mark)).unwrap();
        let entries = std::io::BufRead::lines(std::io::BufReader::new(log))
            .filter_map(|line| serde_json::from_str::<Value>(&line.ok()?).ok());
        entries
            .filter(|entry| (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted"))
            .collect()
    }
}

fn await_api(kube: &Kube) {
    let ask = || {
        RUNTIME.block_on(async {
            tokio::time::timeout(
                Duration::from_secs(2),
                kube.0
                    .client()
                    .request_text(http::Request::get("/readyz").body(Vec::new()).unwrap()),
            )
            .await
        })
    };
    wait_until("the API server", || matches!(ask(), Ok(Ok(_))));
}
