//! library-go's failure injection, for testing what happens when installers fail.

use serde_json::{Value, json};

/// Makes the installer `pod` fail as often as `installerErrorInjection` asks. A malformed value is ignored.
pub fn inject_faults(settings: Option<&Value>, pod: &mut Value) {
    let is_drawn = |key: &str| {
        let chance = settings.and_then(|settings| settings[key].as_f64());
        chance.is_some_and(|chance| chance <= 1.0 && fastrand::f64() < chance)
    };
    let container = &mut pod["spec"]["containers"][0];
    // The image has no `false`. The container then fails to start, which serves as well.
    if is_drawn("failPropability") {
        container["command"] = json!(["false"]);
    }
    if is_drawn("oomPropability") {
        container["resources"] =
            json!({ "requests": { "memory": "2M" }, "limits": { "memory": "2M" } });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_is_drawn_by_its_own_chance_and_nonsense_is_ignored() {
        let spoiled = |settings: Value| {
            let mut pod = json!({"spec": {"containers": [{}]}});
            inject_faults(Some(&settings), &mut pod);
            ["command", "resources"].map(|field| !pod["spec"]["containers"][0][field].is_null())
        };
        assert_eq!(
            spoiled(json!({"failPropability": 1, "oomPropability": 0})),
            [true, false]
        );
        assert_eq!(spoiled(json!({"oomPropability": 1.0})), [false, true]);
        assert_eq!(
            spoiled(json!({"failPropability": "1", "oomPropability": 7})),
            [false, false]
        );
    }
}
