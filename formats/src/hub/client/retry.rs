//! When a request is sent again.

use std::time::{Duration, Instant};

use super::{CONNECT_TIMEOUT, Client, Failure};

/// Tries in a row of a request that gets no answer, where the machine may well have no network.
const QUICK_TRIES: u32 = 3;
const TRIES: u32 = 8;
/// The pause doubles this many times.
const DOUBLINGS: u32 = 5;
/// Twice the hub's window for counting requests. A longer wait is for the user to decide on.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// A busy hub is waited for, but not a silent one.
    WhileBusy,
    /// The hub has answered before, so any fault may pass.
    Full,
}

impl Client {
    pub(super) fn with_retries<T>(
        &self,
        patience: Patience,
        request: impl Fn() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (mut failures, start) = (0, Instant::now());
        loop {
            let failure = match request() {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            failures += 1;
            let may_be_offline = patience == Patience::WhileBusy && matches!(failure, Failure::Unreachable(_));
            if (may_be_offline && (failures >= QUICK_TRIES || start.elapsed() > CONNECT_TIMEOUT))
                || !self.pause(&failure, failures)
            {
                return Err(failure);
            }
        }
    }

    /// Sleeps until the next try is due, after this many `failures` in a row. False if none is.
    pub(super) fn pause(&self, failure: &Failure, failures: u32) -> bool {
        let pause = pause_after(failure, failures, self.first_pause);
        pause.map(std::thread::sleep).is_some()
    }
}

fn pause_after(failure: &Failure, failures: u32, first_pause: Duration) -> Option<Duration> {
    match failure {
        _ if failures >= TRIES => None,
        // The hub rounds to seconds.
        Failure::Busy { wait: Some(wait), .. } => (*wait <= LONGEST_WAIT).then(|| *wait + first_pause),
        Failure::Busy { .. } | Failure::Unreachable(_) => Some(first_pause * (1 << DOUBLINGS.min(failures - 1))),
        _ => None,
    }
}

/// How long the hub asks a client to wait, given its `RateLimit`, such as `"api";r=0;t=55`, and its `Retry-After`.
pub fn asked_wait(rate_limit: Option<&str>, retry_after: Option<&str>) -> Option<Duration> {
    let until_reset = |policy: &str| {
        let number = |key| policy.replace(' ', "").split(';').find_map(|it| it.strip_prefix(key)?.parse::<u64>().ok());
        // Every response has this header, so it is the reason only if no request remains.
        number("t=").filter(|_| number("r=") == Some(0))
    };
    let reset = rate_limit.and_then(|policies| policies.split(',').filter_map(until_reset).max());
    reset.or_else(|| retry_after?.trim().parse().ok()).map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hub_sets_the_wait_or_else_it_doubles() {
        let pauses = |rate_limit, retry_after| {
            let failure = Failure::Busy { reason: String::new(), wait: asked_wait(rate_limit, retry_after) };
            Vec::from_iter((1..).map_while(|n| pause_after(&failure, n, Duration::from_secs(1))).map(|it| it.as_secs()))
        };
        assert_eq!(pauses(None, None), [1, 2, 4, 8, 16, 32, 32]);
        assert_eq!(pauses(Some(r#""api"; r=0; t=55"#), Some("3")), [56; 7]);
        assert_eq!(pauses(Some(r#""api";r=9;t=55"#), Some("3")), [4; 7]);
        assert_eq!(pauses(None, Some("Wed, 21 Oct 2015 07:28:00 GMT"))[..2], [1, 2]);
        assert_eq!(pauses(None, Some("86400")), [0; 0]);
    }
}
