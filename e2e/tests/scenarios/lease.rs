//! Leader election and shutdown, with real processes.

use std::path::Path;
use std::process::Command;

use e2e::cluster::{free_port, http_get};
use e2e::process::{Process, Run};
use e2e::proxy::Proxy;
use e2e::scene::Scene;
use e2e::web::Web;
use e2e::{image, stays, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

crate::scenarios! {
    Any s30_the_leader_rides_out_75_s_and_then_hands_over,
    Any a_standby_is_ready_and_takes_over_on_a_signal,
    Any a_restarted_container_takes_its_lease_back_and_a_twin_does_not,
    Any a_leader_that_thaws_past_its_deadline_writes_nothing,
    Any shutdown_is_bounded_and_spares_another_holder,
    Any a_taken_port_ends_the_process_with_no_lease,
    Any a_failed_or_panicking_task_releases_the_lease,
    Any client_go_and_we_respect_each_others_lease,
}

const NAME: &str = "staticpodset-controller-lock";
const TOOK: &str = "took the lease";

fn path(scene: &Scene) -> String {
    format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases/{NAME}",
        scene.namespace
    )
}

fn lease(scene: &Scene) -> Value {
    scene.kube.get(&path(scene))["spec"].clone()
}

fn holder(scene: &Scene) -> String {
    lease(scene)["holderIdentity"]
        .as_str()
        .unwrap_or_default()
        .into()
}

/// A controller in the pod `pod`.
fn candidate(scene: &Scene, pod: &str, kubeconfig: &Path, args: &[&str]) -> Process {
    let directory = scene.dir.join(pod);
    std::fs::create_dir_all(&directory).unwrap();
    let mut command = Command::new("installer-controller");
    command
        .args([
            "run",
            "-n",
            &scene.namespace,
            "--installer-image",
            image::INSTALLER,
            "--pod-uid",
            pod,
        ])
        .args(args);
    let process = scene.spawn(
        command
            .arg("--kubeconfig")
            .arg(kubeconfig)
            .arg("--lock-dir")
            .arg(directory),
    );
    process.await_log("waiting for the lease");
    process
}

fn leader(scene: &Scene, pod: &str, kubeconfig: &Path, args: &[&str]) -> Process {
    let process = candidate(scene, pod, kubeconfig, args);
    process.await_log(TOOK);
    process
}

fn s30_the_leader_rides_out_75_s_and_then_hands_over(scene: &Scene) {
    let proxy = Proxy::start(scene.cluster, &scene.kubeconfig);
    let mut first = leader(scene, "a", &proxy.kubeconfig, &[]);
    let second = candidate(scene, "b", &scene.kubeconfig, &[]);
    // The worst phase: the outage begins with the renewal that is due.
    proxy.faults().down = true;
    first.await_log("cannot write the lease");
    let before = lease(scene);
    stays("the leader carries on", 75, || first.exited().is_none());
    proxy.faults().down = false;
    wait_until("a renewal", || {
        lease(scene)["renewTime"] != before["renewTime"]
    });
    assert_eq!(
        (
            &lease(scene)["acquireTime"],
            &lease(scene)["leaseDurationSeconds"]
        ),
        (&before["acquireTime"], &json!(137))
    );
    assert!(!second.log().contains(TOOK));
    first.signal(Signal::TERM);
    assert!(first.wait().success() && first.log().contains("released the lease"));
    second.await_log(TOOK);
}

fn a_standby_is_ready_and_takes_over_on_a_signal(scene: &Scene) {
    // With an hour's lease, only a release can be what lets the next one in.
    let hour = "--lease-timings=1h/50m/10m";
    let mut current = leader(scene, "0", &scene.kubeconfig, &[hour]);
    for (transitions, signal) in [(1, Signal::TERM), (2, Signal::INT)] {
        let address = format!("127.0.0.1:{}", free_port());
        let standby = candidate(
            scene,
            &transitions.to_string(),
            &scene.kubeconfig,
            &[hour, "--listen", &address],
        );
        wait_until("the standby to be ready", || {
            http_get(&address, "/readyz").is_some()
        });
        assert!(
            http_get(&address, "/healthz").is_some()
                && http_get(&address, "/metrics")
                    .unwrap()
                    .contains("staticpod_leader 0")
        );
        current.signal(signal);
        assert!(current.wait().success());
        wait_until("the hand-over", || {
            http_get(&address, "/metrics")
                .unwrap()
                .contains("staticpod_leader 1")
        });
        assert!(
            holder(scene).starts_with(&format!("{transitions}_"))
                && lease(scene)["leaseTransitions"] == transitions
        );
        current = standby;
    }
    current.signal(Signal::TERM);
    current.wait();
    assert_eq!(
        (
            holder(scene).as_str(),
            &lease(scene)["leaseDurationSeconds"]
        ),
        ("", &json!(1))
    );
}

fn a_restarted_container_takes_its_lease_back_and_a_twin_does_not(scene: &Scene) {
    let hour = ["--lease-timings=1h/50m/10m"];
    let first = leader(scene, "a", &scene.kubeconfig, &hour);
    let (twin, other_pod) = (
        candidate(scene, "a", &scene.kubeconfig, &hour),
        candidate(scene, "b", &scene.kubeconfig, &hour),
    );
    let held = holder(scene);
    stays("a second live process in the pod stands by", 2, || {
        holder(scene) == held
    });
    drop(first);
    let _restarted = leader(scene, "a", &scene.kubeconfig, &hour);
    assert!(holder(scene).starts_with("a_") && holder(scene) != held);
    assert!(!twin.log().contains(TOOK) && !other_pod.log().contains(TOOK));
}

fn a_leader_that_thaws_past_its_deadline_writes_nothing(scene: &Scene) {
    let proxy = Proxy::start(scene.cluster, &scene.kubeconfig);
    let mut frozen = leader(
        scene,
        "a",
        &proxy.kubeconfig,
        &["--lease-timings=12s/10s/8s"],
    );
    frozen.signal(Signal::STOP);
    // Work for it to find when it wakes.
    Web::new(scene, &scene.namespace).create(json!({"paused": true}));
    // A time far in the future must not hold the next one back: expiry goes by its own clock.
    scene.kube.merge(
        &path(scene),
        &json!({"spec": {"renewTime": "2999-01-01T00:00:00.000000Z"}}),
    );
    let began = std::time::Instant::now();
    let _next = leader(scene, "b", &scene.kubeconfig, &[]);
    assert!(began.elapsed().as_secs() >= 12);
    proxy.faults().seen.clear();
    frozen.signal(Signal::CONT);
    assert_eq!(frozen.wait().code(), Some(1));
    assert!(frozen.log().contains("lost the lease") && holder(scene).starts_with("b_"));
    let seen = proxy.faults().seen.clone();
    assert!(
        seen.iter().all(|request| request.starts_with("GET ")),
        "{seen:?}"
    );
}

fn shutdown_is_bounded_and_spares_another_holder(scene: &Scene) {
    let proxy = Proxy::start(scene.cluster, &scene.kubeconfig);
    let mut cut_off = leader(scene, "a", &proxy.kubeconfig, &[]);
    proxy.faults().stall = usize::MAX;
    cut_off.signal(Signal::TERM);
    assert!(cut_off.wait().success() && cut_off.log().contains("the lease is left to expire"));

    proxy.faults().stall = 0;
    let mut unaware = leader(
        scene,
        "a",
        &proxy.kubeconfig,
        &["--lease-timings=1h/50m/10m"],
    );
    proxy.faults().watch_delay = e2e::PATIENCE;
    scene.kube.merge(
        &path(scene),
        &json!({"spec": {"holderIdentity": "usurper"}}),
    );
    unaware.signal(Signal::TERM);
    assert!(unaware.wait().success());
    assert_eq!(holder(scene), "usurper");

    scene.kube.delete(&path(scene));
    let mut aware = leader(
        scene,
        "a",
        &scene.kubeconfig,
        &["--lease-timings=1h/50m/10m"],
    );
    scene.kube.merge(
        &path(scene),
        &json!({"spec": {"holderIdentity": "usurper"}}),
    );
    assert_eq!(
        (aware.wait().code(), holder(scene).as_str()),
        (Some(1), "usurper")
    );
}

fn a_taken_port_ends_the_process_with_no_lease(scene: &Scene) {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let start = || {
        scene
            .controller_command(&scene.kubeconfig)
            .args(["--listen", &address])
            .run()
            .fails_with(&format!("cannot listen on {address}"))
    };
    start();
    assert!(lease(scene).is_null());
    let _leader = leader(scene, "a", &scene.kubeconfig, &[]);
    start();
    assert!(holder(scene).starts_with("a_"));
}

fn a_failed_or_panicking_task_releases_the_lease(scene: &Scene) {
    use installer_controller::{Controller, Desired, Operator, Options, Resource};
    struct NoResources;
    impl Operator for NoResources {
        type Spec = Value;
        fn resource(&self) -> kube::core::ApiResource {
            kube::core::ApiResource::erase::<installer_api::resource::StaticPodSet>(&())
        }
        fn desired(&self, _: &Resource<Value>) -> Desired {
            unreachable!("the namespace has no set")
        }
    }
    #[derive(clap::Parser)]
    struct Cli {
        #[command(flatten)]
        options: Options,
    }
    for (round, panics) in [false, true].into_iter().enumerate() {
        let flags = [
            "x",
            "-n",
            &scene.namespace,
            "--installer-image=x",
            "--kubeconfig",
            scene.kubeconfig.to_str().unwrap(),
        ];
        let controller = Controller::new(
            NoResources,
            <Cli as clap::Parser>::parse_from(flags).options,
        );
        let task = move |_| async move {
            if panics {
                std::panic::resume_unwind(Box::new("on purpose"))
            } else {
                Err("on purpose".to_owned())
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let error = runtime
            .block_on(controller.while_leading(task).run())
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("a task failed") && error.contains("on purpose"),
            "{error}"
        );
        assert_eq!(
            (holder(scene).as_str(), &lease(scene)["leaseTransitions"]),
            ("", &json!(round))
        );
    }
}

fn client_go_and_we_respect_each_others_lease(scene: &Scene) {
    // Under another name it schedules nothing, and only takes part in the election.
    let config = scene.dir.join("scheduler.json");
    let election = json!({"leaderElect": true, "resourceName": NAME, "resourceNamespace": scene.namespace, "leaseDuration": "12s", "renewDeadline": "10s", "retryPeriod": "1s"});
    let settings = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration", "leaderElection": election,
        "clientConnection": {"kubeconfig": scene.cluster.admin_config()}, "profiles": [{"schedulerName": "idle"}],
    });
    std::fs::write(&config, settings.to_string()).unwrap();
    let scheduler = || {
        scene.spawn(
            Command::new("kube-scheduler")
                .arg("--secure-port=0")
                .arg("--config")
                .arg(&config),
        )
    };

    let theirs = scheduler();
    let their_name = wait_for("client-go to lead", || {
        Some(holder(scene)).filter(|holder| !holder.is_empty())
    });
    let mut ours = candidate(
        scene,
        "a",
        &scene.kubeconfig,
        &["--lease-timings=12s/10s/1s"],
    );
    stays("we wait while it renews", 14, || {
        holder(scene) == their_name
    });
    drop(theirs);
    ours.await_log(TOOK);

    let theirs = scheduler();
    theirs.await_log("attempting to acquire leader lease");
    stays("it waits while we renew", 14, || {
        holder(scene).starts_with("a_")
    });
    ours.signal(Signal::TERM);
    assert!(ours.wait().success());
    theirs.await_log("successfully acquired lease");
    assert_eq!(lease(scene)["leaseTransitions"], 2);
}
