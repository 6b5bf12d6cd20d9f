//! The inputs that belong to no revision.

use std::path::Path;

use installer_api::args::{InstallArgs, given};
use installer_api::client::Api;
use installer_api::report::{Reason, Report};

use super::bundle;
use crate::certs::{self, Changes};
use crate::disk::{Lock, Result};
use crate::fetch::{self, Fetched};
use crate::tree::Tree;

/// What the certificate folder should hold, as read under its lock.
pub struct Certs<'a> {
    dir: &'a Path,
    fetched: Fetched,
    _lock: Option<Lock>,
}

impl<'a> Certs<'a> {
    /// `None` means that there is nothing to write, and no folder to make.
    pub async fn read(api: &Api, args: &'a InstallArgs) -> Result<Option<Self>> {
        let inputs = args.certs.inputs();
        if inputs.is_empty() {
            return Ok(None);
        }
        let dir = given(args.cert_dir.as_deref())
            .ok_or_else(|| Report::new(Reason::InstallerFailed, "certificates are listed, so --cert-dir is needed"))?;
        let read = || fetch::all(api, &args.namespace, &inputs, str::to_owned);
        // Taking the lock makes the folder, and library-go makes none when it has nothing to write.
        let may_stay_absent = !dir.exists() && inputs.iter().all(|input| input.optional);
        if may_stay_absent && read().await?.iter().all(|(_, content)| content.is_none()) {
            return Ok(None);
        }
        let _lock = if args.dry_run { None } else { Some(certs::lock(dir).await?) };
        Ok(Some(Self { dir, fetched: read().await?, _lock }))
    }

    pub fn changes(&self, args: &InstallArgs) -> Result<Changes<'_>> {
        let mut wanted = Vec::new();
        for (input, content) in &self.fetched {
            let files = content.as_ref().map(|content| {
                let mut tree = Tree::default();
                bundle::add_object(&mut tree, "".as_ref(), args, input.kind, content).map(|()| tree)
            });
            wanted.push((input, files.transpose()?));
        }
        Changes::to(self.dir, wanted)
    }
}
