//! `clsteer run`

mod waiting;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use clsteer::host::text::quoted;

use crate::arguments::ShareFlags;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{self, Environment, Prospect, other_apis};
use crate::lease;
use crate::listing::Listing;
use crate::render::warnings;
use crate::system::signals;

pub fn run(context: &Context, share: &ShareFlags, command: &[OsString]) -> Result {
    let executable = job::executable(&command[0]);
    if !executable.is_file() && command.iter().any(|word| word == "--") {
        return Err(Failure::usage(format!(
            "{} before `--` is neither a flag's value nor a program; write values like --lease=2, \
             --only 0,1 or --only 'gpu vendor=amd'",
            quoted(&command[0].to_string_lossy())
        )));
    }
    let rules = context.checked_rules()?;
    let mut environment = context.environment()?;
    // Probing doubles the start-up, so it is done only where the answer decides something.
    if share.takes_gpus() || rules.only.is_some() || rules.steers_other_apis() {
        choose_gpus(context, share, &executable, &mut environment)?;
    }
    Err(become_program(command, &environment))
}

fn choose_gpus(
    context: &Context,
    share: &ShareFlags,
    executable: &Path,
    environment: &mut Environment,
) -> Result {
    let variables = &context.variables;
    let rank = share.per_rank.then(|| job::local_rank(variables)).transpose()?;
    let look = |rules| Prospect::new(executable, share.takes_gpus(), rules, variables);
    let mut prospect = look(context.rules.clone())?;
    let listing = prospect.listing();
    if listing.pin_fails() {
        return Err(warnings::before_failing(&listing, Failure::reported()));
    }
    if prospect.rules.steers_other_apis() {
        warnings::about_indexes(&listing);
    }

    let mut chosen = Vec::new();
    if let Some(rank) = rank {
        chosen.push(("CLSTEER_ONLY", gpu_of_rank(&listing, rank)?));
    } else if let Some(count) = share.lease {
        let lease = waiting::for_lease(context, count, share.patience(), &mut prospect, look)?;
        chosen.extend(lease.variables());
    }
    let steers_other_apis = prospect.rules.steers_other_apis();
    if steers_other_apis {
        other_apis::resolve_indexes(environment, &prospect.listing(), variables)?;
    }
    for (name, value) in chosen {
        environment.set(name, value);
    }
    if steers_other_apis {
        let jobs_rules = context.rules_under(environment);
        other_apis::export(environment, &Listing::new(&prospect.survey, &jobs_rules))?;
    }
    Ok(())
}

/// With more ranks than GPUs, it starts again at the first.
fn gpu_of_rank(listing: &Listing, rank: usize) -> Result<String> {
    let mut choices = lease::choices(listing);
    if choices.is_empty() {
        let cause = "--per-rank finds no visible GPU that has a known address or UUID";
        return Err(warnings::before_failing(listing, Failure::new(cause)));
    }
    Ok(choices.swap_remove(rank % choices.len()).selector)
}

/// Returns only if that fails.
fn become_program(command: &[OsString], environment: &Environment) -> Failure {
    let mut program = Command::new(&command[0]);
    for (name, value) in environment.changes() {
        match value {
            Some(value) => program.env(name, value),
            None => program.env_remove(name),
        };
    }
    let error = signals::pass_on_inherited(program.args(&command[1..])).exec();
    // These are a shell's statuses, so that they are not taken for the program's own.
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Failure::with_status(status, format!("cannot run {}: {error}", command[0].to_string_lossy()))
}
