//! What the controller and the installer must agree on.
#![allow(clippy::unwrap_used)]

use installer_api::manifest::Input;
use installer_api::protocol::{Attempt, InputChange, InstallRequest, Names, NotWanted};
use installer_api::resource::{NodeStatus, Status};
use kube::core::ObjectMeta;
use serde_json::{Value, json};

fn request() -> Value {
    let id = json!({"revisionUid": "r", "attempt": 0});
    let peers = json!({"addresses": [], "unknown": [], "maxDown": 0});
    let request = json!({"id": id, "mode": {"restore": {"cause": "$(HOME)"}}, "onFailure": "Auto", "peers": peers, "overwrite": false, "adopted": []});
    json!({"version": 2, "request": request})
}

#[test]
fn a_request_reads_back_and_gives_the_kubelet_nothing_to_expand() {
    let request: InstallRequest = request().to_string().parse().unwrap();
    assert!(!request.encode().contains('$'));
    assert_eq!(request.encode().parse::<InstallRequest>().unwrap(), request);
}

#[test]
fn a_request_that_is_not_fully_understood_is_refused() {
    for (pointer, field, value, cause) in [
        ("", "version", json!(3), "it has version 3"),
        (
            "/request",
            "needsQuorum",
            json!(true),
            "unknown field `needsQuorum`",
        ),
        ("/request/peers", "tls", json!(true), "unknown field `tls`"),
        (
            "/request",
            "mode",
            json!("drain"),
            "unknown variant `drain`",
        ),
    ] {
        let mut request = request();
        request.pointer_mut(pointer).unwrap()[field] = value;
        let error = request
            .to_string()
            .parse::<InstallRequest>()
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(cause)
                && error.ends_with("run the same release as controller and installer"),
            "{error}"
        );
    }
}

#[test]
fn an_installer_is_wanted_while_its_pod_is_the_nodes_latest() {
    let names = Names::of_set("web");
    let pod = |name: &str, uid: &str| ObjectMeta {
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectMeta::default()
    };
    let attempt = Attempt {
        names: &names,
        node: "a",
        revision: 7,
        pod_name: Some("web-installer-7-a"),
        pod_uid: Some("own"),
    };
    let own = pod("web-installer-7-a", "own");
    assert_eq!(
        attempt.check_pods(&[
            pod("web-installer-6-retry-9-a", "x"),
            own.clone(),
            pod("db-installer-8-a", "y")
        ]),
        Ok(())
    );
    for later in ["web-installer-7-retry-1-a", "web-installer-10-a"] {
        assert!(matches!(
            attempt.check_pods(&[own.clone(), pod(later, "x")]),
            Err(NotWanted::Superseded { .. })
        ));
    }
    let terminating = ObjectMeta {
        deletion_timestamp: serde_json::from_value(json!("2027-01-01T00:00:00Z")).unwrap(),
        ..own
    };
    for pods in [
        vec![],
        vec![pod("web-installer-7-a", "successor")],
        vec![terminating],
    ] {
        assert!(matches!(
            attempt.check_pods(&pods),
            Err(NotWanted::PodDeleted { .. })
        ));
    }
    let by_hand = Attempt {
        pod_name: None,
        pod_uid: None,
        ..attempt
    };
    assert_eq!(
        by_hand.check_pods(&[pod("web-installer-7-retry-5-a", "x")]),
        Ok(())
    );
}

#[test]
fn an_installer_is_wanted_while_the_status_targets_its_attempt() {
    let names = Names::default();
    let attempt = Attempt {
        names: &names,
        node: "a",
        revision: 7,
        pod_name: None,
        pod_uid: None,
    };
    let is_wanted = |entry: Value| {
        let entry: NodeStatus = serde_json::from_value(entry).unwrap();
        attempt
            .check_status(
                1,
                &Status {
                    node_statuses: vec![entry],
                    ..Status::default()
                },
            )
            .is_ok()
    };
    assert!(is_wanted(
        json!({"nodeName": "a", "targetRevision": 7, "lastFailedRevision": 7, "lastFailedCount": 1})
    ));
    assert!(!is_wanted(json!({"nodeName": "a", "targetRevision": 7})));
    assert!(!is_wanted(
        json!({"nodeName": "a", "lastFailedRevision": 7, "lastFailedCount": 1})
    ));
    assert!(!is_wanted(
        json!({"nodeName": "b", "targetRevision": 7, "lastFailedRevision": 7, "lastFailedCount": 1})
    ));
}

#[test]
fn a_revisions_reason_reads_back() {
    let change = InputChange {
        input: Input::secret("tls").optional(),
        is_new: true,
    };
    assert_eq!(change.to_string(), "optional secret/tls has been created");
    assert_eq!(change.to_string().parse(), Ok(change));
    assert!("pinned to revision 3".parse::<InputChange>().is_err());
}
