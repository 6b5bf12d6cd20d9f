//! Asking a pod on this node whether it works.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use http::StatusCode;
use installer_api::BoxError;
use installer_api::client::{Api, ApiFailure};
use installer_api::manifest::{HttpGet, Probe};
use installer_api::text::short_hash;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Listening sockets, each by its boot and its inode. An inode is never reused within a boot, so a
/// socket that is not in an earlier set was opened since.
pub type Listeners = BTreeSet<String>;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("its container {0} is not running")]
    NotRunning(String),
    #[error("the old pod still holds its port")]
    OldPodListens,
    #[error("the probe of {address} answers {status}")]
    Status { address: String, status: StatusCode },
    #[error("the probe of {address} fails: {source}")]
    NoAnswer { address: String, source: BoxError },
    #[error("the pod keeps exiting")]
    Restarting,
    #[error("the kubelet has not started the pod; its log says why")]
    NotStarted,
}

/// The sockets that listen on the probes' ports.
pub fn listeners(probes: &[Probe]) -> Listeners {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let boot = short_hash(read("/proc/sys/kernel/random/boot_id").as_bytes());
    let sockets = read("/proc/net/tcp") + &read("/proc/net/tcp6");
    let mut listeners = Listeners::new();
    for (port, inode) in sockets.lines().filter_map(parse_listener) {
        if probes.iter().any(|probe| probe.port == port) {
            listeners.insert(format!("{boot}-{inode}"));
        }
    }
    listeners
}

/// The port and inode in a line of `/proc/net/tcp`, if that socket listens.
fn parse_listener(line: &str) -> Option<(u16, &str)> {
    const LISTEN: &str = "0A";
    let [_, local, _, LISTEN, _, _, _, _, _, inode, ..] =
        line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let (_, port) = local.rsplit_once(':')?;
    Some((u16::from_str_radix(port, 16).ok()?, inode))
}

/// Makes one probe as the kubelet would: any status below 400 passes, and no certificate is checked.
pub async fn run(probe: &Probe, node_address: IpAddr) -> Result<(), ProbeError> {
    let host = probe
        .host
        .clone()
        .unwrap_or_else(|| node_address.to_string());
    let address = if host.contains(':') {
        format!("[{host}]:{}", probe.port)
    } else {
        format!("{host}:{}", probe.port)
    };
    match request(&address, probe.http.as_ref()).await {
        Ok(status) if status.as_u16() < 400 => Ok(()),
        Ok(status) => Err(ProbeError::Status { address, status }),
        Err(source) => Err(ProbeError::NoAnswer { address, source }),
    }
}

/// Whether an API server answers at `address`. It may well refuse a request with no credentials.
pub async fn is_api_server_up(address: &str) -> bool {
    let get = HttpGet {
        https: true,
        path: "/readyz".into(),
        headers: Vec::new(),
    };
    request(address, Some(&get))
        .await
        .is_ok_and(|status| !status.is_server_error())
}

/// With no HTTP request to make, a connection counts as 200.
async fn request(address: &str, get: Option<&HttpGet>) -> Result<StatusCode, BoxError> {
    let attempt = async {
        match get {
            Some(get) => http_get(address, get).await,
            None => {
                tokio::net::TcpStream::connect(address).await?;
                Ok(StatusCode::OK)
            }
        }
    };
    tokio::time::timeout(PROBE_TIMEOUT, attempt)
        .await
        .unwrap_or_else(|_| Err("no answer".into()))
}

async fn http_get(address: &str, get: &HttpGet) -> Result<StatusCode, BoxError> {
    let scheme = if get.https { "https" } else { "http" };
    let mut config = kube::Config::new(format!("{scheme}://{address}").parse()?);
    config.accept_invalid_certs = true;
    config.root_cert = Some(Vec::new());
    let mut request = http::Request::get(&get.path);
    for (name, value) in &get.headers {
        request = request.header(name, value);
    }
    let client = Api::new(config, crate::BINARY)?.client();
    let response = client
        .send(request.body(kube::client::Body::empty())?)
        .await
        .map_err(ApiFailure::from)?;
    Ok(response.status())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_found_by_its_port_and_a_new_one_differs() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let probes = [Probe {
            host: None,
            port: socket.local_addr().unwrap().port(),
            http: None,
        }];
        let first = listeners(&probes);
        assert!(!first.is_empty());
        drop(socket);
        assert!(listeners(&probes).is_disjoint(&first));
    }
}
