//! When `assess` asks for a revision.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use installer_api::Revision;
use installer_api::manifest::Content;
use installer_api::protocol::{Lookup, RevisionMarker, annotation};
use installer_controller::plan::{
    Certs, Debounce, DegradedCause, Next, Node, Nodes, Revisions, assess,
};
use installer_controller::{Desired, Input, Source, Status};
use serde_json::{Value, json};

/// ConfigMaps and Secrets by name, and the revisions among them.
struct Store {
    status: Status,
    desired: Desired,
    nodes: Nodes,
    objects: BTreeMap<String, Lookup>,
    markers: BTreeMap<Revision, RevisionMarker>,
}

fn object(key: &str, text: &str) -> Lookup {
    Lookup::from(Some(Content {
        text: [(key.into(), text.into())].into(),
        ..Content::default()
    }))
}

fn template(image: &str) -> Source {
    let volumes = json!([
        {"name": "config", "configMap": {"name": "config"}},
        {"name": "key", "secret": {"secretName": "key", "optional": true}},
    ]);
    let spec = json!({"containers": [{"name": "web", "image": image}], "volumes": volumes});
    Source::Template {
        template: [("spec".to_owned(), spec)].into_iter().collect(),
        manifest_name: None,
    }
}

impl Store {
    /// A set whose revision 1 holds what it wants.
    fn new() -> Self {
        let desired = Desired::new("demo", "web", template("web:1"), Default::default());
        let mut store = Self {
            desired,
            objects: [("config".into(), object("a", "1"))].into(),
            markers: BTreeMap::new(),
            nodes: Nodes::new(),
            status: Status::default(),
        };
        store.create();
        store
    }

    fn assess(&self) -> Revisions {
        let mut read = |_, name: &str| self.objects.get(name).cloned().unwrap_or(Lookup::Absent);
        assess(
            &self.desired,
            "owner",
            &self.status,
            &self.nodes,
            &self.markers,
            &mut read,
        )
    }

    /// Creates the revision that is asked for, and returns its number and reason.
    #[track_caller]
    fn create(&mut self) -> (Revision, String) {
        let Next::Create(revision) = self.assess().next else {
            panic!("{:?}", self.assess().next)
        };
        let shared = &revision.snapshot.shared;
        for (input, mut lookup) in revision.snapshot.inputs.clone() {
            if let Lookup::Found(summary) = &mut lookup {
                Arc::make_mut(summary).metadata.annotations =
                    Some([(annotation::SHARED_COPIES.into(), shared.to_string())].into());
            }
            if shared.stored_by(&input).is_none() {
                self.objects.insert(
                    self.desired
                        .layout()
                        .names
                        .copy(&input.name, revision.number),
                    lookup,
                );
            }
        }
        let marker = RevisionMarker {
            uid: format!("r{}", revision.number),
            ready: true,
            owner_uid: Some("owner".into()),
        };
        self.markers.insert(revision.number, marker);
        assert!(matches!(self.assess().next, Next::None));
        (revision.number, revision.reason)
    }

    /// Sets the input `config`, and returns the seconds for which `debounce` holds its revision back.
    fn change(&mut self, text: &str, debounce: &mut Debounce, now: u64) -> (Next, Option<u64>) {
        self.objects.insert("config".into(), object("a", text));
        let mut next = self.assess().next;
        let now = Duration::from_secs(now);
        let wait = debounce.hold_back(&mut next, &self.desired.policy, &self.status, now);
        (next, wait.map(|wait| wait.as_secs()))
    }

    #[track_caller]
    fn refusal(&self) -> String {
        let Next::Refused(cause) = self.assess().next else {
            panic!("{:?}", self.assess().next)
        };
        format!("{}: {cause}", cause.reason())
    }
}

#[test]
fn each_kind_of_change_makes_one_revision_with_library_gos_reason() {
    let mut store = Store::new();
    store.objects.insert("config".into(), object("a", "2"));
    assert_eq!(
        store.create(),
        (2, "required configmap/config has changed".into())
    );
    store.objects.insert("key".into(), object("k", "v"));
    assert_eq!(store.create().1, "optional secret/key has been created");
    store.objects.remove("key");
    assert_eq!(store.create().1, "optional secret/key has changed");
    store.desired.source = template("web:2");
    assert_eq!(store.create().1, "required configmap/pod has changed");
    store.desired.redeploy_reason = "again".into();
    assert_eq!(store.create().1, "required configmap/pod has changed");
}

#[test]
fn a_pin_copies_an_earlier_revision_and_then_ignores_the_inputs() {
    let mut store = Store::new();
    store.objects.insert("config".into(), object("a", "2"));
    store.create();
    store.desired.policy.pinned = Some(1);
    assert_eq!(
        store.create(),
        (
            3,
            "pinned to revision 1,required configmap/config has changed".into()
        )
    );
    store.objects.remove("config");
    assert!(matches!(store.assess().next, Next::None));
    store.desired.policy.pinned = Some(9);
    assert!(
        store
            .refusal()
            .starts_with("InvalidSpec: spec.pinnedRevision: revision 9 does not exist")
    );
}

#[test]
fn what_cannot_run_is_refused_with_its_place() {
    let refusal = |change: fn(&mut Store)| {
        let mut store = Store::new();
        change(&mut store);
        assert_eq!(store.assess().latest.unwrap().number, 1);
        store.refusal()
    };
    assert!(
        refusal(|store| drop(store.objects.remove("config")))
            .starts_with("MissingInput: configmap/config does not exist in demo")
    );
    assert!(
        refusal(|store| store.desired.source = template(""))
            .starts_with("InvalidTemplate: spec.template.spec.containers[0].image")
    );
    assert!(
        refusal(|store| store.desired.rendered_volumes = vec!["key".into()])
            .contains(r#"has no configMap volume called "key""#)
    );
    let needs_cert = |store: &mut Store| {
        store.desired.certs = Some(Certs {
            dir: "certs".into(),
            inputs: vec![Input::secret("tls")],
        })
    };
    assert!(refusal(needs_cert).starts_with("MissingInput: secret/tls"));
}

#[test]
fn an_incomplete_revision_is_written_again_and_a_deleted_sets_number_is_skipped() {
    let mut store = Store::new();
    store.objects.insert("config".into(), object("a", "2"));
    store.markers.insert(
        2,
        RevisionMarker {
            uid: "half".into(),
            ready: false,
            owner_uid: Some("owner".into()),
        },
    );
    assert_eq!(Vec::from_iter(store.assess().uids.into_keys()), [1]);
    assert_eq!(store.create().0, 2);

    store.markers.insert(
        7,
        RevisionMarker {
            uid: "old".into(),
            ready: true,
            owner_uid: Some("predecessor".into()),
        },
    );
    store.objects.insert("config".into(), object("a", "3"));
    assert_eq!(store.create().0, 8);
}

#[test]
fn a_revision_that_has_lost_a_copy_is_replaced() {
    let mut store = Store::new();
    store.objects.remove("web-config-1");
    assert!(store.assess().latest.is_none());
    assert_eq!(store.create().0, 2);
}

#[test]
fn an_unreadable_object_neither_stops_the_latest_revision_nor_makes_a_new_one() {
    for name in ["config", "web-config-1"] {
        let mut store = Store::new();
        store
            .objects
            .insert(name.into(), Lookup::Unreadable("no matching key".into()));
        let Revisions { latest, next, .. } = store.assess();
        assert_eq!(latest.unwrap().number, 1);
        let object = format!("configmap/{name}");
        assert!(
            matches!(next, Next::Deferred(cause) if cause == DegradedCause::UnreadableInput { object, cause: "no matching key".into() })
        );
    }
}

#[test]
fn library_gos_pod_comes_from_its_configmap_and_must_have_the_expected_name() {
    let pod = |name: &str| -> Value {
        let spec = json!({"containers": [{"name": "web", "image": "web:REVISION"}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "demo"}, "spec": spec})
    };
    let mut store = Store::new();
    store.markers.clear();
    store.desired.source = Source::ConfigMap {
        name: "web-pod".into(),
        inputs: vec![Input::config_map("config")],
    };
    assert!(
        store
            .refusal()
            .starts_with("MissingInput: configmap/web-pod")
    );
    store.objects.insert(
        "web-pod".into(),
        object("pod.yaml", &pod("other").to_string()),
    );
    assert!(store.refusal().starts_with(
        "InvalidTemplate: pod.yaml of configmap/web-pod: metadata: names the pod demo/other"
    ));
    store.objects.insert(
        "web-pod".into(),
        object("pod.yaml", &pod("web").to_string()),
    );
    assert_eq!(
        store.create().1,
        "required configmap/config has been created,required configmap/web-pod has been created"
    );
    assert!(store.objects.contains_key("web-pod-1"));
}

#[test]
fn an_unchanged_input_is_not_stored_again() {
    let mut store = Store::new();
    for image in ["web:2", "web:3"] {
        store.desired.source = template(image);
        store.create();
    }
    let copies = store
        .objects
        .keys()
        .filter(|name| name.starts_with("web-config"));
    assert_eq!(Vec::from_iter(copies), ["web-config-1"]);
}

#[test]
fn a_revision_waits_for_quiet_unless_it_goes_back_to_the_stable_one() {
    let (mut store, debounce) = (Store::new(), &mut Debounce::default());
    store.desired.policy.debounce = Duration::from_secs(3);
    assert!(matches!(
        store.change("2", debounce, 100),
        (Next::Debouncing, Some(3))
    ));
    assert!(matches!(
        store.change("3", debounce, 102),
        (Next::Debouncing, Some(3))
    ));
    assert!(matches!(
        store.change("3", debounce, 105),
        (Next::Create(_), None)
    ));
    store.create();

    store.status =
        serde_json::from_value(json!({"nodeStatuses": [{"nodeName": "a", "currentRevision": 1}]}))
            .unwrap();
    assert!(matches!(
        store.change("1", debounce, 106),
        (Next::Create(_), None)
    ));
}

#[test]
fn an_input_that_never_rests_gets_a_revision_every_five_minutes() {
    let (mut store, debounce) = (Store::new(), &mut Debounce::default());
    let mut created_at = Vec::new();
    for now in 100..800 {
        if let (Next::Create(_), _) = store.change(&now.to_string(), debounce, now) {
            store.create();
            created_at.push(now);
        }
    }
    assert_eq!(created_at, [104, 404, 704]);

    // Neither its own rest nor an admin's change of something else has to wait that long.
    let (next, wait) = store.change("799", debounce, 799);
    assert!(matches!(next, Next::RateLimited(busy) if busy == [Input::config_map("config")]));
    assert_eq!(wait, Some(15));
    store.desired.source = template("web:2");
    assert!(matches!(
        store.change("800", debounce, 800),
        (Next::Debouncing, Some(1))
    ));
    assert!(matches!(
        store.change("801", debounce, 801),
        (Next::Create(_), None)
    ));
}

#[test]
fn an_input_that_changes_within_a_long_debounce_becomes_busy_too() {
    let (mut store, debounce) = (Store::new(), &mut Debounce::default());
    store.desired.policy.debounce = Duration::from_secs(30);
    let mut nexts =
        (1..=5).map(|step| store.change(&format!("step {step}"), debounce, step * 20).0);
    assert_eq!(
        nexts.position(|next| matches!(next, Next::Create(_))),
        Some(4)
    );
}

#[test]
fn edits_that_are_far_apart_are_not_busy_while_a_node_lags() {
    let (mut store, debounce) = (Store::new(), &mut Debounce::default());
    store.status = serde_json::from_value(
        json!({"latestAvailableRevision": 1, "nodeStatuses": [{"nodeName": "a"}]}),
    )
    .unwrap();
    for hour in 2..9 {
        let (next, _) = store.change(&hour.to_string(), debounce, hour * 3600);
        assert!(matches!(next, Next::Debouncing));
        store.create();
    }
}

#[test]
fn a_forced_restart_repeats_its_release_and_a_late_revert_returns_to_the_one_before() {
    let mut store = Store::new();
    let stable = |revision| json!({"revision": revision, "phase": "Stable", "since": "2027-01-01T00:00:00Z"});
    store.desired.source = template("web:2");
    store.create();
    store.status =
        serde_json::from_value(json!({"revisionStatuses": [stable(1), stable(2)]})).unwrap();
    let kinship = |store: &mut Store| {
        store.create();
        let latest = store.assess().latest.unwrap();
        (latest.same_as, latest.repeats)
    };
    store.desired.redeploy_reason = "again".into();
    assert_eq!(kinship(&mut store), (None, Some(2)));
    store.desired.redeploy_reason.clear();
    store.desired.source = template("web:1");
    assert_eq!(kinship(&mut store), (Some(1), Some(1)));
}

#[test]
fn a_nodes_value_makes_a_revision_and_its_departure_does_not() {
    let mut store = Store::new();
    let labelled = |value: &str| Node {
        labels: [("x".into(), value.into())].into(),
        ..Node::default()
    };
    store.nodes = [("a".into(), labelled("1")), ("b".into(), labelled("1"))].into();
    store.desired.variables =
        serde_json::from_value(json!([{"name": "X", "fromNode": {"label": "x"}}])).unwrap();
    store.desired.source = template("web:$(X)");
    store.create();

    store.nodes.insert("c".into(), labelled("2"));
    assert!(
        matches!(store.assess().next, Next::Create(revision) if revision.distinct_nodes == ["a", "c"])
    );
    store.create();
    store.nodes.remove("a");
    assert!(matches!(store.assess().next, Next::None));
    store.nodes.insert("b".into(), labelled("3"));
    assert_eq!(store.create().0, 4);

    store.desired.source = template("$(X)");
    store.nodes.insert("b".into(), labelled(""));
    assert!(store.refusal().starts_with(
        "InvalidTemplate: with the values of b, spec.template.spec.containers[0].image"
    ));
}
