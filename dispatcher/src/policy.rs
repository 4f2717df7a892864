//! When to try again. A delay depends only on the attempt's number, so it survives a restart.

use std::time::Duration;

use leat_event::http::Format;

/// Whether a failed attempt is worth repeating.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retryability {
    /// A retry may work, though not before the delay that the target asked for, if any.
    Retry(Option<Duration>),
    /// The target did not answer at all, and a retry may work.
    Unreachable,
    Permanent,
    /// The event has gone round a loop, so it must not enter another channel either.
    Loop,
}

const HOUR: Duration = Duration::from_secs(3600);
const MAX_JITTER: f64 = 0.1;

/// Knative's DeliverySpec with every default filled in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Policy {
    /// The number of attempts after the first.
    pub retry: u32,
    pub backoff_policy: BackoffPolicy,
    pub backoff_delay: Duration,
    pub backoff_max: Duration,
    /// The timeout applies to each attempt separately.
    pub timeout: Duration,
    /// The longest `Retry-After` to honour; zero ignores the header.
    pub retry_after_max: Duration,
    pub format: Format,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackoffPolicy {
    Linear,
    Exponential,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            retry: 10,
            backoff_policy: BackoffPolicy::Exponential,
            backoff_delay: Duration::from_millis(200),
            backoff_max: HOUR,
            timeout: Duration::from_secs(600),
            retry_after_max: HOUR,
            format: Format::Binary,
        }
    }
}

impl Policy {
    /// How long to wait after `attempts` failed attempts; `None` if there is to be no other.
    ///
    /// `chance`, from 0 to 1, sets the jitter, which only ever lengthens a delay.
    pub(crate) fn delay(
        &self,
        attempts: u32,
        retryability: Retryability,
        chance: f64,
    ) -> Option<Duration> {
        let asked = match retryability {
            Retryability::Retry(asked) => asked,
            Retryability::Unreachable => None,
            Retryability::Permanent | Retryability::Loop => return None,
        };
        if attempts > self.retry {
            return None;
        }
        let factor = match self.backoff_policy {
            BackoffPolicy::Linear => attempts,
            BackoffPolicy::Exponential => 2_u32.saturating_pow(attempts.saturating_sub(1)),
        };
        let plain = self.backoff_delay.saturating_mul(factor);
        let backoff =
            plain.saturating_add(plain.mul_f64(chance * MAX_JITTER)).min(self.backoff_max);
        Some(backoff.max(asked.unwrap_or_default().min(self.retry_after_max)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn millis(policy: &Policy, asked: Option<u64>) -> Vec<u128> {
        let retryability = Retryability::Retry(asked.map(Duration::from_millis));
        (1..)
            .map_while(|n| policy.delay(n, retryability, 0.0))
            .map(|delay| delay.as_millis())
            .collect()
    }

    #[test]
    fn delays_follow_the_policy_its_cap_and_retry_after() {
        let policy = Policy { retry: 4, ..Policy::default() };
        assert_eq!(millis(&policy, None), [200, 400, 800, 1600]);
        assert_eq!(millis(&policy, Some(700)), [700, 700, 800, 1600]);
        let linear = Policy { backoff_policy: BackoffPolicy::Linear, ..policy.clone() };
        assert_eq!(millis(&linear, None), [200, 400, 600, 800]);
        let capped = Policy { backoff_max: Duration::from_millis(500), ..policy.clone() };
        assert_eq!(millis(&capped, None), [200, 400, 500, 500]);
        let deaf = Policy { retry_after_max: Duration::ZERO, ..policy };
        assert_eq!(millis(&deaf, Some(9000)), [200, 400, 800, 1600]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn jitter_stays_within_a_tenth_and_under_the_cap(
            attempts in prop_oneof![1..20_u32, 1..u32::MAX],
            nanos in prop_oneof![0..1_000_000_000_u64, any::<u64>()],
            chance in 0.0..1.0,
        ) {
            let backoff_delay = Duration::from_nanos(nanos);
            let policy = Policy { retry: u32::MAX, backoff_delay, ..Policy::default() };
            let delay = |chance| policy.delay(attempts, Retryability::Retry(None), chance).unwrap();
            prop_assert!(delay(0.0) <= delay(chance));
            prop_assert!(delay(chance) <= HOUR.min(delay(0.0).mul_f64(1.101)));
        }
    }
}
