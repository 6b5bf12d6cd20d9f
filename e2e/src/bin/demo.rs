//! `make demo`: a first rollout, a change, a release that crashes late, and its revert.

use clap::Parser;
use e2e::cluster::Cluster;
use e2e::scene::Scene;
use e2e::web::Web;
use serde_json::json;

/// A third of the default, to keep the demo short.
const SOAK_SECONDS: u32 = 10;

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
    let plugin = |args: &[&str]| {
        let mut command = cluster.command("kubectl");
        command
            .arg("staticpod")
            .args(args)
            .args(["web", "-n", "demo"]);
        command.status().unwrap()
    };
    let show_rollout = || {
        assert!(plugin(&["status", "--watch", "--timeout=2m"]).success());
        println!("The nodes serve: {}", web.pages().join(", "));
    };

    println!("\n1. Apply a StaticPodSet: a web server with its page in a ConfigMap.");
    web.create(json!({"canary": {"soakSeconds": SOAK_SECONDS}, "debounceSeconds": null}));
    show_rollout();

    println!(
        "\n2. Change the ConfigMap. One node runs it for {SOAK_SECONDS} s, and the others follow."
    );
    web.publish("two");
    show_rollout();

    if e2e::sandbox::has_real_nodes() {
        println!("\n3. Release a pod that turns Ready, and then crashes. It costs one node.");
        let crashing = web.container_running("sleep 6; echo Error: out of sockets; exit 1");
        web.patch_pod(json!({ "containers": [crashing] }));
        web.await_degraded("OperandFailedFallback", "exit code 1");
        e2e::wait_until("the old pod", || web.status().available_nodes == Some(3));
        assert!(plugin(&["status"]).success());
        println!("The nodes serve: {}", web.pages().join(", "));

        println!("\n4. Revert it. Every node runs that pod already, so none is restarted.");
        web.patch_pod(json!({ "containers": [web.container(0)] }));
        show_rollout();
    } else {
        println!("\nSteps 3 and 4, a pod that crashes late, are skipped: they need real kubelets.");
    }

    println!("\n5. The history shows what became of each revision.");
    assert!(plugin(&["history"]).success());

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
