//! `cert-syncer`: keeps a certificate directory equal to its ConfigMaps and Secrets.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use installer_api::client::{self, Api, Retry, object_reference, watch};
use installer_api::manifest::{Input, InputKind};
use installer_api::protocol::{CertLists, InputLists, Report, optional_path};
use installer_api::resource::Event;
use installer_api::text;
use kube::runtime::watcher;
use tokio::time::Instant;

use crate::node::certs::{self, CertChanges};
use crate::node::disk;
use crate::node::tree::FileFormat;
use crate::{Result, fetch};

/// The installer waits for the directory's lock, so an API outage must not keep that lock held.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The certificate directory
    #[arg(long, value_name = "DIR")]
    destination_dir: PathBuf,
    /// The namespace of the objects
    #[arg(short, long, env = "POD_NAMESPACE", value_parser = text::object_name)]
    namespace: String,
    #[command(flatten)]
    objects: InputLists,
    #[command(flatten)]
    certs: CertLists,
    /// A kubeconfig. When it changes, the syncer exits, to be restarted with it
    #[arg(long, value_parser = optional_path, value_name = "FILE")]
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
            return Err(Report::installer_failed(
                "nothing to sync; pass --configmaps or --secrets",
            ));
        }
        let kubeconfig_changed = self.kubeconfig_changed()?;
        let mut config = client::config(self.kubeconfig.as_deref()).await?;
        if let Some(name) = self
            .tls_server_name_override
            .clone()
            .filter(|name| !name.is_empty())
        {
            config.tls_server_name = Some(name);
        }
        let api = Api::new(config, crate::BINARY)?;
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
        let kinds: BTreeSet<InputKind> = inputs.iter().map(|input| input.kind).collect();
        let mut changes = stream::select_all(
            kinds
                .into_iter()
                .map(|kind| self.changes(api, kind, inputs)),
        )
        .ready_chunks(256);
        let mut dirty = BTreeSet::new();
        let mut retry = Retry::up_to(Duration::from_secs(30));
        let mut due = Instant::now();
        loop {
            tokio::select! {
                Some(changed) = changes.next() => dirty.extend(changed.into_iter().flatten()),
                () = tokio::time::sleep_until(due), if !dirty.is_empty() => {}
            }
            if dirty.is_empty() {
                continue;
            }
            let events = match self
                .sync(api, &Vec::from_iter(dirty.iter().copied().cloned()))
                .await
            {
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
                    api.record_event(
                        &event,
                        &object_reference("Pod", &self.namespace, pod, None),
                        "cert-syncer",
                    )
                    .await;
                }
            }
        }
    }

    /// The listed objects of one kind that may have changed.
    fn changes<'a>(
        &self,
        api: &Api,
        kind: InputKind,
        inputs: &'a [Input],
    ) -> BoxStream<'a, Vec<&'a Input>> {
        let of_kind = move || inputs.iter().filter(move |input| input.kind == kind);
        let changed = move |event| match event {
            Ok(watcher::Event::Apply(object) | watcher::Event::Delete(object)) => {
                let object: kube::core::ObjectMeta = object;
                of_kind()
                    .filter(|input| object.name.as_ref() == Some(&input.name))
                    .collect()
            }
            Ok(watcher::Event::InitDone) => of_kind().collect(),
            Ok(_) => Vec::new(),
            Err(error) => {
                tracing::warn!("{error}");
                Vec::new()
            }
        };
        watch::metadata(api, &self.namespace, kind)
            .map(changed)
            .boxed()
    }

    async fn sync(&self, api: &Api, inputs: &[Input]) -> Result<Vec<Event>> {
        let _lock = certs::lock(&self.destination_dir).await?;
        let fetched =
            tokio::time::timeout(FETCH_TIMEOUT, fetch::each(api, &self.namespace, inputs)).await;
        let objects =
            fetched.map_err(|_| Report::installer_failed("the API server is not answering"))??;
        let changes = CertChanges::new(&self.destination_dir, &objects, &FileFormat::CertSyncer)?;
        changes.stage()?.publish()?;

        let mut events = Vec::new();
        for input in fetch::missing(&objects) {
            events.push(Event::warning(
                "CertificateUpdateFailed",
                format!("{input} is gone; its files stay"),
            ));
        }
        for (input, files) in &changes.outdated {
            events.push(match (files, input.kind) {
                (Some(_), _) => Event::normal("CertificateUpdated", format!("wrote {input}")),
                (None, InputKind::ConfigMap) => {
                    Event::normal("CertificateRemoved", format!("removed {input}"))
                }
                (None, InputKind::Secret) => {
                    Event::warning("CertificateRemoved", format!("removed {input}"))
                }
            });
        }
        Ok(events)
    }
}
