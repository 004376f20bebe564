//! When to try again, and how long to wait first. The numbers are those of Python's client.

use std::thread;
use std::time::Duration;

use crate::failure::Failure;

const MAX_RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// The Hub counts requests over five minutes. A server that asks for a longer wait than that is not waited for.
const MAX_REQUESTED_WAIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Retries {
    used: u32,
}

impl Retries {
    pub fn run<T>(mut self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait_after(failure)?,
            }
        }
    }

    /// Sleeps until the next try is due, or hands the failure back if there is to be none.
    pub fn wait_after(&mut self, failure: Failure) -> Result<(), Failure> {
        let Some(wait) = self.next_wait(&failure) else { return Err(failure) };
        tracing::debug!("trying the Hub again in {wait:?}: {failure}");
        thread::sleep(wait);
        Ok(())
    }

    fn next_wait(&mut self, failure: &Failure) -> Option<Duration> {
        let wait = match failure {
            _ if self.used == MAX_RETRIES => return None,
            Failure::Connection(_) => FIRST_WAIT,
            Failure::Status(status) if failure.is_busy() => {
                status.retry_after.unwrap_or(MAX_BACKOFF.min(FIRST_WAIT * 2_u32.pow(self.used)))
            }
            _ => return None,
        };
        self.used += 1;
        (wait <= MAX_REQUESTED_WAIT).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::failure::Status;

    fn waits(failure: Failure) -> Vec<u64> {
        let mut retries = Retries::default();
        std::iter::from_fn(|| retries.next_wait(&failure)).map(|wait| wait.as_secs()).collect()
    }

    fn status(code: u16, retry_after: Option<u64>) -> Failure {
        Failure::Status(Status { code, name: None, message: None, retry_after: retry_after.map(Duration::from_secs) })
    }

    #[test]
    fn only_passing_failures_are_tried_again() {
        assert_eq!(waits(Failure::Connection("reset".into())), [1; 5]);
        assert_eq!(waits(status(503, None)), [1, 2, 4, 8, 8]);
        assert_eq!(waits(status(429, Some(30))), [30; 5]);
        for failure in [status(429, Some(u64::MAX)), status(404, None), Failure::Permanent("certificate".into())] {
            assert!(waits(failure).is_empty());
        }
    }
}
