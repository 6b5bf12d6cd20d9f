//! `cert-syncer`: keeps a certificate folder equal to its ConfigMaps and Secrets.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use installer_api::args::{CertLists, InputLists, any_path};
use installer_api::client::{self, Api};
use installer_api::event::{self, Event};
use installer_api::input::{Content, Input, Kind};
use installer_api::report::{Reason, Report};
use installer_api::retry::Retry;
use installer_api::{names, watch};
use kube::runtime::watcher;
use tokio::time::Instant;

use crate::certs::{self, Changes};
use crate::disk::{self, Result};
use crate::fetch;
use crate::tree::Tree;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The certificate folder
    #[arg(long, value_name = "DIR")]
    destination_dir: PathBuf,
    /// The namespace of the objects
    #[arg(short, long, env = "POD_NAMESPACE", value_parser = names::object_name)]
    namespace: String,
    #[command(flatten)]
    objects: InputLists,
    #[command(flatten)]
    certs: CertLists,
    /// A kubeconfig. When it changes, the syncer exits, to be restarted with it
    #[arg(long, value_parser = any_path, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The name to expect in the API server's certificate
    #[arg(long, value_name = "NAME")]
    tls_server_name_override: Option<String>,
    /// The syncer's own pod, for events
    #[arg(long, env = "POD_NAME")]
    pod_name: Option<String>,
}

impl Args {
    pub async fn run(self) -> Result<String> {
        let inputs = Input::distinct(self.objects.inputs().into_iter().chain(self.certs.inputs()));
        if inputs.is_empty() {
            return Err(Report::new(Reason::InstallerFailed, "nothing to sync; pass --configmaps or --secrets"));
        }
        let kubeconfig_changed = self.kubeconfig_changed()?;
        let mut config = client::config(self.kubeconfig.as_deref()).await?;
        if let Some(name) = self.tls_server_name_override.clone().filter(|name| !name.is_empty()) {
            config.tls_server_name = Some(name);
        }
        let api = Api::new(config, crate::PROGRAM)?;
        tokio::select! {
            () = self.follow(&api, &inputs) => Ok(String::new()),
            () = kubeconfig_changed => Ok("The kubeconfig has changed; exiting.\n".into()),
        }
    }

    /// Polls, because a mounted file is replaced through symlinks that inotify would not follow.
    fn kubeconfig_changed(&self) -> Result<impl Future<Output = ()>> {
        let read = || self.kubeconfig.as_deref().map_or(Ok(None), disk::read);
        let original = read()?;
        Ok(async move {
            let mut ticks = tokio::time::interval(Duration::from_secs(1));
            while !read().is_ok_and(|now| now != original) {
                ticks.tick().await;
            }
        })
    }

    async fn follow(&self, api: &Api, inputs: &[Input]) {
        let kinds: BTreeSet<Kind> = inputs.iter().map(|input| input.kind).collect();
        let mut changes =
            stream::select_all(kinds.into_iter().map(|kind| self.changes(api, kind, inputs))).ready_chunks(256);
        let (mut dirty, mut retry, mut due) = (BTreeSet::new(), Retry::up_to(Duration::from_secs(30)), Instant::now());
        loop {
            tokio::select! {
                Some(changed) = changes.next() => dirty.extend(changed.into_iter().flatten()),
                () = tokio::time::sleep_until(due), if !dirty.is_empty() => {}
            }
            if dirty.is_empty() {
                continue;
            }
            let events = match self.sync(api, &Vec::from_iter(dirty.iter().copied().cloned())).await {
                Ok(events) => {
                    dirty.clear();
                    retry.reset();
                    events
                }
                Err(report) => {
                    due = Instant::now() + retry.delay();
                    vec![Event::warning("CertificateUpdateFailed", report.message)]
                }
            };
            for event in events {
                event.log();
                if let Some(pod) = &self.pod_name {
                    event.post(api, &event::about("Pod", &self.namespace, pod, None), "cert-syncer").await;
                }
            }
        }
    }

    /// The listed objects of one kind that may have changed.
    fn changes<'a>(&self, api: &Api, kind: Kind, inputs: &'a [Input]) -> BoxStream<'a, Vec<&'a Input>> {
        let of_kind = move || inputs.iter().filter(move |input| input.kind == kind);
        let changed = move |event| match event {
            Ok(watcher::Event::Apply(object) | watcher::Event::Delete(object)) => {
                let object: kube::core::ObjectMeta = object;
                of_kind().filter(|input| object.name.as_ref() == Some(&input.name)).collect()
            }
            Ok(watcher::Event::InitDone) => of_kind().collect(),
            Ok(_) => Vec::new(),
            Err(error) => {
                tracing::warn!("{error}");
                Vec::new()
            }
        };
        watch::metadata(api, &self.namespace, kind).map(changed).boxed()
    }

    async fn sync(&self, api: &Api, inputs: &[Input]) -> Result<Vec<Event>> {
        let _lock = certs::lock(&self.destination_dir).await?;
        // The installer waits for this lock, so an outage must not keep it held.
        let fetched =
            tokio::time::timeout(Duration::from_secs(10), fetch::each(api, &self.namespace, inputs, str::to_owned));
        let contents =
            fetched.await.map_err(|_| Report::new(Reason::InstallerFailed, "the API server is not answering"))??;
        let (mut wanted, mut events) = (Vec::new(), Vec::new());
        for (input, content) in inputs.iter().zip(&contents) {
            match content {
                None if !input.optional => {
                    events.push(Event::warning("CertificateUpdateFailed", format!("{input} is gone; its files stay")));
                }
                content => wanted.push((input, content.as_ref().map(|content| files(input, content)).transpose()?)),
            }
        }
        let changes = Changes::to(&self.destination_dir, wanted)?;
        changes.stage()?.publish()?;
        events.extend(changes.outdated.iter().map(|(input, tree)| match tree {
            Some(_) => Event::normal("CertificateUpdated", format!("wrote {input}")),
            None => Event {
                warning: input.kind == Kind::Secret,
                ..Event::normal("CertificateRemoved", format!("removed {input}"))
            },
        }));
        Ok(events)
    }
}

fn files<'a>(input: &Input, content: &'a Content) -> Result<Tree<'a>> {
    let mode = if input.kind == Kind::Secret { 0o600 } else { 0o644 };
    let mut tree = Tree::default();
    for (key, bytes) in content.files() {
        tree.add_key("".as_ref(), key, bytes, mode)?;
    }
    Ok(tree)
}
