//! A web server under one of the controllers that are compared.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use e2e::cluster::Cluster;
use e2e::image;
use e2e::kube::{History, name_of};
use e2e::openshift::OpenShift;
use e2e::process::Process;
use e2e::scene::Scene;
use e2e::web::Web;
use installer_api::manifest::items;
use installer_api::resource::OperatorKind;
use serde_json::Value;

pub const PEER_IMAGE: &str = "localhost/library-go:1";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Run,
    OpenShift,
    LibraryGo(&'static Path),
}

impl Mode {
    /// Both of ours, and then the peer if there is one.
    pub fn all(library_go: Option<&'static Path>) -> Vec<Self> {
        [Self::Run, Self::OpenShift]
            .into_iter()
            .chain(library_go.map(Self::LibraryGo))
            .collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::OpenShift => "openshift",
            Self::LibraryGo(_) => "library-go",
        }
    }
}

pub struct Subject {
    pub mode: Mode,
    pub web: Web<'static>,
    /// `None` is a StaticPodSet.
    pub operator: Option<OpenShift<'static>>,
}

/// A namespace that is never cleared, since that would cost whatever is measured next.
pub fn lasting_scene(cluster: &'static Cluster, name: &str) -> &'static Scene {
    Box::leak(Box::new(Scene::new(cluster, name)))
}

impl Subject {
    /// Creates the resource, which selects the control-plane nodes. `spec` is merged over a set's.
    pub fn create(scene: &'static Scene, name: &str, mode: Mode, spec: &Value) -> Self {
        let web = Web::new(scene, name);
        let operator = match mode {
            Mode::Run => {
                web.create(spec.clone());
                None
            }
            Mode::OpenShift => Some(OpenShift::create(
                web.clone(),
                OperatorKind::KubeControllerManager,
            )),
            Mode::LibraryGo(_) => Some(OpenShift::create(web.clone(), OperatorKind::KubeScheduler)),
        };
        Self {
            mode,
            web,
            operator,
        }
    }

    pub fn command(&self) -> Command {
        let scene = self.web.scene;
        match (&self.operator, self.mode) {
            (None, _) => scene.controller_command(&scene.kubeconfig),
            (Some(operator), Mode::LibraryGo(binary)) => {
                let mut command = Command::new(binary);
                operator.configure(command.arg("operator"), "1", image::WEB);
                command
                    .env("OPERATOR_IMAGE", PEER_IMAGE)
                    .env("TMPDIR", &scene.dir);
                command
            }
            (Some(operator), _) => operator.command("1", image::WEB),
        }
    }

    pub fn start(&self) -> Process {
        self.web.scene.spawn(&mut self.command())
    }

    /// Records its resource, and every other set in the namespace.
    pub fn record(&self) -> History {
        match self
            .operator
            .as_ref()
            .map(|operator| operator.kind.resource())
        {
            Some(resource) => {
                self.web
                    .scene
                    .kube
                    .record(&resource.api_version, &resource.kind, None)
            }
            None => self.web.record(),
        }
    }

    /// When `nodes` nodes first had `revision`.
    pub fn reached(&self, history: &History, revision: i32, nodes: usize) -> Instant {
        let name = if self.operator.is_some() {
            "cluster"
        } else {
            &self.web.name
        };
        let is_done = |resource: &Value| {
            let entries = items(&resource["status"]["nodeStatuses"]).iter();
            name_of(resource) == name
                && entries
                    .filter(|node| node["currentRevision"] == revision)
                    .count()
                    >= nodes
        };
        let began = Instant::now();
        loop {
            if let Some(at) = history.first(is_done) {
                return at;
            }
            assert!(
                began.elapsed() < Duration::from_secs(1800),
                "revision {revision} of {name} is stuck"
            );
            std::thread::sleep(
                (began.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_secs(1)),
            );
        }
    }

    /// Whether an audited request is its controller's or an installer's. Others' controllers may be running too.
    pub fn made(&self, request: &Value) -> bool {
        let home = &self.web.scene.namespace;
        let binary = if matches!(self.mode, Mode::LibraryGo(_)) {
            "library-go"
        } else {
            "installer-"
        };
        let user = request["user"]["username"].as_str().unwrap_or_default();
        let is_own_user = match self.mode {
            Mode::Run => user.starts_with(&format!("system:serviceaccount:{home}:")),
            _ => user == "operator" || user.starts_with(&format!("system:serviceaccount:{home}:")),
        };
        is_own_user
            && request["userAgent"]
                .as_str()
                .is_some_and(|agent| agent.starts_with(binary))
    }
}
