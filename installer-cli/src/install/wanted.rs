//! Step 4 of an install: asking whether it is still wanted. Together with the lock, this does the job of
//! library-go's 30 s sleep.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use installer_api::client::{Api, until_answered};
use installer_api::protocol::{Attempt, InstallArgs, Layout, NotWanted, Peers, Report};
use installer_api::resource::{Reason, Status};
use installer_api::text::{join_first_few, object_name};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, VersionMatch};
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::Result;

/// Long enough for a lost SYN to be sent again once.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

fn withdrawn(why: impl std::fmt::Display) -> Report {
    Report::new(Reason::Withdrawn, format!("{why}, so nothing was changed"))
}

fn not_wanted(error: NotWanted) -> Report {
    withdrawn(&error).with_source(error)
}

/// The name of the installer's own pod, checked because it goes into a selector.
fn own_pod_name(args: &InstallArgs) -> Result<Option<String>> {
    let checked = args.pod_name.as_deref().map(object_name).transpose();
    checked.map_err(|error| Report::from_error(Reason::InstallerFailed, error))
}

/// The UID of the installer's own pod. library-go's controller passes only the pod's name.
pub async fn own_pod_uid(api: &Api, args: &InstallArgs) -> Result<Option<String>> {
    let (Some(name), None) = (&own_pod_name(args)?, &args.pod_uid) else {
        return Ok(args.pod_uid.clone());
    };
    match until_answered(api, |api| async move {
        api.namespaced::<Pod>(&args.namespace)
            .get_metadata(name)
            .await
    })
    .await?
    {
        Some(pod) => Ok(pod.uid),
        None => Err(withdrawn(format!(
            "the installer's pod {name} no longer exists"
        ))),
    }
}

/// Asks the API server, and then the peers.
pub async fn confirm(
    api: &Api,
    args: &InstallArgs,
    layout: &Layout,
    own_uid: Option<&str>,
) -> Result<()> {
    let request = args.request.as_ref();
    let owner_path = request.and_then(|request| request.owner.as_deref());
    let (installers, status) = futures::try_join!(
        installers(api, args, layout, owner_path.is_some()),
        owner_status(api, owner_path)
    )?;
    let attempt = Attempt {
        names: &layout.names,
        node: &args.node_name,
        revision: args.revision,
        pod_name: args.pod_name.as_deref(),
        pod_uid: own_uid,
    };
    attempt.check_pods(&installers).map_err(not_wanted)?;
    let Some(request) = request else {
        return Ok(());
    };
    if let Some(status) = status {
        attempt
            .check_status(request.id.attempt, &status)
            .map_err(not_wanted)?;
    }
    if let Some(peers) = &request.peers {
        check_peers(peers, &unreachable_peers(peers).await)?;
    }
    Ok(())
}

/// The status of the resource at `path`. One that has been deleted has an empty status.
async fn owner_status(api: &Api, path: Option<&str>) -> Result<Option<Status>> {
    #[derive(Deserialize)]
    struct Owner {
        #[serde(default)]
        status: Status,
    }
    let Some(path) = path else {
        return Ok(None);
    };
    let request = http::Request::get(path).body(Vec::new());
    let request = &request.map_err(|error| Report::from_error(Reason::InstallerFailed, error))?;
    match until_answered(api, |api| async move {
        api.send::<Owner>(request.clone()).await
    })
    .await
    {
        Ok(owner) => Ok(Some(owner.status)),
        Err(error) if error.is_not_found() => Ok(Some(Status::default())),
        Err(error) => Err(error.into()),
    }
}

/// This static pod's installers on the node.
///
/// To answer an uncached list, an API server may read every pod of the namespace, once for each node.
/// So where the owner's status is read too, only the installer's own pod is read uncached. The list
/// then comes from the server's cache, as of that pod or later. It can miss only an installer that is
/// newer still, and the status shows that one, because a controller stores an attempt before it
/// creates the pod.
async fn installers(
    api: &Api,
    args: &InstallArgs,
    layout: &Layout,
    reads_owner: bool,
) -> Result<Vec<ObjectMeta>> {
    let mut labels = String::from("app=installer");
    for (key, value) in layout.labels() {
        labels += &format!(",{key}={value}");
    }
    let on_node = format!("spec.nodeName={}", args.node_name);
    let all = ListParams::default().labels(&labels).fields(&on_node);
    let list = |params: ListParams| async move {
        let params = &params;
        until_answered(api, |api| async move {
            api.namespaced::<Pod>(&args.namespace)
                .list_metadata(params)
                .await
        })
        .await
    };
    let (Some(name), true) = (own_pod_name(args)?, reads_owner) else {
        return Ok(list(all).await?);
    };
    let own = list(
        all.clone()
            .fields(&format!("{on_node},metadata.name={name}")),
    )
    .await?;
    match own.first().and_then(|own| own.resource_version.as_ref()) {
        Some(version) => Ok(list(all.at(version).matching(VersionMatch::NotOlderThan)).await?),
        None => Ok(own),
    }
}

/// A dead node shows Ready for most of a minute, so its pod is asked directly.
async fn unreachable_peers(peers: &Peers) -> Vec<SocketAddr> {
    let connections = peers.addresses.iter().map(|address| async move {
        match tokio::time::timeout(PEER_TIMEOUT, tokio::net::TcpStream::connect(address)).await {
            Ok(Ok(_)) => None,
            _ => Some(*address),
        }
    });
    join_all(connections).await.into_iter().flatten().collect()
}

fn check_peers(peers: &Peers, unreachable: &[SocketAddr]) -> Result<()> {
    if unreachable.len() + peers.unknown.len() <= peers.max_down {
        return Ok(());
    }
    let mut causes = Vec::new();
    if !unreachable.is_empty() {
        let addresses: Vec<String> = unreachable.iter().map(ToString::to_string).collect();
        causes.push(format!(
            "the peer at {} does not answer",
            join_first_few(&addresses, ", ")
        ));
    }
    if !peers.unknown.is_empty() {
        let nodes = join_first_few(&peers.unknown, ", ");
        causes.push(format!("the peer on {nodes} cannot be asked, since the node has no InternalIP (set the kubelet's --node-ip)"));
    }
    Err(withdrawn(causes.join(" and ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_with_no_address_counts_as_down() {
        let address: SocketAddr = "192.0.2.2:2380".parse().unwrap();
        let peers = |max_down| Peers {
            addresses: vec![address],
            unknown: vec!["c".into()],
            max_down,
        };
        let report = check_peers(&peers(0), &[]).unwrap_err();
        assert!(
            report.reason == Reason::Withdrawn
                && report.message.contains("the peer on c cannot be asked"),
            "{report}"
        );
        assert_eq!(check_peers(&peers(1), &[]), Ok(()));
        assert!(
            check_peers(&peers(1), &[address])
                .unwrap_err()
                .message
                .contains("192.0.2.2:2380 does not answer")
        );
    }
}
