//! Asking a pod on this node whether it works.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use http::StatusCode;
use installer_api::client::{Api, ApiError};
use installer_api::manifest::Manifest;
use installer_api::probe::{HttpGet, Probe};
use installer_api::text::{one_line, short_hash};

use crate::disk;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
pub const POD_LOGS: &str = "/var/log/pods";

/// The sockets that listen on the probes' ports. A socket's inode is never reused within a boot, so
/// one that is not in an earlier result was opened since.
pub fn listeners(probes: &[Probe]) -> BTreeSet<String> {
    const LISTEN: &str = "0A";
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let boot = short_hash(read("/proc/sys/kernel/random/boot_id").as_bytes());
    let sockets = read("/proc/net/tcp") + &read("/proc/net/tcp6");
    let listener = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTEN, _, _, _, _, _, inode, ..] => {
            let port = u16::from_str_radix(local.rsplit(':').next()?, 16).ok()?;
            probes.iter().any(|probe| probe.port == port).then(|| format!("{boot}-{inode}"))
        }
        _ => None,
    };
    sockets.lines().filter_map(listener).collect()
}

/// Makes one probe as the kubelet would: any status below 400 passes, and no certificate is checked.
pub async fn run(probe: &Probe, node_address: IpAddr) -> Result<(), String> {
    let host = probe.host.clone().unwrap_or_else(|| node_address.to_string());
    let address =
        if host.contains(':') { format!("[{host}]:{}", probe.port) } else { format!("{host}:{}", probe.port) };
    match ask(&address, probe.http.as_ref()).await {
        Ok(status) if status.as_u16() < 400 => Ok(()),
        Ok(status) => Err(format!("the probe of {address} answers {status}")),
        Err(cause) => Err(format!("the probe of {address} fails: {cause}")),
    }
}

/// Whether an API server answers at `address`. It may well refuse a request with no credentials.
pub async fn is_api_up(address: &str) -> bool {
    let get = HttpGet { https: true, path: "/readyz".into(), headers: Vec::new() };
    ask(address, Some(&get)).await.is_ok_and(|status| !status.is_server_error())
}

/// With no request to make, a connection counts as 200.
async fn ask(address: &str, get: Option<&HttpGet>) -> Result<StatusCode, String> {
    let attempt = async {
        let Some(get) = get else {
            return tokio::net::TcpStream::connect(address)
                .await
                .map(|_| StatusCode::OK)
                .map_err(|error| error.to_string());
        };
        let url = format!("{}://{address}", if get.https { "https" } else { "http" });
        let mut config = kube::Config::new(url.parse().map_err(|_| "the probe's host is not valid")?);
        (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
        let client = Api::new(config, crate::PROGRAM).map_err(|error| error.to_string())?.client();
        let request = get
            .headers
            .iter()
            .fold(http::Request::get(&get.path), |request, (name, value)| request.header(name, value));
        let request = request.body(kube::client::Body::empty()).map_err(|error| error.to_string())?;
        Ok(client.send(request).await.map_err(|error| ApiError::new(String::new(), &error).cause)?.status())
    };
    tokio::time::timeout(PROBE_TIMEOUT, attempt).await.unwrap_or_else(|_| Err("no answer".into()))
}

/// The end of the pod's newest container log, from the kubelet's log folder.
pub fn last_words(pod: &Manifest, node: &str) -> Option<String> {
    use std::io::{Read, Seek, SeekFrom};
    let children = |dir: &Path| {
        disk::list(dir).unwrap_or_default().into_iter().map(|(name, _)| dir.join(name)).collect::<Vec<_>>()
    };
    let prefix = format!("{POD_LOGS}/{}-{node}_", pod.full_name().replace('/', "_"));
    let pods = children(Path::new(POD_LOGS)).into_iter().filter(|dir| dir.to_string_lossy().starts_with(&prefix));
    let logs = pods.flat_map(|dir| children(&dir)).flat_map(|container| children(&container));
    let written =
        logs.filter_map(|log| Some((log.metadata().ok().filter(|file| file.len() > 0)?.modified().ok()?, log)));
    let mut log = std::fs::File::open(written.max()?.1).ok()?;
    log.seek(SeekFrom::Start(log.metadata().ok()?.len().saturating_sub(4096))).ok()?;
    let mut tail = Vec::new();
    log.take(8192).read_to_end(&mut tail).ok()?;
    // Each line is `<time> <stream> <tag> <text>`.
    let tail = String::from_utf8_lossy(&tail);
    let lines: Vec<&str> =
        tail.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).filter(|text| !text.trim().is_empty()).collect();
    Some(one_line(&lines[lines.len().saturating_sub(2)..].join(" "), 400)).filter(|words| !words.is_empty())
}
