//! `status`: a row for each node, once or live.

mod screen;
mod view;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::StreamExt;
use installer_api::client::Api;
use installer_api::text;
use kube::core::DynamicObject;
use kube::runtime::watcher::Config;

use self::screen::Screen;
use self::view::{State, View};
use crate::output::print;
use crate::subject::{Name, Subject, collection, resource_of};
use crate::{Format, Result, Target};

/// Degraded may describe inputs that have just been mended, so it counts once the controller has had this long.
const REACTION_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A set, or one of OpenShift's resources such as etcd/cluster [default: every set]
    name: Option<Name>,
    /// Every namespace's sets
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// Follow the rollout; exit 0 when the latest inputs are everywhere, or 1 when it is degraded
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
    pub async fn run(self, target: &Target) -> Result<()> {
        let api = target.connect().await?;
        if self.watch {
            let limit = self.timeout.filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX);
            let watched = tokio::time::timeout(limit, self.follow(&api, target)).await;
            return watched.map_err(|_| format!("the rollout did not end within {limit:?}"))?;
        }
        let views = self.views(&api, target).await?;
        match (self.output, &views[..]) {
            (Some(format), [only]) if self.name.is_some() => format.print(&only.data()),
            (Some(format), _) => format.print(&views.iter().map(View::data).collect()),
            (None, []) => {
                eprintln!(
                    "No StaticPodSets found in {}.",
                    self.namespace(&api, target).unwrap_or("any namespace".into())
                );
                Ok(())
            }
            (None, _) => print(&views.iter().map(|view| view.page(usize::MAX)).collect::<Vec<_>>().join("\n")),
        }
    }

    fn namespace(&self, api: &Api, target: &Target) -> Option<String> {
        (!self.all_namespaces && !matches!(self.name, Some(Name::OpenShift(_)))).then(|| target.namespace(api))
    }

    async fn views(&self, api: &Api, target: &Target) -> Result<Vec<View>> {
        let subjects = match &self.name {
            Some(name) => vec![Subject::get(api, target, name).await?],
            None => {
                let sets = api.list(&collection(None, self.namespace(api, target).as_deref())).await;
                let sets = sets.map_err(|error| {
                    if error.is_not_found() {
                        "the StaticPodSet CRD is not installed; see `installer-controller manifests`".into()
                    } else {
                        error.to_string()
                    }
                })?;
                sets.into_iter().map(|stored| Subject::new(None, stored, target)).collect()
            }
        };
        let views = futures::stream::iter(subjects)
            .map(|subject| View::of(api, subject))
            .buffered(installer_api::client::CONCURRENCY);
        views.collect::<Vec<_>>().await.into_iter().collect()
    }

    async fn follow(&self, api: &Api, target: &Target) -> Result<()> {
        let kind = if let Some(Name::OpenShift(kind)) = self.name { Some(kind) } else { None };
        let resources = match self.namespace(api, target) {
            Some(namespace) => {
                kube::Api::<DynamicObject>::namespaced_with(api.client(), &namespace, &resource_of(kind))
            }
            None => kube::Api::all_with(api.client(), &resource_of(kind)),
        };
        let only = if let Some(Name::Set(name)) = &self.name {
            Config::default().fields(&format!("metadata.name={name}"))
        } else {
            Config::default()
        };
        let mut changes = installer_api::watch::follow(resources, only).ready_chunks(1024);
        let (mut screen, mut degraded_since) = (Screen::default(), BTreeMap::new());
        loop {
            match self.views(api, target).await {
                // The pod that is rolling may be the API server.
                Err(error)
                    if screen.has_drawn()
                        && error.downcast_ref().is_some_and(installer_api::client::ApiError::is_passing) => {}
                Err(error) => return Err(error),
                Ok(views) if views.is_empty() => return Err("there is no StaticPodSet to watch".into()),
                Ok(views) => {
                    screen.draw(&views)?;
                    if views.iter().all(|view| view.state == State::Done) {
                        return Ok(());
                    }
                    let degraded =
                        views.iter().filter(|view| view.state == State::Degraded).map(|view| view.subject.title());
                    let since = |title: &String| degraded_since.get(title).copied().unwrap_or_else(Instant::now);
                    degraded_since = degraded.map(|title| (title.clone(), since(&title))).collect();
                    if let Some((title, _)) = degraded_since.iter().find(|(_, since)| since.elapsed() >= REACTION_TIME)
                    {
                        return Err(format!("{title} is degraded; the controller keeps trying, and docs/troubleshooting.md says what to do").into());
                    }
                }
            }
            tokio::time::timeout(Duration::from_secs(1), changes.next()).await.ok();
        }
    }
}
