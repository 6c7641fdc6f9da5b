//! Waits for a lease, and follows the configuration meanwhile.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use clsteer::config::Rules;
use clsteer::plan::job;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Outlook;
use crate::job::lease::{self, Choice, Lease, Leases, Nesting, Place};
use crate::render::{leases, output, warnings};
use crate::survey::Listing;

/// A lease ends a moment after its job. Where that may be all that is in the way, even `--no-wait`
/// waits so long, and a job can follow the one before it.
const MOMENT: Duration = Duration::from_millis(250);

/// If the rules change, `outlook` becomes what `look` makes of the new ones.
pub fn for_lease(
    context: &Context,
    count: usize,
    patience: Duration,
    outlook: &mut Outlook,
    look: impl Fn(Rules) -> Result<Outlook>,
) -> Result<Lease> {
    let mut choices = first_choices(&outlook.listing(), count)?;
    let nesting = Nesting::current(&context.variables);
    if nesting.is_outdated {
        output::warn(
            "CLSTEER_LEASE and CLSTEER_ONLY are left from a lease that has ended; unset them to \
             choose among all GPUs",
        );
    }
    let mut place = Place::new(count, nesting, &context.variables)?;
    let (start, mut config_files) = (Instant::now(), context.config_files.clone());
    let mut has_told = false;
    loop {
        let now = context.read_config_files();
        if now != config_files {
            (config_files, choices) = (now, Vec::new());
            let rules = context.read_rules();
            match Failure::on_problems(&rules.problems) {
                Ok(()) => {
                    *outlook = look(rules)?;
                    choices = lease::for_lease(&outlook.listing()).0;
                }
                Err(failure) => output::warn(format!("{}; waiting for a fix", failure.lines[0])),
            }
            has_told = false;
        }
        if let Some(lease) = place.try_take(&choices)? {
            return Ok(lease);
        }
        let is_in_vain = start.elapsed() >= patience && place.is_shut_out(&choices);
        let left = patience.max(MOMENT).checked_sub(start.elapsed());
        let Some(left) = left.filter(|_| !is_in_vain) else {
            return Err(busy(count, place.count_free(&choices), choices.len()));
        };
        if !has_told && !patience.is_zero() {
            output::tell(format!("waiting for {count} of {} GPUs", choices.len()));
            if stderr().is_terminal() {
                tell_who_is_ahead(context, &outlook.listing(), &choices);
            }
            has_told = true;
        }
        place.wait(left);
    }
}

fn busy(count: usize, free: usize, all: usize) -> Failure {
    let state = if free >= count {
        format!("{free} of {all} GPUs are free, but kept for jobs that came earlier")
    } else {
        format!("{free} of {all} GPUs are free, and this job needs {count}")
    };
    let message = format!("{state}; `clsteer list` shows who has them, and who waits");
    Failure::with_status(Failure::BUSY, message)
}

/// Fails if the machine could never give that many.
fn first_choices(listing: &Listing, count: usize) -> Result<Vec<Choice>> {
    let (choices, reasons) = lease::for_lease(listing);
    if count == 0 || count > choices.len() {
        let mut cause = format!(
            "cannot lease {count} of the {} visible GPUs that have a known address or UUID",
            choices.len()
        );
        for reason in reasons {
            cause += &format!("; {reason}");
        }
        if let Some(grant) = &listing.view.grant {
            cause += &format!("; this job's grant is {grant}");
        }
        return Err(warnings::before_failing(listing, Failure::new(cause)));
    }
    // Under a device cgroup, the GPUs that we can open are the job's own.
    let is_confined = listing.view.gpus.iter().any(|gpu| !gpu.is_ours());
    let is_in_job = job::id(&listing.survey.machine.environment).is_some();
    if is_in_job && listing.view.grant.is_none() && !is_confined {
        output::warn(
            "this job was granted no GPU, so the scheduler may give the leased one to another job; \
             ask it for one, as with --gres=gpu:1",
        );
    }
    Ok(choices)
}

fn tell_who_is_ahead(context: &Context, listing: &Listing, choices: &[Choice]) {
    const MOST_SHOWN: usize = 8;
    let Leases { holders, waiters } = Leases::read(listing, &context.variables);
    let is_wanted = |key: &String| choices.iter().any(|choice| choice.unit.key == *key);
    let mut holder_by_address = BTreeMap::new();
    for facts in listing.numbered() {
        let holder = facts.index.and_then(|index| holders.get(&index));
        holder_by_address.extend(facts.address.map(|address| address.to_string()).zip(holder));
    }
    holder_by_address.retain(|address, _| is_wanted(address));
    let line = |(address, holder)| format!("{address} is {}", leases::holder(holder));
    let mut lines: Vec<String> = holder_by_address.into_iter().map(line).collect();
    lines.truncate(MOST_SHOWN);
    // We are one of them.
    let rivals = waiters.iter().filter(|waiter| waiter.gpus.iter().any(is_wanted)).count();
    if rivals > 1 {
        lines.push(format!("other jobs that wait for them: {}", rivals - 1));
    }
    lines.iter().for_each(|line| output::tell(format!("  {line}")));
}
