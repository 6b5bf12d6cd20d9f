//! `status`: a row for each node, once or live.

mod screen;
mod view;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::StreamExt;
use installer_api::client::Api;
use installer_api::text;
use kube::api::ListParams;
use kube::core::DynamicObject;
use kube::runtime::watcher::Config;

use self::screen::Screen;
use self::view::{State, View};
use crate::plugin::output::print;
use crate::plugin::resource::{Kind, Name, Resource};
use crate::plugin::{Connection, Format, Result};

/// Degraded may describe inputs that have just been fixed, so it counts once the controller has had this long.
const REACTION_TIME: Duration = Duration::from_secs(2);

/// The end of a watch on a set whose pin keeps a newer spec from the nodes.
#[derive(Debug, thiserror::Error)]
#[error(
    "{namespace}/{name} runs its pinned revision, and ignores its template and inputs until you run \
     `kubectl staticpod resume {name} -n {namespace} --follow-inputs`"
)]
pub struct Pinned {
    namespace: String,
    name: String,
}

impl Pinned {
    /// A script that has just run `undo` can tell this from a failure.
    pub const EXIT_CODE: u8 = 3;
}

#[derive(clap::Args)]
pub struct Args {
    /// A set, or one of OpenShift's resources such as etcd/cluster [default: every set]
    name: Option<Name>,
    /// Every namespace's sets
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// Follow the rollout; exit 0 when the latest inputs are everywhere, 1 when it is degraded, or 3 when it has ended at a pin that keeps them out
    #[arg(short, long)]
    watch: bool,
    /// Give up watching after this long, such as 5m; 0 is never
    #[arg(long, requires = "watch", value_parser = text::duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// Print data instead of a table
    #[arg(short, long, value_name = "FORMAT", conflicts_with = "watch")]
    output: Option<Format>,
}

impl Args {
    pub async fn run(self, connection: &Connection) -> Result<()> {
        let api = connection.connect().await?;
        if self.watch {
            let limit = self
                .timeout
                .filter(|limit| !limit.is_zero())
                .unwrap_or(Duration::MAX);
            let watched = tokio::time::timeout(limit, self.follow(&api, connection)).await;
            return watched.map_err(|_| format!("the rollout did not end within {limit:?}"))?;
        }
        let views = self.views(&api, connection).await?;
        match (self.output, &views[..]) {
            (Some(format), [only]) if self.name.is_some() => format.print(&only.data()),
            (Some(format), _) => format.print(&views.iter().map(View::data).collect()),
            (None, []) => {
                eprintln!(
                    "No StaticPodSets found in {}.",
                    self.namespace(&api, connection)
                        .unwrap_or("any namespace".into())
                );
                Ok(())
            }
            (None, _) => print(
                &views
                    .iter()
                    .map(|view| view.page(usize::MAX))
                    .collect::<Vec<_>>()
                    .join("\n"),
            ),
        }
    }

    fn kind(&self) -> Kind {
        self.name.as_ref().map_or(Kind::Set, |name| name.kind)
    }

    fn namespace(&self, api: &Api, connection: &Connection) -> Option<String> {
        if self.all_namespaces {
            return None;
        }
        self.kind().namespace(api, connection)
    }

    async fn list_sets(&self, api: &Api, connection: &Connection) -> Result<Vec<Resource>> {
        let sets = api.collection(
            &Kind::Set.api_resource(),
            self.namespace(api, connection).as_deref(),
        );
        match sets.list(&ListParams::default()).await {
            Ok(objects) => objects
                .into_iter()
                .map(|object| Resource::new(Kind::Set, object, connection))
                .collect(),
            Err(error) if error.is_not_found() => Err(
                "the StaticPodSet CRD is not installed; see `installer-controller manifests`"
                    .into(),
            ),
            Err(error) => Err(error.into()),
        }
    }

    async fn views(&self, api: &Api, connection: &Connection) -> Result<Vec<View>> {
        let resources = match &self.name {
            Some(name) => vec![Resource::get(api, connection, name).await?],
            None => self.list_sets(api, connection).await?,
        };
        let views = futures::stream::iter(resources)
            .map(|resource| View::of(api, resource))
            .buffered(installer_api::client::CONCURRENCY);
        views.collect::<Vec<_>>().await.into_iter().collect()
    }

    async fn follow(&self, api: &Api, connection: &Connection) -> Result<()> {
        let kind = self.kind().api_resource();
        let resources = match self.namespace(api, connection) {
            Some(namespace) => {
                kube::Api::<DynamicObject>::namespaced_with(api.client(), &namespace, &kind)
            }
            None => kube::Api::all_with(api.client(), &kind),
        };
        let only = if let Some(Name { name, .. }) = &self.name {
            Config::default().fields(&format!("metadata.name={name}"))
        } else {
            Config::default()
        };
        let mut changes = installer_api::client::watch::follow(resources, only).ready_chunks(1024);
        let mut screen = Screen::default();
        let mut degraded_since = BTreeMap::new();
        loop {
            match self.views(api, connection).await {
                // The pod that is rolling may be the API server.
                Err(error)
                    if screen.has_drawn()
                        && error
                            .downcast_ref()
                            .is_some_and(installer_api::client::ApiError::is_transient) => {}
                Err(error) => return Err(error),
                Ok(views) if views.is_empty() => {
                    return Err("there is no StaticPodSet to watch".into());
                }
                Ok(views) => {
                    screen.draw(&views)?;
                    if views
                        .iter()
                        .all(|view| matches!(view.state, State::Done | State::Pinned))
                    {
                        return match views.iter().find(|view| view.state == State::Pinned) {
                            Some(view) => Err(Pinned {
                                namespace: view.resource.namespace.clone(),
                                name: view.resource.name().into(),
                            }
                            .into()),
                            None => Ok(()),
                        };
                    }
                    let degraded = views
                        .iter()
                        .filter(|view| view.state == State::Degraded)
                        .map(|view| view.resource.display_name());
                    let since = |name: &String| {
                        degraded_since
                            .get(name)
                            .copied()
                            .unwrap_or_else(Instant::now)
                    };
                    degraded_since = degraded.map(|name| (name.clone(), since(&name))).collect();
                    if let Some((name, _)) = degraded_since
                        .iter()
                        .find(|(_, since)| since.elapsed() >= REACTION_TIME)
                    {
                        return Err(format!("{name} is degraded; the controller keeps trying, and docs/troubleshooting.md says what to do").into());
                    }
                }
            }
            tokio::time::timeout(Duration::from_secs(1), changes.next())
                .await
                .ok();
        }
    }
}
