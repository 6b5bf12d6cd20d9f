//! Taking and printing figures.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use installer_api::Time;
use serde_json::Value;

#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let middle = sorted.get(sorted.len().saturating_sub(1) / 2..=sorted.len() / 2);
        Self(middle.unwrap_or_default().into()).mean()
    }

    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// How far the mean is likely to be off.
    pub fn standard_error(&self) -> f64 {
        let (mean, count) = (self.mean(), self.0.len() as f64);
        (self
            .0
            .iter()
            .map(|value| (value - mean).powi(2))
            .sum::<f64>()
            / (count - 1.0)
            / count)
            .sqrt()
    }
}

fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

impl std::fmt::Display for Samples {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [least, most] = [f64::min, f64::max].map(|pick| self.0.iter().copied().reduce(pick));
        match least.zip(most) {
            None => formatter.write_str("-"),
            Some((least, most)) if least == most => formatter.write_str(&rounded(least)),
            Some((least, most)) => {
                write!(
                    formatter,
                    "{} ({} to {})",
                    rounded(self.median()),
                    rounded(least),
                    rounded(most)
                )
            }
        }
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<Values: IntoIterator<Item = f64>>(values: Values) -> Self {
        Self(Vec::from_iter(values))
    }
}

/// A Markdown table's first two lines.
pub fn header(columns: &[&str]) {
    println!("\n|{}|\n|{}", columns.join("|"), "-|".repeat(columns.len()));
}

/// One line: each of our figures, and then the peer's with its ratio to each.
pub fn row(name: &str, ours: &[&Samples], peer: Option<&Samples>) {
    let mut cells: Vec<String> = ours.iter().map(ToString::to_string).collect();
    if let Some(peer) = peer {
        let ratio = |ours: &&Samples| {
            Some(peer.median() / ours.median())
                .filter(|ratio| ratio.is_finite())
                .map_or("-".into(), |ratio| format!("{ratio:.1}"))
        };
        cells.extend([
            peer.to_string(),
            ours.iter().map(ratio).collect::<Vec<_>>().join(", "),
        ]);
    }
    println!("|{name}|{}|", cells.join("|"));
}

pub fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1000.0
}

/// A line of a process's status, such as `VmHWM`, in MiB.
pub fn memory(process: u32, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(
        status
            .lines()
            .find_map(|line| line.strip_prefix(field))?
            .split_whitespace()
            .nth(1)?
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

/// The time that a process's threads have run.
pub fn cpu_milliseconds(process: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{process}/task"))
        .unwrap()
        .flatten();
    let schedules =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    schedules
        .map(|schedule| schedule.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6)
        .sum()
}

/// The user and system time of this process's children that have ended. On simulated nodes, installers are such.
pub fn children_cpu_milliseconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    after_name
        .skip(13)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() * 10.0)
        .sum()
}

/// Runs a binary, and gives its time in milliseconds and its peak memory, which is read every millisecond.
pub fn measure(command: &mut Command) -> (f64, f64) {
    let began = Instant::now();
    let (mut child, mut peak) = (
        command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
        0.0,
    );
    let status = loop {
        peak = memory(child.id(), "VmHWM").unwrap_or(peak);
        match child.try_wait().unwrap() {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    assert!(status.success(), "{:?} failed", command.get_program());
    (began.elapsed().as_secs_f64() * 1000.0, peak)
}

pub fn finished_at(request: &Value) -> Time {
    request["stageTimestamp"].as_str().unwrap().parse().unwrap()
}
