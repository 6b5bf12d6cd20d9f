//! etcd, kube-apiserver, the controller manager and the scheduler, as plain processes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::cluster::free_port;
use crate::nodes::real::{API_ADDRESS, HUB_ADDRESS, address_of};
use crate::process::Process;

pub struct ControlPlane {
    dir: PathBuf,
    /// `host:port` of the API server.
    pub address: String,
    pub etcd_url: String,
    is_real: bool,
    running: Mutex<HashMap<&'static str, Process>>,
}

impl ControlPlane {
    /// Writes certificates and kubeconfigs. Nothing runs yet.
    pub fn new(dir: &Path, is_real: bool, kubelets: &[String]) -> Self {
        let write = |name: &str, text: String| std::fs::write(dir.join(name), text).unwrap();
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "e2e-ca");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (serving, accounts) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let names = [API_ADDRESS.into(), "127.0.0.1".into(), address_of(0)];
        write("ca.crt", authority.pem());
        write(
            "serving.crt",
            CertificateParams::new(names)
                .unwrap()
                .signed_by(&serving, &authority)
                .unwrap()
                .pem(),
        );
        write("serving.key", serving.serialize_pem());
        write("accounts.key", accounts.serialize_pem());
        write("accounts.pub", accounts.public_key_pem());
        let rules = json!([{ "level": "None", "users": ["admin", "system:apiserver"] }, { "level": "None", "userGroups": ["system:nodes"] }, { "level": "Metadata" }]);
        write("audit.json", json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules }).to_string());

        let (address, etcd) = if is_real {
            (format!("{API_ADDRESS}:443"), format!("{HUB_ADDRESS}:2379"))
        } else {
            (
                format!("127.0.0.1:{}", free_port()),
                format!("127.0.0.1:{}", free_port()),
            )
        };
        let this = Self {
            dir: dir.into(),
            address,
            etcd_url: format!("http://{etcd}"),
            is_real,
            running: Mutex::default(),
        };
        // `operator` has the admin's rights, and unlike the admin it is audited.
        let admins =
            ["admin", "operator"].map(|name| (name.to_owned(), name.to_owned(), "system:masters"));
        let mut tokens = String::new();
        for (file, user, group) in admins.into_iter().chain(
            kubelets
                .iter()
                .map(|node| (node.clone(), format!("system:node:{node}"), "system:nodes")),
        ) {
            let token = KeyPair::generate()
                .unwrap()
                .serialize_der()
                .iter()
                .rev()
                .take(16)
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>();
            tokens += &format!("{token},{user},{user},{group}\n");
            this.write_kubeconfig(
                &dir.join(format!("{file}.conf")),
                &format!("https://{}", this.address),
                &token,
                "default",
            );
        }
        write("tokens.csv", tokens);
        this
    }

    pub fn write_kubeconfig(&self, path: &Path, server: &str, token: &str, namespace: &str) {
        let authority = k8s_openapi::ByteString(std::fs::read(self.dir.join("ca.crt")).unwrap());
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "e2e",
            "clusters": [{ "name": "e2e", "cluster": { "server": server, "certificate-authority-data": authority } }],
            "users": [{ "name": "e2e", "user": { "token": token } }],
            "contexts": [{ "name": "e2e", "context": { "cluster": "e2e", "user": "e2e", "namespace": namespace } }],
        });
        std::fs::write(path, config.to_string()).unwrap();
    }

    /// The API server's flags, with its files in `dir`.
    pub fn api_flags(&self, dir: &str) -> Vec<String> {
        let flags = format!(
            "--etcd-servers={} --service-cluster-ip-range=10.96.0.0/24 --allow-privileged --authorization-mode=Node,RBAC \
             --enable-admission-plugins=NodeRestriction --kubelet-preferred-address-types=InternalIP --endpoint-reconciler-type=none \
             --service-account-issuer=https://kubernetes.default.svc --tls-cert-file=DIR/serving.crt --tls-private-key-file=DIR/serving.key \
             --token-auth-file=DIR/tokens.csv --service-account-key-file=DIR/accounts.pub --service-account-signing-key-file=DIR/accounts.key",
            self.etcd_url
        );
        flags
            .split(' ')
            .map(|flag| flag.replace("DIR", dir))
            .collect()
    }

    pub fn start(&self, binary: &'static str) {
        let dir = self.dir.display();
        let client = vec![
            format!("--kubeconfig={dir}/admin.conf"),
            "--leader-elect=false".into(),
            "--secure-port=0".into(),
        ];
        let flags = match binary {
            "etcd" => vec![
                format!("--data-dir={dir}/etcd"),
                format!("--listen-client-urls={}", self.etcd_url),
                format!("--advertise-client-urls={}", self.etcd_url),
                format!("--listen-peer-urls=http://127.0.0.1:{}", free_port()),
            ],
            "kube-apiserver" => {
                let (host, port) = self.address.split_once(':').unwrap();
                let place = [
                    format!("--bind-address={host}"),
                    format!("--secure-port={port}"),
                    format!("--advertise-address={HUB_ADDRESS}"),
                ];
                let audit = [
                    format!("--audit-policy-file={dir}/audit.json"),
                    format!("--audit-log-path={dir}/audit.log"),
                    "--audit-log-maxsize=10000".into(),
                ];
                self.api_flags(&dir.to_string())
                    .into_iter()
                    .chain(place)
                    .chain(audit)
                    .collect()
            }
            "kube-controller-manager" => {
                // Simulated nodes send no heartbeats. Real ones send them often, so that a dead one shows soon.
                let nodes = if self.is_real {
                    "--node-monitor-grace-period=20s"
                } else {
                    "--controllers=*,-node-lifecycle-controller"
                };
                [
                    client,
                    vec![
                        format!("--root-ca-file={dir}/ca.crt"),
                        nodes.into(),
                        "--node-monitor-period=1s".into(),
                        "--kube-api-qps=200".into(),
                    ],
                ]
                .concat()
            }
            _ => client,
        };
        let process = Process::start(
            Command::new(binary).args(flags),
            &self.dir.join(format!("{binary}.log")),
        );
        self.running.lock().unwrap().insert(binary, process);
    }

    pub fn id(&self, binary: &str) -> u32 {
        self.running.lock().unwrap()[binary].id()
    }

    pub fn stop(&self, binary: &str) {
        self.running.lock().unwrap().remove(binary);
    }
}
