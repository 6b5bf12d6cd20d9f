//! What admins meet between rollouts: a long history, start-up and the plugin.

use std::time::Duration;

use e2e::cluster::Cluster;
use e2e::process::shell;
use serde_json::json;

use crate::figures::{Samples, header, measure, memory, row};
use crate::scale::Fleet;
use crate::subject::Mode;

pub fn history(cluster: &'static Cluster) {
    header(&[
        "Revisions",
        "Controller's MiB",
        "ConfigMaps and pods",
        "Paths on the node",
        "KiB on the node",
    ]);
    for mode in [Mode::Run, Mode::OpenShift] {
        let mut fleet = Fleet::start(cluster, "history", mode, [1, 1], &json!({}));
        for (earlier, total) in [(1, 20), (20, 500)] {
            for _ in earlier..total {
                fleet.roll();
            }
            std::thread::sleep(Duration::from_secs(3));
            let (scene, name) = (fleet.scene(), &fleet.subjects[0].web.name);
            let root = cluster.on_node("node-0", installer_api::protocol::names::RESOURCE_DIR);
            let count = |script: &str| {
                shell(&format!("cd {}; {script}", root.display()))
                    .trim()
                    .parse()
                    .unwrap()
            };
            let figures = [
                memory(fleet.controller.id(), "VmRSS").unwrap(),
                (scene.names("configmaps").len() + scene.names("pods").len()) as f64,
                count(&format!("find *{name}* | wc -l")),
                count(&format!("du -ck *{name}* | tail -1 | cut -f1")),
            ];
            row(
                &format!("`{}`, {total}", mode.name()),
                &figures.map(|figure| Samples(vec![figure])).each_ref(),
                None,
            );
        }
    }
}

/// The controller is stopped before the plugin runs, so that nothing rolls out.
pub fn commands(mut fleet: Fleet) -> String {
    let start_up: Samples = (0..5).map(|_| fleet.restart()).collect();
    let Fleet {
        subjects,
        controller,
        nodes,
        ..
    } = fleet;
    drop(controller);
    let web = &subjects[0].web;
    let time = |verb: &str| {
        let target = if verb == "adopt" {
            web.manifest(0).display().to_string()
        } else {
            web.name.clone()
        };
        let mut command = web.scene.cluster.command("kubectl-staticpod");
        command
            .args(verb.split(' '))
            .args([&target, "-n", &web.scene.namespace]);
        format!(
            "{verb} {:.0}",
            (0..5)
                .map(|_| measure(&mut command).0)
                .collect::<Samples>()
                .median()
        )
    };
    let times = [
        "status",
        "history",
        "diff",
        "adopt",
        "pause",
        "undo --to-revision=1",
        "restart",
        "retry",
        "resume",
    ]
    .map(time);
    format!(
        "With {nodes} nodes the controller is ready in {start_up} ms. The plugin takes, in ms: {}.",
        times.join(", ")
    )
}
