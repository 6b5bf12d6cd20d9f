//! Running binaries.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

/// What a binary printed, and how it ended.
pub struct Ran {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(
            self.status.success(),
            "{}\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self.stdout
    }

    /// Checks that it failed cleanly, and said `cause`.
    #[track_caller]
    pub fn fails_with(self, cause: &str) -> String {
        let is_clean = matches!(self.status.code(), Some(1 | 2));
        assert!(
            is_clean && self.stderr.contains(cause),
            "expected {cause:?}, got {}\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self.stderr
    }
}

pub trait Run {
    fn run(&mut self) -> Ran;
    fn run_with_input(&mut self, input: &[u8]) -> Ran;
}

impl Run for Command {
    fn run(&mut self) -> Ran {
        self.run_with_input(b"")
    }

    fn run_with_input(&mut self, input: &[u8]) -> Ran {
        let child = self
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child =
            child.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.get_program()));
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            scope.spawn(move || std::io::Write::write_all(&mut stdin, input));
            child.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ran {
            status: output.status,
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

#[track_caller]
pub fn shell(script: &str) -> String {
    Command::new("bash").args(["-ec", script]).run().ok()
}

/// A binary in the background, which is killed on drop.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn();
        Self {
            child: child.unwrap_or_else(|error| {
                panic!("cannot start {:?}: {error}", command.get_program())
            }),
            log: log.into(),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        crate::wait_for("a process to exit", || self.exited())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        crate::wait_until(&format!("{text:?} in {}", self.log.display()), || {
            self.log().contains(text)
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
