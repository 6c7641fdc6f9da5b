//! Holders and waiters as text.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::job::lease::{Holder, Waiter};

pub fn holder(holder: &Holder) -> String {
    format!("leased by {holder}{}", since(holder))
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

/// In local time.
fn since(job: &Holder) -> String {
    let time = Timestamp::from_second(job.since.into()).unwrap_or_default();
    time.to_zoned(TimeZone::system()).strftime(", since %F %T").to_string()
}
