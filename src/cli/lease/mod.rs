//! Leases, which keep jobs from sharing a GPU.
//!
//! [`acquire`] finds the GPUs that a job may have ([`choice`]), and waits its turn for them
//! ([`queue`]). A lease is a lock on some bytes of one file ([`lock_file`]), so there is no daemon
//! and no state to clean up. Two processes hold it until the job has ended ([`keeper`]).

pub mod choice;
pub mod directory;
pub mod holders;
pub mod keeper;
pub mod lock_file;
mod queue;

use std::collections::BTreeMap;
use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use crate::config::Rules;
use crate::policy::env;

use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::list;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::output;
use choice::Choice;
use holders::Leases;
pub use queue::Lease;
use queue::{Nesting, QueueEntry};

/// How long even `--no-wait` waits for a lease whose job may have just ended. A lease ends a moment
/// after its job, and the next job must be able to follow at once.
const MIN_TIMEOUT: Duration = Duration::from_millis(250);

/// Takes a lease on `count` GPUs, and waits at most `timeout` for them.
///
/// If a config file changes meanwhile, `resolved` is replaced by what `resolve` makes of the new
/// rules.
pub fn acquire(
    context: &Context,
    count: usize,
    timeout: Duration,
    resolved: &mut Resolved,
    resolve: impl Fn(&Rules) -> Result<Resolved>,
) -> Result<Lease> {
    let mut choices = initial_choices(resolved, count)?;
    let nesting = Nesting::current(&context.env);
    if nesting.has_ended_lease {
        output::warn(
            "CLSTEER_LEASE and CLSTEER_ONLY are left over from a lease that has ended; unset them to \
             choose among all GPUs",
        );
    }
    let mut entry = QueueEntry::new(count, nesting, &context.env)?;
    let (start, mut config_files) = (Instant::now(), context.config_files.clone());
    let mut has_told = false;
    loop {
        let now = context.read_config_files();
        if now != config_files {
            (config_files, choices) = (now, Vec::new());
            let rules = context.read_rules();
            match Failure::on_problems(&rules.problems) {
                Ok(()) => {
                    *resolved = resolve(&rules)?;
                    choices = choice::leasable(resolved).0;
                }
                Err(failure) => output::warn(format!("{}; waiting for a fix", failure.lines[0])),
            }
            has_told = false;
        }
        if let Some(lease) = entry.try_take(&choices)? {
            return Ok(lease);
        }
        let is_hopeless = start.elapsed() >= timeout && entry.is_blocked_by_running_jobs(&choices);
        let left = timeout.max(MIN_TIMEOUT).checked_sub(start.elapsed());
        let Some(left) = left.filter(|_| !is_hopeless) else {
            return Err(busy(count, entry.count_free(&choices), choices.len()));
        };
        if !has_told && !timeout.is_zero() {
            output::tell(format!("waiting for {count} of {} GPUs", choices.len()));
            if stderr().is_terminal() {
                report_jobs_ahead(context, resolved, &choices);
            }
            has_told = true;
        }
        entry.wait(left);
    }
}

/// The failure when the timeout has passed.
fn busy(count: usize, free: usize, all: usize) -> Failure {
    let state = if free >= count {
        format!("{free} of {all} GPUs are free, but reserved for jobs earlier in the queue")
    } else {
        format!("{free} of {all} GPUs are free, and this job needs {count}")
    };
    let message = format!("{state}; `clsteer list` shows who has them, and who waits");
    Failure::with_status(Failure::BUSY, message)
}

/// The choices under the rules that the job starts with. Fails if there are fewer than `count`, as
/// no wait would help.
fn initial_choices(resolved: &Resolved, count: usize) -> Result<Vec<Choice>> {
    let (choices, reasons) = choice::leasable(resolved);
    if count == 0 || count > choices.len() {
        let mut cause = format!(
            "cannot lease {count} of the {} visible GPUs that have a known address or UUID",
            choices.len()
        );
        for reason in reasons {
            cause += &format!("; {reason}");
        }
        if let Some(allocation) = &resolved.view.allocation {
            cause += &format!("; this job's allocation is {allocation}");
        }
        return Err(list::before_failing(resolved, Failure::new(cause)));
    }
    // Under a device cgroup, the GPUs that we can open are the job's own.
    let is_confined = resolved.view.gpus.iter().any(|gpu| !gpu.is_available());
    let is_in_job = env::job_id(&resolved.scan.machine.environment).is_some();
    if is_in_job && resolved.view.allocation.is_none() && !is_confined {
        output::warn(
            "this job has no GPU allocated, so the scheduler may give the leased one to another \
             job; request one, as with --gres=gpu:1",
        );
    }
    Ok(choices)
}

/// Says who holds the GPUs that we wait for, and how many others wait for them.
fn report_jobs_ahead(context: &Context, resolved: &Resolved, choices: &[Choice]) {
    const MAX_SHOWN: usize = 8;
    let Leases { holders, waiters } = Leases::read(resolved, &context.env);
    let is_wanted = |key: &String| choices.iter().any(|choice| choice.unit.key == *key);
    let mut holder_by_address = BTreeMap::new();
    for properties in resolved.numbered() {
        let holder = properties.index.and_then(|index| holders.get(&index));
        holder_by_address.extend(properties.address.map(|address| address.to_string()).zip(holder));
    }
    holder_by_address.retain(|address, _| is_wanted(address));
    let line = |(address, holder)| format!("{address} is {}", holders::holder(holder));
    let mut lines: Vec<String> = holder_by_address.into_iter().map(line).collect();
    lines.truncate(MAX_SHOWN);
    // We are one of them.
    let competing = waiters.iter().filter(|waiter| waiter.gpus.iter().any(is_wanted)).count();
    if competing > 1 {
        lines.push(format!("other jobs that wait for them: {}", competing - 1));
    }
    lines.iter().for_each(|line| output::tell(format!("  {line}")));
}
