//! What large inputs cost in memory, and a busy one in etcd.

use std::time::{Duration, Instant};

use e2e::cluster::{Cluster, http_get};
use e2e::web::Web;
use serde_json::json;

use crate::figures::{Samples, header, memory, row};
use crate::subject::{Mode, Subject, lasting_scene};

/// Longer than the five minutes after which a busy input gets another revision.
const BUSY_SECONDS: u32 = 330;

pub fn run(cluster: &'static Cluster) {
    busy_input(cluster);
    header(&[
        "Inputs of 1 MB",
        "First rollout, s",
        "Controller's peak, MiB",
        "Installer's peak, MiB",
    ]);
    for count in [10, 100, 200] {
        large_inputs(cluster, count);
    }
}

/// A set on the first node, which mounts `count` ConfigMaps of 1 MB beside its page.
fn create(cluster: &'static Cluster, name: &str, count: usize) -> Subject {
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": "node-0"}});
    let spec = json!({"nodeSelector": selector, "canary": null, "debounceSeconds": null});
    let subject = Subject::create(lasting_scene(cluster, name), name, Mode::Run, &spec);
    let names: Vec<String> = (0..count).map(|index| format!("large-{index}")).collect();
    for name in &names {
        let text = name.repeat(1_000_000 / name.len());
        subject.web.scene.config_map(name, json!({"key": text}));
    }
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let volumes = subject.web.volumes(&names, &[]);
    subject.web.patch_pod(json!({"volumes": volumes}));
    subject
}

fn busy_input(cluster: &'static Cluster) {
    let subject = create(cluster, "busy-input", 8);
    let (web, _controller) = (&subject.web, subject.start());
    web.await_revision(1);
    header(&[
        "A change every second beside 8 MB",
        "etcd's file, MB",
        "Revisions",
    ]);
    for second in 0..=BUSY_SECONDS {
        if second % (BUSY_SECONDS / 3) == 0 {
            let figures = [
                etcd_megabytes(cluster),
                web.status().latest().unwrap().into(),
            ];
            print_row(&format!("After {second} s"), &figures);
        }
        web.publish(&second.to_string());
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn etcd_megabytes(cluster: &Cluster) -> f64 {
    let address = cluster.control_plane.etcd_url.trim_start_matches("http://");
    let metrics = http_get(address, "/metrics").unwrap();
    let mut lines = metrics.lines();
    let bytes = lines.find_map(|line| line.strip_prefix("etcd_mvcc_db_total_size_in_bytes "));
    bytes.unwrap().parse::<f64>().unwrap() / 1e6
}

fn large_inputs(cluster: &'static Cluster, count: usize) {
    let subject = create(cluster, &format!("large-{count}"), count);
    let began = Instant::now();
    let (web, controller) = (&subject.web, subject.start());
    let installer_peak = installer_peak(web);
    web.await_revision(1);
    let seconds = began.elapsed().as_secs_f64();
    web.publish("two");
    web.await_revision(2);
    let controller_peak = memory(controller.id(), "VmHWM").unwrap();
    print_row(
        &count.to_string(),
        &[seconds, controller_peak, installer_peak],
    );
}

/// Finds the set's next installer among the nodes' processes, and reads its memory until it ends.
fn installer_peak(web: &Web) -> f64 {
    let is_installer = |process: &u32| {
        let command = std::fs::read_to_string(format!("/proc/{process}/cmdline"));
        command.is_ok_and(|command| {
            command.starts_with("installer-cli\0installer\0") && command.contains(&web.name)
        })
    };
    let began = Instant::now();
    let process = loop {
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        let mut processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        if let Some(process) = processes.find(is_installer) {
            break process;
        }
        assert!(began.elapsed() < e2e::PATIENCE, "no installer started");
        std::thread::sleep(Duration::from_millis(20));
    };
    let mut peak = None;
    while let Some(so_far) = memory(process, "VmHWM") {
        peak = Some(so_far);
        std::thread::sleep(Duration::from_millis(1));
    }
    peak.unwrap()
}

fn print_row(name: &str, figures: &[f64]) {
    let cells: Vec<Samples> = figures
        .iter()
        .map(|figure| Samples(vec![*figure]))
        .collect();
    row(name, &Vec::from_iter(&cells), None);
}
