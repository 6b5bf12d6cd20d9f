//! Delays between failed API calls. This is the one module here that uses the `backoff` crate.

use std::time::Duration;

use backoff::backoff::Backoff;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};

use super::{Api, ApiError};

/// Growing delays with jitter, from 0.1 s. They never run out.
#[derive(Debug)]
pub struct Retry(ExponentialBackoff);

impl Retry {
    /// Delays that grow to about `max`.
    pub fn up_to(max: Duration) -> Self {
        Self(
            ExponentialBackoffBuilder::new()
                .with_initial_interval(Duration::from_millis(100))
                .with_multiplier(2.0)
                .with_randomization_factor(0.2)
                .with_max_interval(max)
                .with_max_elapsed_time(None)
                .build(),
        )
    }

    /// The delay after one more failure.
    pub fn delay(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(self.0.max_interval)
    }

    /// Starts again from the shortest delay.
    pub fn reset(&mut self) {
        self.0.reset();
    }
}

/// Repeats a read until it gets a real answer. The caller bounds the total time.
///
/// Early tries are abandoned early, since a stalled connection is far likelier than a slow server.
pub async fn until_answered<T, Read>(api: &Api, read: impl Fn(Api) -> Read) -> Result<T, ApiError>
where
    Read: Future<Output = Result<T, ApiError>>,
{
    let mut retry = Retry::up_to(Duration::from_secs(2));
    let mut tries = 0;
    loop {
        tries += 1;
        match read(api.with_timeout(Duration::from_secs(2) * tries.min(10))).await {
            // A role that was bound a moment ago may not have reached the authorizer yet.
            Err(error) if error.is_transient() || (error.is_forbidden() && tries <= 3) => {
                tracing::warn!("trying again after {error}");
                tokio::time::sleep(retry.delay()).await;
            }
            answer => return answer,
        }
    }
}
