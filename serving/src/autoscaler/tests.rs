use std::time::Duration;

use super::*;

fn usual() -> Scaling {
    Scaling {
        target: 7.0,
        window: 60,
        panic_window: 6,
        panic_threshold: 2.0,
        up_rate: 1000.0,
        down_rate: 2.0,
        min: 0,
        max: usize::MAX,
        ..Scaling::fixed(1)
    }
}

/// Runs the autoscaler through periods of `(seconds, concurrency)`, with instances that are ready
/// at once. Returns the second and the new count of each change.
fn changes(scaling: &Scaling, is_routed: bool, periods: &[(u64, f64)]) -> Vec<(u64, usize)> {
    let (mut autoscaler, mut current, mut changes) = (Autoscaler::default(), 1, Vec::new());
    let loads =
        periods.iter().flat_map(|&(seconds, load)| std::iter::repeat_n(load, seconds as usize));
    for (second, concurrency) in (1..).zip(loads) {
        let load = Load { concurrency, requests: concurrency * 10.0 };
        let next =
            autoscaler.observe(load, scaling, Situation { current, ready: current, is_routed });
        changes.extend((next != current).then_some((second, next)));
        current = next;
    }
    changes
}

#[test]
fn a_mild_rise_follows_the_stable_window() {
    // The average passes 7 once a quarter of the window has seen 10.
    assert_eq!(changes(&usual(), true, &[(60, 5.0), (60, 7.0), (60, 10.0)]), [(122, 2)]);
    let calm = Scaling { panic_threshold: 10.0, ..usual() };
    assert_eq!(changes(&calm, true, &[(60, 6.0), (60, 10.0)]), [(76, 2)]);
}

#[test]
fn a_burst_panics_and_nothing_shrinks_for_a_window() {
    let seen = changes(&usual(), true, &[(60, 1.0), (10, 70.0), (200, 1.0)]);
    assert_eq!(seen, [(62, 4), (64, 7), (66, 10), (124, 5), (126, 2), (128, 1)]);
}

#[test]
fn one_idle_window_ends_at_zero_whatever_came_before() {
    // Halving alone would take until the 78th second.
    let seen = changes(&usual(), true, &[(10, 700.0), (100, 0.0)]);
    assert_eq!(seen, [(2, 100), (64, 50), (66, 25), (68, 12), (70, 0)]);
    assert_eq!(changes(&usual(), true, &[(100, 0.0)]), [(60, 0)]);
}

#[test]
fn bounds_delays_and_floors_hold() {
    let periods = [(10, 70.0), (400, 0.0)];
    let last = |scaling: Scaling, is_routed| changes(&scaling, is_routed, &periods).pop();
    assert_eq!(
        changes(&Scaling { min: 2, max: 4, ..usual() }, true, &periods),
        [(1, 2), (2, 4), (70, 2)]
    );
    assert_eq!(last(Scaling { min: 2, down_delay: 99, ..usual() }, false), Some((70, 0)));
    assert_eq!(last(Scaling { down_delay: 100, ..usual() }, true), Some((170, 0)));
    assert_eq!(last(Scaling { last_instance_stays: Some(300), ..usual() }, true), Some((310, 0)));
    assert_eq!(last(Scaling { last_instance_stays: None, ..usual() }, true).unwrap().1, 1);
    assert_eq!(changes(&Scaling { activation: 3, ..usual() }, true, &[(10, 0.1)]), [(2, 3)]);
    assert_eq!(
        changes(&Scaling { up_rate: 2.0, ..usual() }, true, &[(6, 56.0)]),
        [(2, 2), (4, 4), (6, 8)]
    );
    assert_eq!(changes(&Scaling { metric: Metric::Rps, ..usual() }, true, &[(10, 2.0)]), [(2, 3)]);
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_weighted_by_time() {
    let mut meter = Meter::new();
    meter.arrive();
    meter.arrive();
    tokio::time::sleep(Duration::from_millis(250)).await;
    meter.leave();
    tokio::time::sleep(Duration::from_millis(750)).await;
    assert_eq!(meter.sample(), Load { concurrency: 1.25, requests: 2.0 });
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(meter.sample(), Load { concurrency: 1.0, requests: 0.0 });
}
