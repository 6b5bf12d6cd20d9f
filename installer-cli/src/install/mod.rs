//! The install protocol. `docs/node.md` gives its steps and why each is there.

mod bundle;
mod certs;
mod commit;
mod preview;
mod takeover;
mod wanted;

use std::time::Duration;

use installer_api::args::InstallArgs;
use installer_api::client::{self, Api};
use installer_api::event::{self, Event};
use installer_api::input::{Content, Input};
use installer_api::manifest::{Manifest, ManifestError};
use installer_api::names::{POD_KEY, annotation};
use installer_api::order::{Order, Task};
use installer_api::report::{Reason, Report};
use installer_api::template;
use serde_json::Value;

use self::bundle::Bundle;
use self::certs::Certs;
use self::commit::StagedInstall;
use crate::certs::Changes;
use crate::disk::{Lock, Result};
use crate::fetch::{self, Fetched};
use crate::live::{Live, Switch};
use crate::site::Site;
use crate::{monitor, prune, restore};

type EditPod = Box<dyn Fn(&mut Value) -> std::result::Result<(), String> + Send + Sync>;

/// One install of one revision on this node.
pub struct Installer {
    args: InstallArgs,
    edits: Vec<EditPod>,
}

impl Installer {
    /// An install with the arguments of `installer-cli installer`.
    pub fn new(args: InstallArgs) -> Self {
        Self { args, edits: Vec::new() }
    }

    /// Adds a hook that edits the main pod before it is checked and written. An error stops the
    /// install, with the node as it was.
    pub fn edit_pod(
        mut self,
        edit: impl Fn(&mut Value) -> std::result::Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.edits.push(Box::new(edit));
        self
    }

    /// Installs the revision. For a dry run, it returns what would change, a line each.
    ///
    /// Dropping the future is safe at any point. It writes files without yielding.
    pub async fn run(self) -> std::result::Result<String, Report> {
        let args = &self.args;
        let api = Api::new(client::config(args.kubeconfig.as_deref()).await?, crate::PROGRAM)?;
        let (mut own_uid, mut events) = (None, Vec::new());
        let work = async {
            own_uid = wanted::own_uid(&api, args).await?;
            self.work(&api, own_uid.as_deref(), &mut events).await
        };
        let outcome = tokio::time::timeout(args.timeout_duration, work).await.unwrap_or_else(|_| {
            let limit = args.timeout_duration;
            let message = format!(
                "no API server or no lock within {limit:?}, so nothing was changed; the installer's log says which"
            );
            Err(Report::new(Reason::InstallerFailed, message))
        });
        // A set's controller has events of its own for these.
        if args.set.is_none() {
            events.push(match &outcome {
                Ok(_) => Event::normal("StaticPodInstallerCompleted", format!("installed revision {}", args.revision)),
                Err(report) => Event::warning("StaticPodInstallerFailed", report.to_string()),
            });
        }
        if let Some(pod) = args.pod_name.as_ref().filter(|_| !args.dry_run) {
            let (api, about) = (
                api.with_timeout(Duration::from_secs(1)),
                event::about("Pod", &args.namespace, pod, own_uid.as_deref()),
            );
            for event in events {
                event.post(&api, &about, "static-pod-installer").await;
            }
        }
        outcome
    }

    async fn work(&self, api: &Api, own_uid: Option<&str>, events: &mut Vec<Event>) -> Result<String> {
        let args = &self.args;
        let mut site = Site::new(&args.resource_dir, &args.pod_manifest_dir, &args.pod, args.manifest_name.as_deref())?;
        if let Some(set) = &args.set {
            site = site.owned_by(&args.namespace, set);
        }
        let Some(order @ Order { task: Task::Restore(cause), .. }) = &args.order else {
            return self.install(api, &site, own_uid, events).await;
        };
        if args.dry_run {
            return Err(Report::new(Reason::InstallerFailed, "a fallback has no dry run; drop --dry-run"));
        }
        let _locks = self.lock(&site).await?;
        wanted::confirm(api, args, own_uid).await?;
        let cause = restore::Cause { revision: args.revision, reason: "OperandFailed", message: cause };
        restore::fall_back(&site, order.on_failure, &order.id.to_string(), &cause).map(|()| String::new())
    }

    async fn install(&self, api: &Api, site: &Site, own_uid: Option<&str>, events: &mut Vec<Event>) -> Result<String> {
        let (args, order) = (&self.args, self.args.order.as_ref());
        // 1. Fetch and check.
        let (pod, inputs) = self.fetch(api).await?;
        let mut bundle = self.bundle(site, &pod, &inputs)?;
        bundle.extras.extend(monitor::manifest(site, args, api.address())?);
        let is_monitored = order.is_some_and(|order| order.monitor.is_some());

        // 2. Lock, and see what is there.
        let _locks = self.lock(site).await?;
        let certs = Certs::read(api, args).await?;
        let cert_changes = certs.as_ref().map(|certs| certs.changes(args)).transpose()?;
        let live = Live::read(site)?;
        if let Some(running) = live.main(site).filter(|_| args.set.is_some()) {
            bundle.keep_kubeadm_annotations(running);
        }
        let switch = Switch::to(bundle.manifests(site, is_monitored), &live);
        switch.check(site, &live)?;
        let (main, installed_before) = (live.get(&site.manifest_name), site.record().exists());
        let takeover = takeover::decide(site, main, &bundle.main.full_name(), installed_before, order)?;
        if args.dry_run {
            wanted::confirm(api, args, own_uid).await?;
            return preview::describe(site, &bundle, &switch, &live, cert_changes.as_ref());
        }

        // 3. Stage.
        let stamp = order.map(|order| order.id.to_string()).or(own_uid.map(str::to_owned));
        let stamp = stamp.unwrap_or_else(|| format!("by-hand-{}", chrono::Utc::now().timestamp_millis()));
        let staged_certs = cert_changes.as_ref().map(Changes::stage).transpose()?;
        let staged = StagedInstall::new(site, &bundle, switch, &live, staged_certs, &stamp)?;

        // 4. Ask whether it is still wanted.
        wanted::confirm(api, args, own_uid).await?;

        // 5. Publish. The same install, run again, restarts nothing: the sockets by now are the new pod's.
        let is_repeat = live.main(site).is_some_and(|pod| pod.annotation(annotation::INSTALL) == Some(&stamp));
        if !is_repeat && bundle.extras.iter().any(|(name, _)| *name == site.monitor_name()) {
            monitor::note_old_listeners(site, &bundle.main)?;
        }
        *events = staged.publish(site, &live, takeover, order)?;
        events.iter().for_each(Event::log);
        tracing::info!(node = args.node_name, revision = args.revision, "installed {}", site.live().display());

        // 6. Prune. The pod is in place, so a failure here is not the install's. The next one tries again.
        if let Err(report) = self.prune(site) {
            tracing::warn!("{}", report.message);
        }
        Ok(String::new())
    }

    fn prune(&self, site: &Site) -> Result<()> {
        let Some(Order { keep: Some(keep), .. }) = &self.args.order else { return Ok(()) };
        // After an etcd restore, a set has folders under numbers that are yet to be used again.
        let is_eligible = |number| site.owner.is_some() || number < self.args.revision;
        prune::folders(site, |number| !keep.contains(&number) && is_eligible(number))
    }

    /// The pod's ConfigMap, and the inputs that the flags or its volumes name.
    async fn fetch(&self, api: &Api) -> Result<(Content, Fetched)> {
        let args = &self.args;
        let (source, listed) = (Input::config_map(&args.pod), args.inputs.inputs());
        let wanted = Input::distinct(listed.iter().cloned().chain([source.clone()]));
        let mut fetched = fetch::all(api, &args.namespace, &wanted, |name| format!("{name}-{}", args.revision)).await?;
        let pod = fetched
            .iter()
            .find(|(input, _)| *input == source)
            .and_then(|(_, content)| content.clone())
            .unwrap_or_default();
        if args.set.is_some() {
            let volumes =
                template::volumes(&bundle::manifest(args, &pod, POD_KEY)?).map_err(bundle::invalid(args, POD_KEY))?;
            let names = args.names();
            fetched =
                fetch::all(api, &args.namespace, &template::inputs(&volumes), |name| names.copy(name, args.revision))
                    .await?;
        } else if !listed.iter().any(|input| input.is_same_object(&source)) {
            fetched.retain(|(input, _)| *input != source);
        }
        Ok((pod, fetched))
    }

    fn bundle<'a>(&self, site: &Site, pod: &Content, inputs: &'a Fetched) -> Result<Bundle<'a>> {
        let args = &self.args;
        let mut bundle = match args.set {
            Some(_) => Bundle::of_template(args, site, bundle::manifest(args, pod, POD_KEY)?, inputs)?,
            None => Bundle::of_lists(args, site, pod, inputs)?,
        };
        let invalid = bundle::invalid(args, POD_KEY);
        for edit in &self.edits {
            let mut pod = bundle.main.value().clone();
            edit(&mut pod).map_err(|problem| invalid(ManifestError::field("the hook refused it", problem)))?;
            bundle.main = Manifest::new(pod).map_err(&invalid)?;
        }
        bundle.main.check().map_err(invalid)?;
        Ok(bundle)
    }

    /// A dry run takes no lock, since that would make a file.
    async fn lock(&self, site: &Site) -> Result<Vec<Lock>> {
        if self.args.dry_run {
            return Ok(Vec::new());
        }
        site.lock_with(self.args.pod_manifests_lock_file.as_deref()).await
    }
}
