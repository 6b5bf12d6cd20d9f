//! The output of a pod that has failed: keeping it on the node, and finding the error in it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use installer_api::protocol::annotation;
use installer_api::text::one_line;

use crate::node::pod_logs::{self, PodLogs};
use crate::node::{PodPaths, read_manifest};

/// How much of the end of a log is kept.
const KEPT_BYTES: u64 = 1 << 20;

/// Keeps the live pod's output for root, and adds to `cause` where it is. The error in it is added only
/// if `may_quote`, since no filter could find every form of a Secret.
///
/// The caller holds the lock. Nothing here may stop a rollback, so it cannot fail.
pub fn explain(paths: &PodPaths, node: &str, cause: &str, may_quote: bool) -> String {
    let Some(output) = read(paths, node) else {
        return cause.into();
    };
    let mut message = one_line(cause, 300);
    if may_quote && let Some(error) = error_line(&output) {
        message += &format!("; it printed: {}", one_line(error, 250));
    }
    let kept = paths.failed_output();
    match paths
        .stage(&kept, output.as_bytes())
        .and_then(|staged| staged.publish())
    {
        Ok(()) => message += &format!("; its output is in {} on the node", kept.display()),
        Err(report) => tracing::warn!("{}", report.message),
    }
    message
}

fn read(paths: &PodPaths, node: &str) -> Option<String> {
    let manifest = paths.live_manifest();
    let pod = read_manifest(&manifest).ok()??;
    // A pod that has been put back is not the one that failed, and may have a Secret that that one lacks.
    if pod.annotation(annotation::FALLBACK_FOR).is_some() {
        return None;
    }
    // An earlier pod of the same name may have had a Secret that this one lacks.
    let logs = PodLogs::find(&pod.full_name(), node, pod_logs::modified(&manifest)?)?;
    let mut log = File::open(logs.most_telling()?).ok()?;
    log.seek(SeekFrom::Start(
        log.metadata().ok()?.len().saturating_sub(KEPT_BYTES),
    ))
    .ok()?;
    let mut bytes = Vec::new();
    log.take(KEPT_BYTES).read_to_end(&mut bytes).ok()?;

    // Each line is `<time> <stream> <tag> <text>`.
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().filter_map(|line| line.splitn(4, ' ').nth(3));
    Some(lines.flat_map(|line| [line, "\n"]).collect())
}

/// The line that best says why a program ended. A usage text may come before it or after it, and its
/// indented lines, like those of a stack trace, are passed over.
fn error_line(output: &str) -> Option<&str> {
    const PREFIXES: [&str; 3] = ["error", "fatal", "panic"];
    const WORDS: [&str; 9] = [
        "error",
        "fatal",
        "fail",
        "invalid",
        "unknown",
        "unrecognized",
        "not defined",
        "cannot",
        "can't",
    ];
    let lines: Vec<(&str, String)> = output
        .lines()
        .filter(|line| line.starts_with(|first: char| !first.is_whitespace()))
        .map(|line| (line, line.to_lowercase()))
        .collect();
    let last_that =
        |matches: &dyn Fn(&str) -> bool| lines.iter().rfind(|(_, lowercase)| matches(lowercase));

    let first_of_usage = || last_that(&|line| line.starts_with("usage")).and(lines.first());
    let (line, _) = last_that(&|line| PREFIXES.iter().any(|prefix| line.starts_with(prefix)))
        .or_else(|| last_that(&|line| WORDS.iter().any(|word| line.contains(word))))
        .or_else(first_of_usage)
        .or(lines.last())?;
    Some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_found_beside_a_usage_text_or_a_stack_trace() {
        let usage =
            "Usage:\n  server [flags]\n\nMisc flags:\n      --strict   Fail on any error.\n";
        for (before, error, after) in [
            ("", "Error: unknown flag: --x", usage),
            (usage, "Error: unknown flag: --x", ""),
            ("", "flag provided but not defined: -x", usage),
            ("", "no such option: x", usage),
            (
                "I0104 starting\n",
                "E0104 run.go:72] \"command failed\" err=\"no file\"",
                "I0104 stopping",
            ),
            (
                "",
                "panic: nil map",
                "goroutine 1:\nmain.handleError()\n\t/main.go:3",
            ),
            ("starting\n", "bye", "\n"),
        ] {
            assert_eq!(
                error_line(&format!("{before}{error}\n{after}")),
                Some(error)
            );
        }
    }
}
