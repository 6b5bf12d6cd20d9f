//! Whether the file at the live manifest's path may be replaced.

use installer_api::order::{Order, Task};
use installer_api::report::{Reason, Report};

use crate::disk::Result;
use crate::live::{Author, LiveFile};
use crate::site::Site;

/// What replacing the live manifest amounts to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// There is none, or it is an installer's own.
    Routine,
    /// Someone else wrote it, and it is the pod to fall back to.
    Adopt,
    /// Someone else wrote or changed it, and it is only kept.
    Overwrite,
}

pub fn decide(
    site: &Site,
    live: Option<&LiveFile>,
    new_pod: &str,
    installed_before: bool,
    order: Option<&Order>,
) -> Result<Takeover> {
    let Some(live) = live else { return Ok(Takeover::Routine) };
    let path = site.live();
    let refuse = |reason, problem: &str| Err(Report::new(reason, format!("{} {problem}", path.display())));
    if let Some(order) = order.filter(|order| order.task == Task::FirstInstall) {
        let stamp = live.pod.as_ref().and_then(|pod| pod.annotation(installer_api::names::annotation::INSTALL));
        if stamp != Some(&order.id.to_string()) {
            return refuse(Reason::ManifestExists, "exists, so this node is installed in its turn");
        }
    }
    let is_adopted = |order: &Order| live.pod.as_ref().is_some_and(|pod| order.adopted.contains(&pod.digest()));
    match &live.author {
        Author::Installer => Ok(Takeover::Routine),
        _ if site.owner.is_none() || order.is_some_and(|order| order.overwrite) => Ok(Takeover::Overwrite),
        _ if order.is_some_and(is_adopted) => Ok(Takeover::Adopt),
        Author::Stranger if !installed_before => match &live.full_name {
            Some(other) if other != new_pod => refuse(
                Reason::ManifestConflict,
                &format!("runs the pod {other}, not {new_pod}; use another manifestName"),
            ),
            None => refuse(
                Reason::ManifestConflict,
                "cannot be read as a Pod; move it out of the folder, or use another manifestName",
            ),
            Some(_) => Ok(if live.pod.is_some() { Takeover::Adopt } else { Takeover::Overwrite }),
        },
        _ => refuse(
            Reason::ManifestChanged,
            &format!(
                "was changed on the node; `installer-cli inspect` there shows how. Keep the change with \
                 `kubectl staticpod adopt`, or drop it with `kubectl staticpod retry {} --overwrite`",
                site.pod_name()
            ),
        ),
    }
}
