//! Replacing `$(NAME)` by one node's values.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Manifest, ManifestError};

/// One node's values, by the names of their variables.
pub type Values = BTreeMap<String, String>;

/// `text` with each `$(NAME)` that `values` has replaced. A value is not searched for further names.
///
/// Any other name is left for the kubelet or a shell, and so is `$$(NAME)`, which Kubernetes takes for an escape.
pub fn substitute(text: &str, values: &Values) -> String {
    let mut output = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        output += before;
        if let Some((value, after_name)) = reference(after, values) {
            output += value;
            rest = after_name;
        } else if let Some(after_escape) = after.strip_prefix('$') {
            output += "$$";
            rest = after_escape;
        } else {
            output += "$";
            rest = after;
        }
    }
    output + rest
}

/// If `text` begins with `(NAME)`: that variable's value, and the text that follows.
fn reference<'a>(text: &'a str, values: &'a Values) -> Option<(&'a str, &'a str)> {
    let text = text.strip_prefix('(')?;
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?);
    Some((values.get(name)?, rest.strip_prefix(')')?))
}

impl Manifest {
    /// The pod with `values` in its strings. A list's item that they leave empty is dropped.
    ///
    /// The pod is parsed already, so no value can add a field to it.
    pub fn with_values(&self, values: &Values) -> Result<Self, ManifestError> {
        let mut pod = self.value().clone();
        for field in ["metadata", "spec"] {
            substitute_within(&mut pod[field], values, field)?;
        }
        Self::new(pod)
    }
}

fn substitute_within(value: &mut Value, values: &Values, path: &str) -> Result<(), ManifestError> {
    match value {
        Value::String(text) if text.contains("$(") => {
            let rendered = substitute(text, values);
            if text.contains('/') && parent_steps(&rendered) > parent_steps(text) {
                return Err(ManifestError::field(
                    path,
                    "a value may not add '..' to a path; write the whole path as the value",
                ));
            }
            *text = rendered;
        }
        Value::Array(items) => {
            let mut kept = Vec::new();
            for (index, mut item) in std::mem::take(items).into_iter().enumerate() {
                let was_empty = item == "";
                substitute_within(&mut item, values, &format!("{path}[{index}]"))?;
                if was_empty || item != "" {
                    kept.push(item);
                }
            }
            *items = kept;
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                substitute_within(field, values, &format!("{path}.{key}"))?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn parent_steps(text: &str) -> usize {
    let words = text.split(|c: char| !c.is_alphanumeric() && !matches!(c, '.' | '-' | '_'));
    words.filter(|word| *word == "..").count()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn args_with(args: Value, value: &str) -> Result<Value, ManifestError> {
        let container = json!({"name": "a", "image": "a", "args": args});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": [container]}});
        let pod = Manifest::new(pod)?.with_values(&[("X".into(), value.into())].into())?;
        Ok(pod.spec()["containers"][0]["args"].clone())
    }

    #[test]
    fn only_declared_names_are_replaced_and_only_once() {
        let args = json!([
            "a$(X)b$(X)",
            "$(Y)",
            "$$(X)",
            "$$$(X)",
            "$(echo $(X))",
            "$(X",
            "$"
        ]);
        let expected = json!([
            "a<$(X)>b<$(X)>",
            "$(Y)",
            "$$(X)",
            "$$<$(X)>",
            "$(echo <$(X)>)",
            "$(X",
            "$"
        ]);
        assert_eq!(args_with(args, "<$(X)>"), Ok(expected));
    }

    #[test]
    fn a_value_stays_one_string() {
        let value = "a\"], \"privileged\": true\n- b: {";
        assert_eq!(args_with(json!(["$(X)"]), value), Ok(json!([value])));
    }

    #[test]
    fn an_item_that_a_value_leaves_empty_is_dropped() {
        assert_eq!(
            args_with(json!(["a", "$(X)", ""]), ""),
            Ok(json!(["a", ""]))
        );
    }

    #[test]
    fn a_value_cannot_climb_out_of_a_path() {
        for (text, value) in [
            ("/data/$(X)", "../etc"),
            ("--dir=/data/.$(X)/a", "."),
            ("--dir=$(X)/a", ".."),
        ] {
            let error = args_with(json!([text]), value).unwrap_err().to_string();
            assert!(
                error.starts_with("spec.containers[0].args[0]: a value may not add '..'"),
                "{error}"
            );
        }
        assert!(args_with(json!(["../$(X)"]), "a..b").is_ok());
    }
}
