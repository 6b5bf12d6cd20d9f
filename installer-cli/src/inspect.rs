//! `inspect`: what is on this node, with no API server.

use installer_api::manifest::differences;
use installer_api::names::annotation;
use installer_api::text::{one_line, some_of};

use crate::disk::{self, Result};
use crate::live::{Author, Live};
use crate::place::Place;
use crate::site::{Site, read_manifest};

#[derive(clap::Args)]
pub struct Args {
    /// One static pod, as NAME or NAMESPACE/NAME [default: all]
    name: Option<String>,
    #[command(flatten)]
    place: Place,
}

impl Args {
    pub fn run(self) -> Result<String> {
        let mut sections = Vec::new();
        for site in self.place.sites(self.name.as_deref())? {
            let rows =
                facts(&site)?.into_iter().map(|(label, fact)| format!("  {label:<11}{}\n", one_line(&fact, 2000)));
            sections.push(format!("{}\n{}", one_line(site.title(), 400), rows.collect::<String>()));
        }
        Ok(sections.join("\n"))
    }
}

fn facts(site: &Site) -> Result<Vec<(&'static str, String)>> {
    let live = Live::read(site)?;
    let pod = live.main(site);
    let folder = pod.and_then(|pod| site.folder_of(pod));
    let mut facts = vec![("Manifest:", site.live().display().to_string())];
    facts.push((
        "Live:",
        match (live.get(&site.manifest_name), &folder) {
            (None, _) => "none; the file is missing".into(),
            (Some(_), Some(folder)) => format!("revision {}", folder.revision),
            (Some(_), None) if pod.is_none() => "none; the file is not a valid Pod".into(),
            (Some(_), None) => "a manifest from no revision".into(),
        },
    ));
    if let Some((pod, failed)) = pod.and_then(|pod| Some((pod, pod.annotation(annotation::FALLBACK_FOR)?))) {
        facts.push((
            "Fallback:",
            format!("from revision {failed}: {}", pod.annotation(annotation::FALLBACK_MESSAGE).unwrap_or_default()),
        ));
    }
    let installed = folder.as_ref().or(site.folders()?.last()).map(|folder| site.copy_in(&folder.name));
    let installed = installed.as_deref().map_or(Ok(None), read_manifest)?;
    match (live.get(&site.manifest_name).map(|file| &file.author), pod.zip(installed.as_ref())) {
        (Some(Author::OtherSet(other)), _) => {
            facts.push(("Conflict:", format!("the manifest belongs to the set {other}")))
        }
        (Some(Author::Edited | Author::Stranger), Some((pod, installed))) => {
            let mut paths = differences(installed.value(), pod.value());
            paths.retain(|path| !path.contains("staticpod.dev/"));
            facts.push(("Edited:", format!("changed since it was installed, at {}", some_of(&paths, ", "))));
        }
        _ => {}
    }
    for twin in pod
        .or(installed.as_ref())
        .iter()
        .flat_map(|pod| live.naming(&pod.full_name()).map(str::to_owned).collect::<Vec<_>>())
    {
        if twin != site.manifest_name {
            facts.push((
                "Conflict:",
                format!("{} names the same pod; move it out of the folder", site.manifest_dir.join(twin).display()),
            ));
        }
    }
    let last_good = site.last_good()?;
    for on_disk in site.folders()? {
        let is_live = if folder.as_ref() == Some(&on_disk) { " (live)" } else { "" };
        let is_good = if last_good == Some(site.copy_in(&on_disk.name)) { " (last good)" } else { "" };
        facts.push(("On disk:", format!("revision {} in {}{is_live}{is_good}", on_disk.revision, on_disk.name)));
    }
    for (name, _) in disk::list(&site.kept_dir())?.into_iter().filter(|(name, _)| name.ends_with(&site.manifest_name)) {
        let path = site.kept_dir().join(name);
        facts.push((
            "Kept:",
            format!("{}{}", path.display(), if last_good.as_ref() == Some(&path) { " (last good)" } else { "" }),
        ));
    }
    Ok(facts)
}
