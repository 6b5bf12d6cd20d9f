//! The rules of the delay, as examples and as seeded properties.

use std::time::Duration;

use backoff::backoff::Backoff;
use backoff_core::{Failures, Policy, PolicyError, Verdict};
use chrono::{DateTime, TimeDelta, Utc};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const NOW: DateTime<Utc> = DateTime::UNIX_EPOCH;
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn the_default_starts_at_15_s_and_is_capped_from_the_11th_failure() {
    let seconds = |failures| Policy::default().delay(failures).as_secs_f64();
    assert_eq!([0, 1, 2, 3].map(seconds), [0.0, 15.0, 22.5, 33.75]);
    assert!(seconds(10) < 600.0);
    assert_eq!([11, 51, u32::MAX].map(seconds), [600.0; 3]);
}

#[test]
fn a_fallback_waits_20_minutes_and_at_most_two_hours() {
    assert_eq!(
        [1, 2, 3, 4, 24].map(|count| Policy::FALLBACK.delay(count).as_secs() / 60),
        [20, 40, 80, 120, 120]
    );
}

#[test]
fn a_new_revision_starts_at_once_and_counts_from_zero() {
    let failures = Failures::record(
        Some(Failures {
            revision: 4,
            count: 29,
            last_at: NOW,
        }),
        4,
        NOW,
    );
    assert_eq!(failures.count, 30);
    assert_eq!(
        failures.verdict(&Policy::INSTALLER, 4, NOW),
        Verdict::At(NOW + TimeDelta::minutes(10))
    );
    assert_eq!(
        failures.verdict(&Policy::INSTALLER, 4, NOW + TimeDelta::minutes(10)),
        Verdict::Now
    );
    assert_eq!(failures.verdict(&Policy::INSTALLER, 5, NOW), Verdict::Now);
    assert_eq!(Failures::record(Some(failures), 5, NOW).count, 1);
}

#[test]
fn the_backoff_trait_follows_the_policy_and_resets() {
    let mut delays = Policy::INSTALLER.delays();
    assert_eq!(delays.next_backoff(), Some(15 * SECOND));
    assert_eq!(
        std::iter::from_fn(|| delays.next_backoff()).nth(1000),
        Some(600 * SECOND)
    );
    delays.reset();
    assert_eq!(delays.next_backoff(), Some(15 * SECOND));
}

#[test]
fn nonsense_policies_are_refused() {
    assert_eq!(
        Policy::new(Duration::ZERO, 2.0, SECOND),
        Err(PolicyError::ZeroInitial)
    );
    assert_eq!(
        Policy::new(2 * SECOND, 2.0, SECOND),
        Err(PolicyError::MaxBelowInitial)
    );
    for factor in [0.99, 0.0, -2.0, f64::NAN, f64::INFINITY] {
        assert!(
            matches!(
                Policy::new(SECOND, factor, SECOND),
                Err(PolicyError::Factor(_))
            ),
            "{factor}"
        );
    }
    let mut stored = serde_json::to_value(Policy::INSTALLER).unwrap();
    assert_eq!(
        serde_json::from_value::<Policy>(stored.clone()).unwrap(),
        Policy::INSTALLER
    );
    stored["factor"] = 0.5.into();
    assert!(serde_json::from_value::<Policy>(stored).is_err());
}

fn policies() -> impl Strategy<Value = Policy> {
    let max = prop_oneof![
        (0..10_000_000u64).prop_map(Duration::from_millis),
        Just(Duration::MAX)
    ];
    (
        1..100_000u64,
        prop_oneof![Just(1.0), 1.0..4.0, Just(f64::MAX)],
        max,
    )
        .prop_filter_map("cap below the start", |(initial, factor, max)| {
            Policy::new(Duration::from_millis(initial), factor, max).ok()
        })
}

fn counts() -> impl Strategy<Value = u32> {
    prop_oneof![0..100u32, any::<u32>(), Just(u32::MAX)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn the_delay_never_shrinks_or_passes_the_cap(policy in policies(), count in counts()) {
        prop_assert!(policy.delay(count) <= policy.delay(count.saturating_add(1)));
        prop_assert!(policy.delay(count) <= policy.max());
        prop_assert_eq!(policy.delay(count).is_zero(), count == 0);
    }

    #[test]
    fn the_real_wait_is_within_the_cap_whenever_the_failure_is_stamped(
        policy in policies(),
        count in counts(),
        offset in prop_oneof![-20_000..20_000i64, -8_000_000_000_000..8_000_000_000_000i64],
    ) {
        let failures = Failures { revision: 1, count, last_at: NOW + TimeDelta::seconds(offset) };
        if let Verdict::At(due) = failures.verdict(&policy, 1, NOW) {
            prop_assert!(due > NOW && (due - NOW).to_std().unwrap() <= policy.max());
            prop_assert_eq!(failures.verdict(&policy, 1, due), Verdict::Now);
        }
    }

    #[test]
    fn a_fresh_failure_always_waits(policy in policies(), count in counts()) {
        let failures = Failures::record(Some(Failures { revision: 1, count, last_at: NOW }), 1, NOW);
        prop_assert_ne!(failures.verdict(&policy, 1, NOW), Verdict::Now);
    }
}
