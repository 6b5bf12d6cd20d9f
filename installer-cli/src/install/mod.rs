//! The install protocol. `docs/node.md` gives its steps and why each is there.

mod bundle;
mod commit;
pub mod fetch;
mod takeover;
mod wanted;

use std::path::Path;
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

use self::bundle::{Bundle, Fetched};
use self::commit::StagedInstall;
use crate::certs::{self, StagedCerts};
use crate::disk::{Lock, Result};
use crate::live::{Live, Switch};
use crate::site::Site;
use crate::tree::Tree;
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
        site.owner = args.set.as_ref().map(|set| format!("{}/{set}", args.namespace));
        let order = args.order.as_ref();
        if let Some(order @ Order { task: Task::Restore(cause), .. }) = order {
            let _locks = self.lock(&site).await?;
            wanted::confirm(api, args, own_uid).await?;
            let cause = restore::Cause { revision: args.revision, reason: "OperandFailed", message: cause };
            return restore::fall_back(&site, order.on_failure, &order.id.to_string(), &cause).map(|()| String::new());
        }

        let (pod, inputs) = self.fetch(api).await?;
        let mut bundle = self.bundle(&site, &pod, &inputs)?;

        let _locks = self.lock(&site).await?;
        let (cert_lock, cert_inputs) = self.fetch_certs(api).await?;
        let outdated_certs = self.outdated_certs(&cert_inputs)?;
        if let Some(order) = order {
            bundle.extras.extend(monitor::manifest(&site, args, order, api.address())?);
        }
        let live = Live::read(&site)?;
        if let Some(running) = live.main(&site).filter(|_| args.set.is_some()) {
            bundle.keep_kubeadm_annotations(running);
        }
        let switch = Switch::to(bundle.manifests(&site, order.is_some_and(|order| order.monitor.is_some())), &live);
        switch.check(&site, &live)?;
        let (main, installed_before) = (live.get(&site.manifest_name), site.record().exists());
        let takeover = takeover::decide(&site, main, &bundle.main.full_name(), installed_before, order)?;
        if args.dry_run {
            wanted::confirm(api, args, own_uid).await?;
            return self.describe(&site, &bundle, &switch, &live, &outdated_certs);
        }

        let stamp = order.map(|order| order.id.to_string()).or(own_uid.map(str::to_owned));
        let stamp = stamp.unwrap_or_else(|| format!("by-hand-{}", chrono::Utc::now().timestamp_millis()));
        let certs = self.cert_dir().filter(|_| cert_lock.is_some());
        let certs = certs.map(|dir| StagedCerts::new(dir, &outdated_certs)).transpose()?;
        let staged = StagedInstall::new(&site, &bundle, switch, &live, certs, &stamp)?;
        wanted::confirm(api, args, own_uid).await?;
        // The same install, run again, restarts nothing: the sockets by now are the new pod's.
        let is_repeat = live.main(&site).is_some_and(|pod| pod.annotation(annotation::INSTALL) == Some(&stamp));
        if !is_repeat && bundle.extras.iter().any(|(name, _)| *name == site.monitor_name()) {
            monitor::note_old_listeners(&site, &bundle.main)?;
        }
        *events = staged.publish(&site, &live, takeover, order)?;
        events.iter().for_each(Event::log);
        tracing::info!(node = args.node_name, revision = args.revision, "installed {}", site.live().display());

        if let Some(keep) = order.and_then(|order| order.keep.as_ref()) {
            // After an etcd restore, a set has folders under numbers that are yet to be used again.
            let is_eligible = |number| site.owner.is_some() || number < args.revision;
            // The pod is in place, so a failure here is not the install's. The next one tries again.
            if let Err(report) = prune::folders(&site, |number| !keep.contains(&number) && is_eligible(number)) {
                tracing::warn!("{}", report.message);
            }
        }
        Ok(String::new())
    }

    /// The pod's ConfigMap, and the inputs that the flags or its volumes name.
    async fn fetch(&self, api: &Api) -> Result<(Content, Vec<(Input, Option<Content>)>)> {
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
        } else if !listed.iter().any(|input| (input.kind, &input.name) == (source.kind, &source.name)) {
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

    async fn lock(&self, site: &Site) -> Result<Vec<Lock>> {
        let mut locks = Vec::new();
        if !self.args.dry_run {
            locks.push(site.lock().await?);
            if let Some(path) = given(&self.args.pod_manifests_lock_file) {
                locks.push(Lock::take(path).await?);
            }
        }
        Ok(locks)
    }

    fn cert_dir(&self) -> Option<&Path> {
        given(&self.args.cert_dir)
    }

    async fn fetch_certs(&self, api: &Api) -> Result<(Option<Lock>, Vec<(Input, Option<Content>)>)> {
        let inputs = self.args.certs.inputs();
        let read = || fetch::all(api, &self.args.namespace, &inputs, str::to_owned);
        let dir = match self.cert_dir() {
            _ if inputs.is_empty() => return Ok((None, Vec::new())),
            None => {
                return Err(Report::new(Reason::InstallerFailed, "certificates are listed, so --cert-dir is needed"));
            }
            Some(_) if self.args.dry_run => return Ok((None, read().await?)),
            Some(dir) => dir,
        };
        // Taking the lock makes the folder, and library-go makes none when it has nothing to write.
        let may_stay_absent = !dir.exists() && inputs.iter().all(|input| input.optional);
        if may_stay_absent && read().await?.iter().all(|(_, content)| content.is_none()) {
            return Ok((None, Vec::new()));
        }
        Ok((Some(certs::lock(dir).await?), read().await?))
    }

    fn outdated_certs<'a>(&self, fetched: &'a Fetched) -> Result<Vec<(&'a Input, Option<Tree<'a>>)>> {
        let mut wanted = Vec::new();
        for (input, content) in fetched {
            let files = content.as_ref().map(|content| {
                let mut tree = Tree::default();
                bundle::add_object(&mut tree, "".as_ref(), &self.args, input.kind, content).map(|()| tree)
            });
            wanted.push((input, files.transpose()?));
        }
        self.cert_dir().map_or(Ok(Vec::new()), |dir| certs::outdated(dir, wanted))
    }

    /// Names what would change. It shows no content, which may be secret.
    fn describe(
        &self,
        site: &Site,
        bundle: &Bundle,
        switch: &Switch,
        live: &Live,
        certs: &[(&Input, Option<Tree>)],
    ) -> Result<String> {
        let mut text = String::new();
        let mut line =
            |mark: char, path: &Path| text += &format!("{mark} {}\n", path.display().to_string().escape_debug());
        let running =
            live.main(site).and_then(|pod| site.folder_of(pod)).map_or(bundle.folder.clone(), |folder| folder.name);
        for (mark, path) in bundle.files.changes(&site.resource_dir.join(running), commit::is_beside_inputs)? {
            line(mark, &site.resource_dir.join(&bundle.folder).join(path));
        }
        for (input, tree) in certs {
            let path = self.cert_dir().unwrap_or(Path::new("")).join(certs::folder_of(input));
            line(
                if tree.is_none() {
                    '-'
                } else if path.exists() {
                    '~'
                } else {
                    '+'
                },
                &path,
            );
        }
        for (name, _) in &switch.write {
            line(if live.get(name).is_some() { '~' } else { '+' }, &site.manifest_dir.join(name));
        }
        switch.remove.iter().for_each(|name| line('-', &site.manifest_dir.join(name)));
        Ok(text)
    }
}

fn given(path: &Option<std::path::PathBuf>) -> Option<&Path> {
    path.as_deref().filter(|path| !path.as_os_str().is_empty())
}
