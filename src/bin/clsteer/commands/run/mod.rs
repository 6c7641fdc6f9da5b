//! `clsteer run`

mod refusal;
mod waiting;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};

use clsteer::config::Api;
use clsteer::host::text::{decimal, quoted};
use clsteer::host::{Changes, Variables};
use clsteer::plan::exported::Route;

use crate::arguments::ShareFlags;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::lease::{self, Lease};
use crate::job::{self, Delivery, Outlook, flatpak};
use crate::render::warnings;
use crate::survey::Listing;
use crate::system::program;
use crate::system::signals;

pub fn run(context: &Context, share: &ShareFlags, command: &[OsString]) -> Result {
    let executable = program::executable(&command[0]);
    let count = command[0].to_str().and_then(decimal::<usize>);
    if let (Some(count), Some(_)) = (count, share.lease) {
        return Err(Failure::usage(format!("write the number of GPUs as --lease={count}")));
    }
    if share.takes_gpus() || !context.flags.only.is_empty() {
        refusal::check(command, share, context)?;
    }
    if !executable.is_file() && command.iter().any(|word| word == "--") {
        return Err(Failure::usage(format!(
            "{} before `--` is neither a flag's value nor a program; write values like --lease=2, \
             --only 0,1 or --only 'gpu vendor=amd'",
            quoted(&command[0].to_string_lossy())
        )));
    }
    let (mut changes, lease) = environment(context, share, command, &executable)?;
    let command = flatpak::admitting_library(command, &changes, &context.variables)?;
    if let Some(lease) = lease {
        let is_for_us =
            context.variables.text("LISTEN_PID") == Some(process::id().to_string().into());
        lease.start_job()?;
        // systemd's socket activation names the one process that may use the sockets.
        if is_for_us {
            changes.set("LISTEN_PID", process::id().to_string());
        }
    }
    Err(become_program(&command, &changes))
}

fn environment(
    context: &Context,
    share: &ShareFlags,
    command: &[OsString],
    executable: &Path,
) -> Result<(Changes, Option<Lease>)> {
    let (rules, variables) = (context.checked_rules()?, &context.variables);
    let rank = share.per_rank.then(|| job::local_rank(variables)).transpose()?;
    let look = |rules| Outlook::new(executable, share.takes_gpus(), rules, variables);
    let mut outlook = look(rules.clone())?;
    let mut listing = outlook.listing();
    if listing.pin_fails() {
        return Err(warnings::before_failing(&listing, Failure::reported()));
    }
    if rules.steers_other_apis() {
        warnings::about_indexes(&listing);
    }
    let mut delivery = Delivery::new(context, &listing, Some(command))?;

    let mut held = None;
    if share.takes_gpus() {
        let mut chosen = Changes::default();
        if let Some(rank) = rank {
            chosen.set("CLSTEER_ONLY", gpu_of_rank(&listing, rank)?);
        } else if let Some(count) = share.lease {
            let lease = waiting::for_lease(context, count, share.patience(), &mut outlook, look)?;
            lease.variables.iter().for_each(|(name, value)| chosen.set(name, value));
            held = Some(lease);
        }
        outlook.rules = outlook.rules.narrowed_by(&Variables::default().with(&chosen));
        delivery.add_rules(chosen);
        listing = outlook.listing();
        warnings::about_unfit_gpus(&listing);
    }
    delivery.add_plan(&listing)?;
    delivery.add_layer()?;
    if outlook.rules.steers(Api::Hip) && listing.plan.needs_hooks(&outlook.survey.machine) {
        delivery.add_stub()?;
    }
    Ok((delivery.changes(Route::Job), held))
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
fn become_program(command: &[OsString], changes: &Changes) -> Failure {
    let mut program = Command::new(&command[0]);
    for (name, value) in changes.iter() {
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
