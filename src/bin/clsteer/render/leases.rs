//! Holders and waiters as text.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::job::lease::{Holder, Waiter};

pub fn holder(holder: &Holder) -> String {
    let verb = if holder.is_hidden { "held" } else { "leased" };
    format!("{verb} by {holder}{}", since(holder))
}

pub fn waiter(Waiter { job, count, gpus }: &Waiter) -> String {
    const MOST_SHOWN: usize = 4;
    let wanted = match gpus.len() {
        0 => "more GPUs than its rules leave".into(),
        1..=MOST_SHOWN => format!("{count} of {}", gpus.join(", ")),
        all => format!("{count} of {all} GPUs"),
    };
    format!("{job} waits for {wanted}{}", since(job))
}

/// In local time. Empty if it is unknown.
fn since(job: &Holder) -> String {
    let seconds = job.since.and_then(|seconds| seconds.try_into().ok());
    let Some(Ok(time)) = seconds.map(Timestamp::from_second) else { return String::new() };
    time.to_zoned(TimeZone::system()).strftime(", since %F %T").to_string()
}
