//! The probe that a node can make itself, with no kubelet and no API server.

use serde_json::Value;

use super::{Manifest, items};

/// A connection to a port of a pod on the host network, and perhaps a request over it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The host. `None` is the node's own address, as for the kubelet.
    pub host: Option<String>,
    /// The port.
    pub port: u16,
    /// The request, for an `httpGet` probe. Of a `grpc` probe, only the connection is made.
    pub http: Option<HttpGet>,
}

/// The request of an `httpGet` probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpGet {
    /// Whether it goes over TLS.
    pub https: bool,
    /// Its path.
    pub path: String,
    /// Its headers.
    pub headers: Vec<(String, String)>,
}

impl Probe {
    /// For each container that has one, its readiness probe, or else its startup or liveness probe.
    pub fn all_of(pod: &Manifest) -> Vec<Self> {
        if pod.spec()["hostNetwork"] != true {
            return Vec::new();
        }
        let best = |container: &Value| {
            let kinds = ["readinessProbe", "startupProbe", "livenessProbe"];
            kinds
                .into_iter()
                .find_map(|kind| Self::parse(&container[kind], container))
        };
        items(&pod.spec()["containers"])
            .iter()
            .filter_map(best)
            .collect()
    }

    fn parse(probe: &Value, container: &Value) -> Option<Self> {
        let text = |value: &Value| {
            value
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let get = probe.get("httpGet");
        let target = get.or(probe.get("tcpSocket")).or(probe.get("grpc"))?;
        let port = match &target["port"] {
            name @ Value::String(_) => &items(&container["ports"])
                .iter()
                .find(|port| port["name"] == *name)?["containerPort"],
            number => number,
        };
        let header = |header: &Value| Some((text(&header["name"])?, text(&header["value"])?));
        Some(Self {
            host: text(&target["host"]),
            port: port.as_u64()?.try_into().ok()?,
            http: get.map(|get| HttpGet {
                https: get["scheme"] == "HTTPS",
                path: format!(
                    "/{}",
                    text(&get["path"])
                        .unwrap_or_default()
                        .trim_start_matches('/')
                ),
                headers: items(&get["httpHeaders"])
                    .iter()
                    .filter_map(header)
                    .collect(),
            }),
        })
    }
}
