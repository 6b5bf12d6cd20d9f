//! The install protocol. `docs/node.md` gives its steps, and why each is there.

mod bundle;
mod commit;
mod preview;
mod takeover;
mod unchanged;
mod wanted;

use std::path::{Path, PathBuf};

use installer_api::client::{self, Api, object_reference};
use installer_api::manifest::{Manifest, ManifestError};
use installer_api::protocol::names::POD_KEY;
use installer_api::protocol::{
    InstallArgs, InstallMode, InstallRequest, Report, SharedCopies, UNMANAGED, annotation,
    non_empty_path,
};
use installer_api::resource::{Event, Reason};
use serde_json::Value;

use self::bundle::{Bundle, BundleBuilder, PodConfigMap};
use self::commit::StagedInstall;
use crate::fetch::{self, Fetched};
use crate::node::certs::{self, CertChanges};
use crate::node::{Author, Lock, ManifestChange, ManifestDir, PodPaths, RevisionDir};
use crate::restore::{self, FallbackCause};
use crate::{Result, monitor, output, prune, termination_message};

type EditPod = Box<dyn Fn(&mut Value) -> Result<(), String> + Send + Sync>;

/// One install of one revision on this node.
pub struct Installer {
    args: InstallArgs,
    edits: Vec<EditPod>,
    termination_log: PathBuf,
}

impl Installer {
    /// An install with the arguments of `installer-cli installer`.
    pub fn new(args: InstallArgs) -> Self {
        Self {
            args,
            edits: Vec::new(),
            termination_log: termination_message::DEFAULT_PATH.into(),
        }
    }

    pub(crate) fn report_to(mut self, termination_log: &Path) -> Self {
        self.termination_log = termination_log.into();
        self
    }

    /// Adds a hook that edits the main pod before it is checked and written. An error stops the
    /// install, with the node as it was.
    pub fn edit_pod(
        mut self,
        edit: impl Fn(&mut Value) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.edits.push(Box::new(edit));
        self
    }

    /// Installs the revision. For a dry run, it returns what would change, a line each.
    ///
    /// If the node already runs the same pod and files, it changes nothing, and tells the controller so in
    /// the container's termination message.
    ///
    /// Dropping the future is safe at any point. It writes files without yielding.
    pub async fn run(self) -> Result<String, Report> {
        let args = &self.args;
        let mut run = Run {
            api: Api::new(
                client::config(args.kubeconfig.as_deref()).await?,
                crate::BINARY,
            )?,
            paths: PodPaths::new(args.layout(), &args.resource_dir, &args.pod_manifest_dir)?,
            args,
            edits: &self.edits,
            termination_log: &self.termination_log,
            own_uid: None,
            events: Vec::new(),
        };
        let limit = args.timeout_duration;
        let outcome = tokio::time::timeout(limit, run.execute())
            .await
            .unwrap_or_else(|_| {
                Err(Report::installer_failed(format!(
                    "no API server or no lock within {limit:?}, so nothing was changed; the \
                 installer's log says which"
                )))
            });
        run.record_events(outcome.as_ref().err()).await;
        outcome
    }
}

/// An install that is under way.
struct Run<'a> {
    args: &'a InstallArgs,
    edits: &'a [EditPod],
    termination_log: &'a Path,
    api: Api,
    paths: PodPaths,
    /// The UID of the installer's own pod.
    own_uid: Option<String>,
    events: Vec<Event>,
}

/// The inputs that belong to no revision, as read under the lock of their directory.
struct Certs<'a> {
    dir: &'a Path,
    objects: Fetched,
    _lock: Option<Lock>,
}

impl Run<'_> {
    async fn execute(&mut self) -> Result<String> {
        self.own_uid = wanted::own_pod_uid(&self.api, self.args).await?;
        if let Some(
            request @ InstallRequest {
                mode: InstallMode::Restore { cause },
                ..
            },
        ) = &self.args.request
        {
            self.fall_back(request, cause).await?;
            return Ok(String::new());
        }
        self.install().await
    }

    async fn fall_back(&self, request: &InstallRequest, cause: &str) -> Result<()> {
        if self.args.dry_run {
            return Err(Report::installer_failed(
                "a fallback has no dry run; drop --dry-run",
            ));
        }
        let _locks = self.lock().await?;
        self.confirm().await?;
        let revision = self.args.revision;
        if restore::has_fallen_back(&self.paths, revision, request.id.previous())? {
            return Ok(());
        }
        let message = output::explain(
            &self.paths,
            &self.args.node_name,
            cause,
            request.may_quote_output,
        );
        let cause = FallbackCause {
            revision,
            reason: "OperandFailed",
            message: &message,
        };
        restore::fall_back(
            &self.paths,
            request.on_failure,
            &request.id.to_string(),
            &cause,
        )
    }

    async fn install(&mut self) -> Result<String> {
        let Self { args, paths, .. } = &*self;
        let request = args.request.as_ref();

        // 1. Fetch and validate.
        let configmap = self.fetch_pod().await?;
        let mut bundle = self.fetch_inputs(&configmap).await?;
        bundle.main = self
            .apply_hooks(bundle.main)
            .map_err(|error| configmap.invalid(POD_KEY, error))?;

        if let Some(address) = request.and_then(|request| request.literal_address) {
            bundle.main = bundle.main.with_literal_address(address);
        }

        // 2. Lock, and see what is there.
        let _locks = self.lock().await?;
        let certs = self.fetch_certs().await?;
        let cert_changes = match &certs {
            Some(certs) => Some(CertChanges::new(
                certs.dir,
                &certs.objects,
                &configmap.file_format(),
            )?),
            None => None,
        };
        let mut manifests = ManifestDir::read(paths)?;
        if let Some(request) = request {
            manifests.take_over(|set| request.overwrite || request.former_owners.contains(set));
        }
        let live = manifests.main_pod();
        if let Some(live) = live
            && paths.layout.rules.keeps_kubeadm_annotations
        {
            bundle.keep_kubeadm_annotations(live);
        }
        let monitor = monitor::manifest(paths, args, self.api.address(), live, &bundle.main)?;
        let is_monitored = monitor.is_some();
        bundle.extra_pods.extend(monitor);
        let change = ManifestChange::new(bundle.manifests(paths, is_monitored), &manifests);
        change.check(paths, &manifests)?;
        let has_current_certs = cert_changes
            .as_ref()
            .is_none_or(|certs| certs.outdated.is_empty());
        if has_current_certs && self.keep_if_unchanged(&bundle, &manifests)? {
            return Ok(String::new());
        }
        let takeover = takeover::decide(paths, manifests.main_file(), &bundle.main, request)?;
        if args.dry_run {
            self.confirm().await?;
            return preview::describe(paths, &bundle, &change, &manifests, cert_changes.as_ref());
        }

        // 3. Stage.
        let install_id = self.install_id();
        let staged_certs = cert_changes.as_ref().map(CertChanges::stage).transpose()?;
        let staged = StagedInstall::new(
            paths,
            &bundle,
            change,
            &manifests,
            staged_certs,
            &install_id,
        )?;

        // 4. Ask whether the install is still wanted.
        self.confirm().await?;

        // 5. Publish. When the same install runs again, the open sockets are already the new pod's.
        let is_repeat =
            live.is_some_and(|pod| pod.annotation(annotation::INSTALL) == Some(&install_id));
        let has_monitor = bundle
            .extra_pods
            .iter()
            .any(|(name, _)| *name == paths.monitor_manifest_name());
        if has_monitor && !is_repeat {
            monitor::record_old_listeners(paths, &bundle.main)?;
        }
        let events = staged.publish(takeover, request)?;
        for event in &events {
            event.log();
        }
        tracing::info!(
            node = args.node_name,
            revision = args.revision,
            "installed {}",
            paths.live_manifest().display()
        );

        // 6. Prune. The pod is in place, so a failure here does not fail the install. The next one tries again.
        if let Err(report) = self.prune(live.and_then(|live| paths.revision_dir_of(live))) {
            tracing::warn!("{}", report.message);
        }
        self.events = events;
        Ok(String::new())
    }

    /// Returns whether the node runs the bundle's pod already. If so, it tells the controller.
    fn keep_if_unchanged(&self, bundle: &Bundle, manifests: &ManifestDir) -> Result<bool> {
        let (Some(request), Some(file), Some(live)) = (
            &self.args.request,
            manifests.main_file(),
            manifests.main_pod(),
        ) else {
            return Ok(false);
        };
        if !request.may_keep_pod
            || self.args.dry_run
            || !unchanged::is_unchanged(&self.paths, bundle, live, request)?
        {
            return Ok(false);
        }
        if file.author != Author::Installer || !self.paths.installed_marker().exists() {
            commit::adopt_in_place(&self.paths, file, request)?;
        }
        let digest = live.annotation(annotation::DIGEST).unwrap_or(UNMANAGED);
        termination_message::write(
            self.termination_log,
            &Report::new(Reason::Unchanged, digest),
        )?;
        tracing::info!("the node already runs this pod and these files");
        Ok(true)
    }

    async fn fetch_pod(&self) -> Result<PodConfigMap<'_>> {
        let Self {
            args, paths, api, ..
        } = self;
        let layout = &paths.layout;
        let inputs = std::slice::from_ref(&layout.pod_input);
        let mut fetched = fetch::all(api, &args.namespace, inputs, |input| {
            layout.names.copy(&input.name, args.revision)
        })
        .await?;
        let content = fetched
            .pop()
            .and_then(|(_, content)| content)
            .unwrap_or_default();
        Ok(PodConfigMap {
            args,
            paths,
            content,
        })
    }

    /// Reads the inputs that the flags or the pod's volumes name.
    async fn fetch_inputs(&self, configmap: &PodConfigMap<'_>) -> Result<Bundle> {
        let Self {
            args, paths, api, ..
        } = self;
        let layout = &paths.layout;
        let pod = configmap.manifest(POD_KEY)?;
        let mut inputs = layout
            .inputs(&pod)
            .map_err(|error| configmap.invalid(POD_KEY, error))?;
        let mut builder = BundleBuilder::new(configmap, pod)?;
        for input in inputs.extract_if(.., |input| input.is_same_object(&layout.pod_input)) {
            builder.add(&input, Some(&configmap.content))?;
        }

        let shared = SharedCopies::of(&configmap.content.metadata);
        fetch::for_each(
            api,
            &args.namespace,
            &inputs,
            |input| shared.copy_name(&layout.names, input, args.revision),
            |input, content| builder.add(&input, content.as_ref()),
        )
        .await?;
        builder.finish()
    }

    /// `None` means that there is nothing to write, and no directory to create.
    async fn fetch_certs(&self) -> Result<Option<Certs<'_>>> {
        let args = self.args;
        let inputs = args.certs.inputs();
        if inputs.is_empty() {
            return Ok(None);
        }
        let Some(dir) = non_empty_path(args.cert_dir.as_deref()) else {
            return Err(Report::installer_failed(
                "certificates are listed, so --cert-dir is needed",
            ));
        };
        let read = || {
            fetch::all(&self.api, &args.namespace, &inputs, |input| {
                input.name.clone()
            })
        };
        // Taking the lock creates the directory, and library-go creates none when it has nothing to write.
        let may_stay_absent = !dir.exists() && inputs.iter().all(|input| input.optional);
        if may_stay_absent && read().await?.iter().all(|(_, content)| content.is_none()) {
            return Ok(None);
        }
        let lock = if args.dry_run {
            None
        } else {
            Some(certs::lock(dir).await?)
        };
        Ok(Some(Certs {
            dir,
            objects: read().await?,
            _lock: lock,
        }))
    }

    fn apply_hooks(&self, mut pod: Manifest) -> Result<Manifest, ManifestError> {
        for edit in self.edits {
            let mut value = pod.into_value();
            edit(&mut value)
                .map_err(|problem| ManifestError::field("the hook refused it", problem))?;
            pod = Manifest::new(value)?;
        }
        pod.validate()?;
        Ok(pod)
    }

    /// A dry run takes no lock, since that would create a file.
    async fn lock(&self) -> Result<Vec<Lock>> {
        if self.args.dry_run {
            return Ok(Vec::new());
        }
        self.paths
            .lock_with(self.args.pod_manifests_lock_file.as_deref())
            .await
    }

    async fn confirm(&self) -> Result<()> {
        wanted::confirm(
            &self.api,
            self.args,
            &self.paths.layout,
            self.own_uid.as_deref(),
        )
        .await
    }

    /// library-go's controller and an admin send no ID. One is made up, so that each of their installs
    /// restarts the pod.
    fn install_id(&self) -> String {
        match (&self.args.request, &self.own_uid) {
            (Some(request), _) => request.id.to_string(),
            (None, Some(uid)) => uid.clone(),
            (None, None) => format!("by-hand-{}", chrono::Utc::now().timestamp_millis()),
        }
    }

    /// `replaced` is the directory of the pod that is now stopping, which still has it mounted.
    fn prune(&self, replaced: Option<RevisionDir>) -> Result<()> {
        let Some(InstallRequest {
            keep: Some(keep), ..
        }) = &self.args.request
        else {
            return Ok(());
        };
        // After an etcd restore there are directories of later numbers. Where names have a hash, those
        // will never be used again. Otherwise library-go's rule holds, which spares them.
        let prunes_later = self.paths.layout.rules.hashes_directory_names;
        prune::remove_revisions(&self.paths, replaced, |number| {
            !keep.contains(&number) && (prunes_later || number < self.args.revision)
        })
    }

    async fn record_events(mut self, failure: Option<&Report>) {
        let args = self.args;
        let (Some(pod_name), false) = (&args.pod_name, args.dry_run) else {
            return;
        };
        if self.paths.layout.rules.installer_records_outcome {
            self.events.push(match failure {
                None => Event::normal(
                    "StaticPodInstallerCompleted",
                    format!("installed revision {}", args.revision),
                ),
                Some(report) => Event::warning("StaticPodInstallerFailed", report.to_string()),
            });
        }
        let pod = object_reference("Pod", &args.namespace, pod_name, self.own_uid.as_deref());
        for event in &self.events {
            self.api
                .record_event(event, &pod, "static-pod-installer")
                .await;
        }
    }
}
