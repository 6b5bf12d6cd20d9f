//! Manifests as people save them, and templates that must be refused.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use installer_api::manifest::{MAX_BYTES, Manifest, ManifestError, Probe, Volume, documents};
use installer_api::protocol::{Names, Report};
use installer_api::text::{self, canonical_number};
use proptest::prelude::*;
use serde_json::{Value, json};

const POD: &str = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\nspec:\n  hostNetwork: true\n  containers:\n  - name: web\n    image: web:1\n";

fn parse(text: &str) -> Result<Manifest, ManifestError> {
    Manifest::parse(text.as_bytes())
}

fn with_spec(extra: Value) -> Manifest {
    let merge = |pod: &mut Value| {
        pod["spec"]
            .as_object_mut()
            .unwrap()
            .extend(extra.as_object().unwrap().clone())
    };
    parse(POD).unwrap().edit(merge).unwrap()
}

fn mounted(pod: Manifest) -> Result<Manifest, ManifestError> {
    let volumes = Volume::all_of(&pod)?;
    pod.with_volumes_from(&volumes, Path::new("/r"))
}

#[test]
fn a_file_as_people_save_it_reads_as_the_clean_one() {
    let clean = parse(POD).unwrap();
    for text in [
        POD.replace('\n', "\r\n"),
        format!("\u{feff}{POD}"),
        format!("---\n{POD}---\n"),
        format!("# A comment\n---\n{POD}...\n"),
        format!("{POD}---\n# Nothing follows\n"),
        POD.replace("true", "yes"),
        POD.replace("true", "On"),
        POD.replacen("name: web", "name: &n web", 1)
            .replace("- name: web", "- name: *n"),
        POD.replace(
            "  - name: web\n    image: web:1",
            "    [{name: web, image: 'web:1'}]",
        ),
        POD.replace("- name: web", "- <<: {name: web}"),
        format!("{:#}", clean.value()).replace("  ", "\t"),
    ] {
        assert_eq!(
            parse(&text).map(|pod| pod.digest()),
            Ok(clean.digest()),
            "{text}"
        );
    }
}

#[test]
fn scalars_follow_yaml_1_1() {
    let read =
        documents(b"[0644, 0o644, 420, off, 'off', \"0644\", 1_000, 0x10, ~, y, 2024-01-01]")
            .unwrap();
    assert_eq!(
        read,
        [json!([
            420,
            420,
            420,
            false,
            "off",
            "0644",
            1000,
            16,
            null,
            true,
            "2024-01-01"
        ])]
    );
}

#[test]
fn a_manifest_that_cannot_run_is_refused_with_its_cause() {
    for (text, cause) in [
        (
            POD.replace("  name: web\nspec", "  labels: {}\nspec"),
            "metadata.name: is required",
        ),
        (
            POD.replace("name: web\nspec", "name: ../web\nspec"),
            "is not a valid name",
        ),
        (
            POD.replace("containers", "container"),
            "spec.containers: needs at least one",
        ),
        (
            POD.replace("    image: web:1\n", ""),
            "spec.containers[0].image: is required",
        ),
        (POD.replace("Pod", "Deployment"), "kind: must be Pod"),
        (
            POD.replace("spec:", "  labels: [a]\nspec:"),
            "metadata.labels: must be a map",
        ),
        (format!("{POD}---\n{POD}"), "it holds 2 documents"),
        (format!("{POD}kind: Pod\n"), "duplicate"),
        (String::new(), "it holds 0 documents"),
        ("[1]".into(), "kind: must be Pod"),
    ] {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error} lacks {cause}");
    }
}

#[test]
fn a_value_of_the_wrong_type_is_named_but_not_quoted() {
    let check = |container: &str| {
        parse(&format!("{POD}    {container}\n"))
            .unwrap()
            .validate()
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        check("resources: {limits: {cpu: 0.5, memory: 1000000}}"),
        Ok(())
    );
    assert_eq!(
        check("env: [{name: PIN, value: 4711}]").unwrap_err(),
        "spec.containers[0].env[0].value: expected a string; put the value in quotes"
    );
    assert_eq!(
        check("resources: {limits: {cpu: 100m, memory: 1.5Gi, a: '1e3'}}"),
        Ok(())
    );
    assert!(
        check("resources: {limits: {memory: 512MB}}")
            .unwrap_err()
            .contains("limits.memory: must be a quantity")
    );
    assert!(
        check("ports: [{containerPort: 99999}]")
            .unwrap_err()
            .contains("between 1 and 65535")
    );
    assert!(
        check("imagePullPolicy: always")
            .unwrap_err()
            .contains("must be one of")
    );
    assert!(
        check("volumeMounts: [{name: a, mountPath: /a}]")
            .unwrap_err()
            .contains("names no volume")
    );
}

#[test]
fn input_past_a_limit_is_refused() {
    assert_eq!(
        parse(&" ".repeat(MAX_BYTES + 1)),
        Err(ManifestError::TooLarge)
    );
    let levels = (1..12).map(|level| {
        format!(
            "a{level}: &a{level} [{}]\n",
            format!("*a{},", level - 1).repeat(9)
        )
    });
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(1000));
    for text in [
        format!("a0: &a0 x\n{}", levels.collect::<String>()),
        wide,
        "[".repeat(65) + &"]".repeat(65),
    ] {
        assert!(
            matches!(documents(text.as_bytes()), Err(ManifestError::Syntax(_))),
            "{}",
            &text[..20]
        );
    }
}

#[test]
fn json_may_hold_characters_that_yaml_may_not() {
    exercise(with_spec(json!({"hostname": "\u{7f}\u{9b}\u{fffe}"})));
}

#[test]
fn a_syntax_error_quotes_no_value() {
    let error = parse(&format!("{POD}    env: [{{name: A, value: \"hunter2}}]\n"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("line") && !error.contains("hunter2"),
        "{error}"
    );
}

#[test]
fn a_seal_survives_reformatting_but_not_an_edit_and_keeps_unknown_fields() {
    let pod = with_spec(json!({"newField": [1.5]}))
        .edit(|pod| pod["metadata"]["uid"] = "fixed".into())
        .unwrap();
    let sealed = Manifest::parse(&pod.seal("id")).unwrap();
    assert_eq!(
        (
            &sealed.spec()["newField"],
            &sealed.value()["metadata"]["uid"]
        ),
        (&json!([1.5]), &Value::Null)
    );
    assert!(
        parse(&installer_api::manifest::to_yaml(sealed.value()))
            .unwrap()
            .is_sealed()
    );
    assert!(
        !sealed
            .edit(|pod| pod["spec"]["hostNetwork"] = false.into())
            .unwrap()
            .is_sealed()
    );
}

#[test]
fn s28_references_to_api_objects_are_refused_by_their_path() {
    let container =
        |field: &str, value| json!({"containers": [{"name": "a", "image": "a", field: value}]});
    for (spec, path) in [
        (
            json!({"serviceAccountName": "a"}),
            "spec.serviceAccountName",
        ),
        (
            json!({"imagePullSecrets": [{"name": "a"}]}),
            "spec.imagePullSecrets",
        ),
        (
            container("envFrom", json!([{}])),
            "spec.containers[0].envFrom",
        ),
        (
            container("env", json!([{"valueFrom": {"secretKeyRef": {}}}])),
            "env[0].valueFrom.secretKeyRef",
        ),
        (
            json!({"volumes": [{"persistentVolumeClaim": {}}]}),
            "spec.volumes[0].persistentVolumeClaim",
        ),
        (
            json!({"volumes": [{"projected": {"sources": [{"secret": {}}]}}]}),
            "projected.sources[0].secret",
        ),
        (
            json!({"volumes": [{"rbd": {"secretRef": {}}}]}),
            "spec.volumes[0].rbd.secretRef",
        ),
    ] {
        let error = mounted(with_spec(spec)).unwrap_err().to_string();
        assert!(
            error.contains(&format!("{path}: a static pod may not refer")),
            "{error}"
        );
    }
}

#[test]
fn an_items_path_cannot_leave_its_volume_or_clash() {
    for paths in [
        &["../x"][..],
        &["/etc/x"],
        &["a/../../x"],
        &[""],
        &["."],
        &["a", "./a"],
        &["a/b", "a"],
    ] {
        let items: Vec<Value> = paths
            .iter()
            .map(|path| json!({"key": "k", "path": path}))
            .collect();
        let pod = with_spec(
            json!({"volumes": [{"name": "v", "configMap": {"name": "c", "items": items}}]}),
        );
        assert!(
            Volume::all_of(&pod)
                .unwrap_err()
                .to_string()
                .contains(".path: "),
            "{paths:?}"
        );
    }
}

#[test]
fn a_volume_honours_items_modes_and_optional() {
    let files = |optional| {
        let items =
            json!([{"key": "a", "path": "x/y", "mode": 0o400}, {"key": "absent", "path": "z"}]);
        let source = json!({"secretName": "s", "items": items, "optional": optional});
        Volume::all_of(&with_spec(
            json!({"volumes": [{"name": "v", "secret": source}]}),
        ))
        .unwrap()[0]
            .files(&["a", "b"].into())
    };
    assert_eq!(files(true).unwrap(), [("x/y".into(), ("a", 0o400))].into());
    assert!(
        files(false)
            .unwrap_err()
            .to_string()
            .contains("secret/s has no key \"absent\"")
    );
}

/// Values built from the keys that our code looks at, so that most cases get past the first check.
fn pod_like() -> impl Strategy<Value = Value> {
    const WORDS: &[&str] = &[
        "name",
        "image",
        "configMap",
        "secret",
        "secretName",
        "items",
        "key",
        "path",
        "mode",
        "volumeMounts",
        "env",
        "valueFrom",
        "projected",
        "sources",
        "readinessProbe",
        "httpGet",
        "port",
        "ports",
        "..",
        "a/b",
        "v",
        "",
    ];
    let word = || proptest::sample::select(WORDS);
    let leaf = prop_oneof![
        word().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        Just(Value::Null)
    ];
    leaf.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![
            proptest::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            proptest::collection::vec((word(), inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

fn exercise(pod: Manifest) {
    Probe::all_of(&pod);
    pod.validate().ok();
    for volume in Volume::all_of(&pod).unwrap_or_default() {
        for path in volume.files(&["v"].into()).unwrap_or_default().keys() {
            assert!(
                path.components()
                    .all(|part| matches!(part, std::path::Component::Normal(_))),
                "{path:?}"
            );
        }
    }
    if let Ok(pod) = mounted(pod) {
        assert!(Manifest::parse(&pod.seal("id")).unwrap().is_sealed());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn fuzz_no_shape_of_pod_panics_or_escapes(volume in pod_like(), mounts in pod_like(), probe in pod_like()) {
        let container = json!({"name": "a", "image": "a", "volumeMounts": mounts, "env": mounts, "readinessProbe": probe});
        let items = json!([{"key": "v", "path": probe}]);
        for volumes in [volume.clone(), json!([{"name": "v", "configMap": volume}]), json!([{"name": "v", "configMap": {"name": "c", "items": items}}])] {
            exercise(with_spec(json!({"volumes": volumes, "containers": [container]})));
        }
    }

    #[test]
    fn fuzz_any_text_in_a_pod_reads_back_as_written(text in any::<String>(), control in "[\\x00-\\xa0\u{2028}\u{feff}\u{fffe}\u{ffff}]{0,4}") {
        exercise(with_spec(json!({"hostname": text, "subdomain": control})));
    }

    #[test]
    fn fuzz_no_damage_to_a_file_panics(at in 0..POD.len(), damage in proptest::collection::vec(any::<u8>(), 0..4), cut in 0..4usize) {
        let mut bytes = POD.as_bytes().to_vec();
        bytes.splice(at..(at + cut).min(POD.len()), damage);
        if let Ok(pod) = Manifest::parse(&bytes) {
            exercise(pod);
        }
    }

    #[test]
    fn fuzz_names_durations_and_reports(text in "(web-|installer-|retry-|[0-9]{1,11}|[-+.:é\n hmsµ]|Halted: ){0,8}") {
        let names = Names::of_set("web");
        if let Some((revision, attempt)) = names.parse_installer(&text, "1") {
            prop_assert_eq!(names.installer(revision, attempt, "1"), text.clone());
        }
        prop_assert!(canonical_number(&text).is_none_or(|number| number.to_string() == text));
        prop_assert!(text::duration(&text).is_err() || !text.starts_with('-'));
        let report = Report::parse(&text);
        prop_assert_eq!(Report::parse(&report.to_string()), report);
    }
}

#[test]
fn json_with_too_many_values_is_refused_and_commas_in_text_are_not_values() {
    let many = format!(r#"{{"a": [{}1]}}"#, "{},".repeat(200_000));
    assert_eq!(
        documents(many.as_bytes()),
        Err(ManifestError::TooManyValues(250_000))
    );
    let text = format!(r#"{{"a": "\"{}"}}"#, "{},".repeat(200_000));
    assert!(documents(text.as_bytes()).is_ok());
}
