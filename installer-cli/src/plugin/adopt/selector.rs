//! A node selector that matches exactly the nodes on which a pod runs.

use std::collections::BTreeSet;

use installer_api::text::join_first_few;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Selector, SelectorExt};

use super::nodes::Nodes;
use crate::plugin::Result;

const ROLE_PREFIX: &str = "node-role.kubernetes.io/";
const HOSTNAME: &str = "kubernetes.io/hostname";

fn requirement(key: &str, operator: &str, values: Option<Vec<String>>) -> LabelSelectorRequirement {
    LabelSelectorRequirement {
        key: key.into(),
        operator: operator.into(),
        values,
    }
}

fn by_requirement(key: &str, operator: &str, values: Option<Vec<String>>) -> LabelSelector {
    LabelSelector {
        match_expressions: Some(vec![requirement(key, operator, values)]),
        match_labels: None,
    }
}

fn by_label(key: &str, value: &str) -> LabelSelector {
    LabelSelector {
        match_labels: Some([(key.into(), value.into())].into()),
        match_expressions: None,
    }
}

pub fn control_plane() -> LabelSelector {
    by_requirement(&format!("{ROLE_PREFIX}control-plane"), "Exists", None)
}

pub fn by_hostname<'a>(hostnames: impl IntoIterator<Item = &'a str>) -> LabelSelector {
    by_requirement(
        HOSTNAME,
        "In",
        Some(hostnames.into_iter().map(str::to_owned).collect()),
    )
}

/// Reads the syntax of `kubectl get -l`.
pub fn parse(text: &str) -> std::result::Result<LabelSelector, String> {
    let mut is_in_list = false;
    let is_end_of_term = |c: char| {
        is_in_list = (is_in_list || c == '(') && c != ')';
        c == ',' && !is_in_list
    };
    let mut selector = LabelSelector::default();
    for term in text
        .split(is_end_of_term)
        .map(str::trim)
        .filter(|_| !text.is_empty())
    {
        let wrong = || {
            format!(
                "{term:?} is not key, !key, key=value, key!=value, key in (a,b) or key notin (a,b)"
            )
        };
        let LabelSelectorRequirement {
            key,
            operator,
            values,
        } = parse_term(term).ok_or_else(wrong)?;
        let is_word = |word: &str| {
            word.chars()
                .all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
        };
        if key.is_empty()
            || !key.splitn(2, '/').all(is_word)
            || !values.iter().flatten().all(|value| is_word(value))
        {
            return Err(wrong());
        }
        let is_new = selector
            .match_labels
            .as_ref()
            .is_none_or(|labels| !labels.contains_key(&key));
        match values.as_deref() {
            Some([value]) if operator == "In" && is_new => {
                selector
                    .match_labels
                    .get_or_insert_default()
                    .insert(key, value.clone());
            }
            _ => selector
                .match_expressions
                .get_or_insert_default()
                .push(requirement(&key, &operator, values)),
        }
    }
    Ok(selector)
}

/// One selector for a flag that was given several times.
pub fn all_of(selectors: &[LabelSelector]) -> Option<LabelSelector> {
    selectors.iter().cloned().reduce(|mut all, next| {
        let labels = next.match_labels.into_iter().flatten();
        let expressions = all.match_expressions.get_or_insert_default();
        expressions.extend(labels.map(|(key, value)| requirement(&key, "In", Some(vec![value]))));
        expressions.extend(next.match_expressions.into_iter().flatten());
        all
    })
}

fn parse_term(term: &str) -> Option<LabelSelectorRequirement> {
    if let Some((head, list)) = term.split_once('(') {
        let values = Some(
            list.strip_suffix(')')?
                .split(',')
                .map(|value| value.trim().into())
                .collect(),
        );
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, "in"] => Some(requirement(key, "In", values)),
            [key, "notin"] => Some(requirement(key, "NotIn", values)),
            _ => None,
        };
    }
    for (sign, operator) in [("!=", "NotIn"), ("==", "In"), ("=", "In")] {
        if let Some((key, value)) = term.split_once(sign) {
            return Some(requirement(
                key.trim(),
                operator,
                Some(vec![value.trim().into()]),
            ));
        }
    }
    Some(match term.strip_prefix('!') {
        Some(key) => requirement(key.trim(), "DoesNotExist", None),
        None => requirement(term, "Exists", None),
    })
}

/// Fails unless `selector` matches `running` and no other of the `nodes`.
pub fn check(selector: &LabelSelector, running: &BTreeSet<&str>, nodes: &Nodes) -> Result<()> {
    let selector = Selector::try_from(selector.clone())?;
    let matched: BTreeSet<&str> = nodes
        .iter()
        .filter(|(_, node)| selector.matches(&node.labels))
        .map(|(name, _)| name.as_str())
        .collect();
    for (wrong, problem) in [
        (&matched - running, "matches nodes that do not run the pod"),
        (running - &matched, "leaves out nodes that run the pod"),
    ] {
        if !wrong.is_empty() {
            let names = join_first_few(&Vec::from_iter(wrong), ", ");
            return Err(format!(
                "the selector {problem}: {names}; change it, or leave it out to have one found"
            )
            .into());
        }
    }
    Ok(())
}

/// Prefers a role, since a node that joins in the same role should get the pod too. Any other label that
/// happens to fit today, such as a zone, may not tomorrow.
pub fn find(running: &BTreeSet<&str>, nodes: &Nodes) -> Result<LabelSelector> {
    let labels = nodes.values().flat_map(|node| &node.labels);
    let roles: BTreeSet<(&String, &String)> = labels
        .filter(|(key, _)| key.starts_with(ROLE_PREFIX) || *key == "kubernetes.io/role")
        .collect();
    let mut candidates = vec![control_plane()];
    candidates.extend(roles.iter().map(|(key, value)| by_label(key, value)));
    candidates.extend(
        roles
            .iter()
            .map(|(key, _)| by_requirement(key, "DoesNotExist", None)),
    );
    candidates.push(LabelSelector::default());
    let hostnames = running
        .iter()
        .filter_map(|name| nodes.get(*name)?.labels.get(HOSTNAME));
    candidates.push(by_hostname(hostnames.map(String::as_str)));

    let found = candidates
        .into_iter()
        .find(|candidate| check(candidate, running, nodes).is_ok());
    Ok(found.ok_or(
        "no role or hostname picks out the nodes that run the pod; label them, and pass --selector",
    )?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::nodes::Node;
    use super::*;

    #[test]
    fn kubectls_syntax_is_read() {
        let expressions = json!([
            {"key": "b", "operator": "NotIn", "values": ["2"]},
            {"key": "c/d", "operator": "DoesNotExist"},
            {"key": "e", "operator": "Exists"},
            {"key": "f", "operator": "In", "values": ["3", "4"]},
            {"key": "g", "operator": "NotIn", "values": ["5"]},
        ]);
        assert_eq!(
            json!(parse("a=1, b!=2,!c/d,e,f in (3, 4),g notin(5),h==").unwrap()),
            json!({"matchLabels": {"a": "1", "h": ""}, "matchExpressions": expressions})
        );
        for wrong in ["a,", "=1", "a b", "a in (1", "a>1", "!a=1"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn the_selector_matches_where_the_pod_runs() {
        let node = |name: &str| {
            let mut node = Node::default();
            node.labels.insert(HOSTNAME.into(), format!("host-{name}"));
            if name == "a" {
                node.labels
                    .insert(format!("{ROLE_PREFIX}control-plane"), String::new());
            }
            (name.to_owned(), node)
        };
        let nodes = Nodes::from(["a", "b", "c"].map(node));
        let found = |running: &[&str]| {
            Selector::try_from(find(&running.iter().copied().collect(), &nodes).unwrap())
                .unwrap()
                .to_string()
        };
        assert_eq!(found(&["a"]), "node-role.kubernetes.io/control-plane");
        assert_eq!(found(&["b", "c"]), "!node-role.kubernetes.io/control-plane");
        assert_eq!(found(&["a", "b", "c"]), "");
        assert_eq!(
            found(&["a", "c"]),
            "kubernetes.io/hostname in (host-a,host-c)"
        );
        assert!(check(&control_plane(), &["b"].into(), &nodes).is_err());
    }
}
