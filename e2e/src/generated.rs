//! The files that `make generate` writes from the binaries themselves. A scenario keeps them current.

use std::path::{Path, PathBuf};
use std::process::Command;

use installer_api::manifest::items;
use serde_json::Value;

use crate::process::Run;
use crate::tools::workspace;

/// Each file with its text, from the binaries in `bin`.
pub fn files(bin: &Path) -> [(PathBuf, String); 2] {
    let image = concat!("--image=staticpod-installer:", env!("CARGO_PKG_VERSION"));
    let manifests = Command::new(bin.join("installer-controller"))
        .args(["manifests", "--namespace=staticpod-system", image])
        .run()
        .ok();
    [
        (workspace().join("deploy/installer.yaml"), manifests),
        (workspace().join("docs/reference.md"), reference(bin)),
    ]
}

fn reference(bin: &Path) -> String {
    let mut text = String::from(
        "# Reference\n\n`make generate` writes this page from the CRD and from each binary's help.\n",
    );
    let schema = &installer_api::resource::crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        ["properties"];
    for part in ["spec", "status"] {
        text += &format!(
            "\n## StaticPodSet {part}\n\n|Field|Type|Default|Meaning|\n|-|-|-|-|\n{}",
            fields(&schema[part], "")
        );
    }
    for binary in ["kubectl-staticpod", "installer-controller", "installer-cli"] {
        let help = |verb: Option<&str>| {
            Command::new(bin.join(binary))
                .args(verb)
                .arg("-h")
                .env_clear()
                .run()
                .ok()
        };
        let overview = help(None);
        let listed = overview
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .take_while(|line| !line.is_empty());
        let verbs = listed
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|verb| !matches!(*verb, "" | "help"));
        text += &format!("\n## {binary}\n");
        for verb in verbs {
            let lines: Vec<String> = help(Some(verb))
                .lines()
                .map(|line| line.trim_end().to_owned())
                .collect();
            text += &format!("\n### {verb}\n\n```text\n{}\n```\n", lines.join("\n"));
        }
    }
    text
}

fn fields(schema: &Value, prefix: &str) -> String {
    let row = |(name, field): (&String, &Value)| {
        let choices: Vec<&str> = items(&field["enum"])
            .iter()
            .filter_map(Value::as_str)
            .collect();
        let kind = if choices.is_empty() {
            field["type"].as_str().unwrap_or("integer or string").into()
        } else {
            choices.join(", ")
        };
        let default = match &field["default"] {
            _ if items(&schema["required"]).contains(&name.as_str().into()) => "required".into(),
            Value::Null | Value::Object(_) | Value::Array(_) => String::new(),
            value => format!("`{value}`"),
        };
        let meaning = field["description"]
            .as_str()
            .unwrap_or_default()
            .replace('\n', " ");
        let below = if name == "nodeSelector" {
            String::new()
        } else {
            fields(
                field.get("items").unwrap_or(field),
                &format!("{prefix}{name}."),
            )
        };
        format!("|`{prefix}{name}`|{kind}|{default}|{meaning}|\n{below}")
    };
    schema["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(row)
        .collect()
}
