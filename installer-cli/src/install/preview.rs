//! What a dry run prints.

use std::path::PathBuf;

use super::bundle::Bundle;
use super::commit::is_beside_inputs;
use crate::certs::{Changes, folder_of};
use crate::disk::Result;
use crate::live::{Live, Switch};
use crate::site::Site;

/// Names each path that would change. It shows no content, which may be secret.
pub fn describe(site: &Site, bundle: &Bundle, switch: &Switch, live: &Live, certs: Option<&Changes>) -> Result<String> {
    let running = live.main(site).and_then(|pod| site.folder_of(pod));
    let running = site.resource_dir.join(running.as_ref().map_or(&bundle.folder, |folder| &folder.name));
    let files = bundle.files.changes(&running, is_beside_inputs)?.into_iter();
    let mut lines: Vec<(char, PathBuf)> =
        files.map(|(mark, path)| (mark, site.resource_dir.join(&bundle.folder).join(path))).collect();
    let written = |exists: bool| if exists { '~' } else { '+' };
    if let Some(Changes { dir, outdated }) = certs {
        for (input, tree) in outdated {
            let path = dir.join(folder_of(input));
            lines.push((if tree.is_some() { written(path.exists()) } else { '-' }, path));
        }
    }
    lines
        .extend(switch.write.iter().map(|(name, _)| (written(live.get(name).is_some()), site.manifest_dir.join(name))));
    lines.extend(switch.remove.iter().map(|name| ('-', site.manifest_dir.join(name))));
    Ok(lines.iter().map(|(mark, path)| format!("{mark} {}\n", path.display().to_string().escape_debug())).collect())
}
