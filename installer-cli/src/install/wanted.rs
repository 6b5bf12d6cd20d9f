//! Step 4: whether the install is still wanted. With the lock, this does the job of library-go's 30 s sleep.

use std::time::Duration;

use futures::future::join_all;
use installer_api::args::InstallArgs;
use installer_api::client::{Api, core_path};
use installer_api::names::SET_LABEL;
use installer_api::order::{Order, Peers};
use installer_api::report::{Reason, Report};
use installer_api::retry::until_answered;
use installer_api::status::Status;
use installer_api::text::some_of;
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::disk::Result;

/// Long enough for a lost SYN to be sent again once.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
}

#[derive(Deserialize)]
struct Owner {
    #[serde(default)]
    status: Status,
}

fn withdrawn(why: String) -> Report {
    Report::new(Reason::Withdrawn, format!("{why}, so nothing was changed"))
}

/// The pod's name goes into a URL.
fn checked(name: &str) -> Result<String> {
    installer_api::names::object_name(name).map_err(|problem| Report::new(Reason::InstallerFailed, problem))
}

/// The UID of the installer's own pod. library-go's controller passes only its name.
pub async fn own_uid(api: &Api, args: &InstallArgs) -> Result<Option<String>> {
    let (Some(name), None) = (&args.pod_name, &args.pod_uid) else { return Ok(args.pod_uid.clone()) };
    let name = checked(name)?;
    let path = &format!("{}/{name}", core_path(&args.namespace, "pods"));
    let pod = until_answered(api, |api| async move { api.get::<Object>(path).await }).await?;
    Ok(pod.ok_or_else(|| withdrawn(format!("the installer's pod {name} no longer exists")))?.metadata.uid)
}

/// Asks the API server, and then the peers.
pub async fn confirm(api: &Api, args: &InstallArgs, own_uid: Option<&str>) -> Result<()> {
    let owner_path = args.order.as_ref().and_then(|order| order.owner.as_ref());
    let installers = installers(api, args, owner_path.is_some());
    let owner = async {
        let Some(path) = owner_path else { return Ok(None) };
        let owner = until_answered(api, |api| async move { api.get::<Owner>(path).await }).await?;
        Ok(Some(owner.map(|owner| owner.status).unwrap_or_default()))
    };
    let (installers, status) = futures::try_join!(installers, owner)?;
    judge(args, own_uid, &installers, status.as_ref())?;
    match &args.order {
        Some(Order { peers: Some(peers), .. }) => try_peers(peers).await,
        _ => Ok(()),
    }
}

/// This static pod's installers on the node.
///
/// An API server may answer an uncached list by reading every pod of the namespace, for each node. So
/// where the owner's status is read too, only the installer's own pod is read uncached, and the list
/// comes from the server's cache, as of that pod or later. An installer that a controller has made
/// since then was first stored in the status as the node's attempt, and is found there.
async fn installers(api: &Api, args: &InstallArgs, reads_owner: bool) -> Result<Vec<ObjectMeta>> {
    let pods = core_path(&args.namespace, "pods");
    let of_set = args.set.as_ref().map(|set| format!(",{SET_LABEL}%3D{set}")).unwrap_or_default();
    let on_node =
        format!("{pods}?labelSelector=app%3Dinstaller{of_set}&fieldSelector=spec.nodeName%3D{}", args.node_name);
    let list = |path: String| async move {
        let path = &path;
        let pods = until_answered(api, |api| async move { api.list::<Object>(path).await }).await?;
        Ok::<Vec<ObjectMeta>, Report>(pods.into_iter().map(|pod| pod.metadata).collect())
    };
    let Some(name) = args.pod_name.as_deref().filter(|_| reads_owner) else { return list(on_node).await };
    let own = list(format!("{on_node},metadata.name%3D{}", checked(name)?)).await?;
    match own.first().and_then(|own| own.resource_version.as_ref()) {
        Some(version) => list(format!("{on_node}&resourceVersion={version}&resourceVersionMatch=NotOlderThan")).await,
        None => Ok(own),
    }
}

fn judge(args: &InstallArgs, own_uid: Option<&str>, installers: &[ObjectMeta], status: Option<&Status>) -> Result<()> {
    let (names, node) = (args.names(), &args.node_name);
    if let Some(name) = &args.pod_name {
        let is_own = |pod: &&ObjectMeta| pod.name.as_ref() == Some(name) && pod.uid.as_deref() == own_uid;
        if installers.iter().find(is_own).is_none_or(|own| own.deletion_timestamp.is_some()) {
            return Err(withdrawn(format!("the pod {name} was deleted, or is not an installer on {node}")));
        }
    }
    // A run by hand comes after every attempt at its revision.
    let own = args.pod_name.as_ref().and_then(|name| names.parse_installer(name, node));
    let own = (args.revision, own.map_or(u32::MAX, |(_, attempt)| attempt));
    let mut others = installers.iter().filter_map(|pod| pod.name.as_deref());
    if let Some(later) = others.find(|name| names.parse_installer(name, node).is_some_and(|other| other > own)) {
        return Err(withdrawn(format!("{node} has a later installer, {later}")));
    }
    if let (Some(status), Some(order)) = (status, &args.order) {
        let wanted = status.node(node).and_then(|entry| Some((entry.target()?, entry.attempt_at(entry.target()?))));
        if wanted != Some((args.revision, order.id.attempt)) {
            return Err(withdrawn(format!("{node} no longer waits for this attempt at revision {}", args.revision)));
        }
    }
    Ok(())
}

/// A dead node shows Ready for most of a minute, so its pod is asked directly.
async fn try_peers(peers: &Peers) -> Result<()> {
    let tries = peers.addresses.iter().map(|address| async move {
        let connected = tokio::time::timeout(PEER_TIMEOUT, tokio::net::TcpStream::connect(address)).await;
        (!matches!(connected, Ok(Ok(_)))).then(|| address.to_string())
    });
    let down: Vec<String> = join_all(tries).await.into_iter().flatten().collect();
    if down.len() > peers.may_be_down {
        return Err(withdrawn(format!("the peer at {} does not answer", some_of(&down, ", "))));
    }
    Ok(())
}
