//! Runs the calling binary again inside a sandbox, and clears up after it however it ends.
//!
//! With real nodes the sandbox has network, mount and PID namespaces of its own, so ending its first
//! process ends everything in it. With simulated nodes it is a process group on loopback.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

use crate::nodes::cgroup;
use crate::tools;

const DIR: &str = "E2E_SANDBOX";
const OUTER: &str = "E2E_OUTER_SANDBOX";
const PORT: &str = "E2E_OUTSIDE_PORT";

/// Real kubelets need root. `E2E_NODES=real` insists on them, and `E2E_NODES=simulated` does without.
pub fn has_real_nodes() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    match std::env::var("E2E_NODES").as_deref() {
        Ok("simulated") => false,
        Ok("real") if is_root => true,
        Ok(other) => panic!("E2E_NODES is {other:?}; use simulated, or real as root"),
        Err(_) => is_root,
    }
}

/// Inside the sandbox, gives its directory. Outside, runs the binary inside and exits as it did.
pub fn enter() -> PathBuf {
    if let Some(dir) = std::env::var_os(DIR) {
        return dir.into();
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    std::process::exit(runtime.block_on(supervise()))
}

/// From inside the sandbox: a command that runs this binary again, in a second sandbox within it.
pub fn nested() -> Command {
    let (dir, mut command) = (enter(), Command::new(std::env::current_exe().unwrap()));
    command
        .env_remove(DIR)
        .env(OUTER, &dir)
        .env("E2E_BINARIES", dir.join("bin"));
    command
}

async fn supervise() -> i32 {
    let [mut interrupt, mut terminate, mut hangup] = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ]
    .map(|kind| signal(kind).unwrap());
    // A nested sandbox's directory and cgroups go by the outer one's name, and so are cleared with it.
    let outer = std::env::var_os(OUTER).map(PathBuf::from);
    let prefix = format!(
        "{}-",
        outer
            .as_ref()
            .and_then(|outer| outer.file_name()?.to_str())
            .unwrap_or("staticpod")
    );
    let dir = tempfile::Builder::new()
        .prefix(&prefix)
        .tempdir_in(outer.unwrap_or_else(std::env::temp_dir))
        .unwrap();
    let Ok(path) =
        std::panic::catch_unwind(|| tools::prepare(&dir.path().join("bin"), has_real_nodes()))
    else {
        return 1;
    };
    let binary = std::env::current_exe().unwrap();
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]);
    if has_real_nodes() {
        command.args([
            "unshare",
            "--net",
            "--mount",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]);
    }
    let outside = TcpListener::bind("127.0.0.1:0").await.unwrap();
    command
        .arg(binary)
        .args(std::env::args_os().skip(1))
        .env(DIR, dir.path())
        .env("PATH", path)
        .process_group(0);
    command
        .env(PORT, outside.local_addr().unwrap().port().to_string())
        .stdin(std::process::Stdio::null());
    let mut child = tokio::process::Command::from(command)
        .spawn()
        .expect("cannot run setpriv, from util-linux");
    let group = Pid::from_raw(child.id().unwrap().cast_signed()).unwrap();
    let code = tokio::select! {
        status = child.wait() => status.unwrap().code().unwrap_or(1),
        _ = interrupt.recv() => 130,
        _ = terminate.recv() => 143,
        _ = hangup.recv() => 129,
        () = forward_inwards(outside, dir.path()) => 1,
    };
    kill_process_group(group, Signal::KILL).ok();
    child.wait().await.ok();
    cgroup::remove_all(dir.path());
    crate::wait_until("the sandbox's directory to be removed", || {
        std::fs::remove_dir_all(dir.path()).is_ok()
    });
    code
}

async fn forward_inwards(outside: TcpListener, dir: &Path) {
    while let Ok((mut client, _)) = outside.accept().await {
        if let Ok(mut server) = UnixStream::connect(dir.join("api.sock")).await {
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    }
}

/// Makes `address` reachable from outside the sandbox, and gives the loopback port for it there.
pub(crate) async fn expose(dir: &Path, address: String) -> String {
    let inside = UnixListener::bind(dir.join("api.sock")).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = inside.accept().await {
            if let Ok(mut server) = TcpStream::connect(&address).await {
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        }
    });
    std::env::var(PORT).unwrap()
}
