//! `make demo`: a first rollout, a change, an installer that fails, and a fix that cuts its wait short.

use clap::Parser;
use e2e::cluster::Cluster;
use e2e::scene::Scene;
use e2e::web::Web;
use serde_json::json;

#[derive(Parser)]
struct Args {
    /// Keep the cluster until Ctrl-C, and print its kubeconfig
    #[arg(long)]
    keep: bool,
}

fn main() {
    let Args { keep } = Args::parse();
    let cluster = Cluster::start(3);
    println!("Started {}.", cluster.describe());
    let scene = Scene::new(cluster, "demo");
    let _controller = scene.controller();
    let web = Web::new(&scene, "web");
    let watch = |flags: &[&str]| {
        let mut command = cluster.command("kubectl");
        command
            .args(["staticpod", "status", "web", "-n", "demo", "--watch"])
            .args(flags);
        command
    };
    let show_rollout = || {
        assert!(watch(&["--timeout=2m"]).status().unwrap().success());
        println!("The nodes serve: {}", web.pages().join(", "));
    };

    println!("\n1. Apply a StaticPodSet: a web server with its page in a ConfigMap.");
    web.create(json!({}));
    show_rollout();

    println!("\n2. Change the ConfigMap. The nodes restart one at a time.");
    web.publish("two");
    show_rollout();

    println!("\n3. Make the installer fail. The node backs off, and keeps its old pod.");
    web.patch(json!({ "unsupportedConfigOverrides": { "installerErrorInjection": { "failPropability": 1 } } }));
    web.publish("three");
    web.await_node(0, "the failure", |node| node.next_retry_time.is_some());
    watch(&["--timeout=5s"])
        .stderr(std::process::Stdio::null())
        .status()
        .unwrap();
    println!("The nodes serve: {}", web.pages().join(", "));

    println!("\n4. Publish a fix. A new revision does not wait for the retry.");
    web.patch(json!({ "unsupportedConfigOverrides": null }));
    web.publish("fixed");
    show_rollout();

    if keep {
        println!("\nThe cluster stays until Ctrl-C. In another terminal:");
        println!(
            "  export KUBECONFIG={} PATH={}:$PATH",
            cluster.expose().display(),
            cluster.dir.join("bin").display()
        );
        println!(
            "  {} staticpod history web -n demo",
            e2e::tools::find("kubectl").unwrap().display()
        );
        loop {
            std::thread::park();
        }
    }
}
