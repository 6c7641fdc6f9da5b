//! `clsteer run`, which executes a program in the environment that steers it.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};

use crate::config::{Api, Rules};
use crate::policy::env_journal::SetBy;
use crate::policy::graphics;
use crate::sys::text::{decimal, quoted};
use crate::sys::{Env, EnvDiff};

use super::launch_env::LaunchEnv;
use super::{flatpak, wrappers};
use crate::cli::args::ShareFlags;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::lease::{self, Lease, choice};
use crate::cli::list;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::process::{executable, pass_on_inherited};

/// The environment variables in which torchrun, Open MPI, MPICH, Flux and Slurm give a process its
/// rank on this machine. The first that is set counts: an earlier launcher can run inside a later
/// one, whose variable is then the same for all ranks.
const LOCAL_RANKS: [&str; 5] = [
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
];

/// Replaces this process by the program, and so returns only with an error.
pub fn run(
    context: &Context,
    share: &ShareFlags,
    command: &[OsString],
    has_flatpak_extension: impl FnOnce() -> bool,
) -> Result {
    let executable = executable(&command[0]);
    let count = command[0].to_str().and_then(decimal::<usize>);
    if let (Some(count), Some(_)) = (count, share.lease) {
        return Err(Failure::usage(format!("write the number of GPUs as --lease={count}")));
    }
    if share.takes_gpus() || !context.flags.only.is_empty() {
        wrappers::check(command, share, context)?;
    }
    if !executable.is_file() && command.iter().any(|word| word == "--") {
        return Err(Failure::usage(format!(
            "{} before `--` is neither a flag's value nor a program; write values like --lease=2, \
             --only 0,1 or --only 'gpu vendor=amd'",
            quoted(&command[0].to_string_lossy())
        )));
    }
    let (mut diff, lease) = prepare(context, share, command, &executable)?;
    if context.rules.is_pinned() {
        flatpak::warn_if_pin_is_lost(command, has_flatpak_extension);
    }
    let command = flatpak::with_sandbox_options(command, &diff, &context.env)?;
    if let Some(lease) = lease {
        let is_for_us = context.env.text("LISTEN_PID") == Some(process::id().to_string());
        lease.start_job()?;
        // systemd's socket activation names the one process that may use the sockets.
        if is_for_us {
            diff.set("LISTEN_PID", process::id().to_string());
        }
    }
    Err(exec(&command, &diff))
}

/// Works out the changes to the program's environment, and takes its lease if it asks for one.
fn prepare(
    context: &Context,
    share: &ShareFlags,
    command: &[OsString],
    executable: &Path,
) -> Result<(EnvDiff, Option<Lease>)> {
    let (rules, env) = (context.checked_rules()?, &context.env);
    let rank = share.per_rank.then(|| local_rank(env)).transpose()?;
    let needs_drivers =
        |by_kernel: &Resolved| share.takes_gpus() && choice::needs_opencl_devices(by_kernel);
    let resolve = |rules: &Rules| {
        Resolved::for_job(executable, rules, env, context.machine.take(), needs_drivers)
    };
    let mut resolved = resolve(rules)?;
    if resolved.pin_fails() {
        return Err(list::before_failing(&resolved, Failure::reported()));
    }
    if rules.steers_other_apis() {
        list::warn_of_bad_indexes(&resolved);
    }
    let mut launch_env = LaunchEnv::new(context, &resolved, Some(command))?;

    let mut held = None;
    if share.takes_gpus() {
        let mut chosen = EnvDiff::default();
        if let Some(rank) = rank {
            chosen.set("CLSTEER_ONLY", gpu_for_rank(&resolved, rank)?);
        } else if let Some(count) = share.lease {
            let lease = lease::acquire(context, count, share.max_wait(), &mut resolved, resolve)?;
            lease.env.iter().for_each(|(name, value)| chosen.set(name, value));
            held = Some(lease);
        }
        resolved = resolved.with_rules(&resolved.rules.narrowed_by(&Env::default().with(&chosen)));
        launch_env.add_rules(chosen);
        list::warn_of_incompatible_gpus(&resolved);
    }
    launch_env.add_plan(&resolved)?;
    launch_env.add_masked_gpus(&graphics::masked_gpus(&resolved.scan.machine, &resolved.rules));
    launch_env.add_layer()?;
    if resolved.rules.steers(Api::Hip) && resolved.plan.needs_hooks(&resolved.scan.machine) {
        launch_env.add_stub()?;
    }
    Ok((launch_env.into_diff(SetBy::Job), held))
}

/// The selector of a rank's GPU. With more ranks than GPUs, it starts again at the first.
fn gpu_for_rank(resolved: &Resolved, rank: usize) -> Result<String> {
    let mut choices = choice::all(resolved);
    if choices.is_empty() {
        let cause = "--per-rank finds no visible GPU that has a known address or UUID";
        return Err(list::before_failing(resolved, Failure::new(cause)));
    }
    Ok(choices.swap_remove(rank % choices.len()).selector)
}

/// Executes the command, and returns only if that fails.
fn exec(command: &[OsString], diff: &EnvDiff) -> Failure {
    let mut program = Command::new(&command[0]);
    for (name, value) in diff.iter() {
        match value {
            Some(value) => program.env(name, value),
            None => program.env_remove(name),
        };
    }
    let error = pass_on_inherited(program.args(&command[1..])).exec();
    // A shell's statuses for these errors, which are not mistaken for the program's own.
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Failure::with_status(status, format!("cannot run {}: {error}", command[0].to_string_lossy()))
}

/// This process's rank among a parallel job's processes on this machine.
fn local_rank(env: &Env) -> Result<usize> {
    for name in LOCAL_RANKS {
        if let Some(value) = env.text(name) {
            let cause = format!("--per-rank: {name} is {}, which is not a rank", quoted(&value));
            return decimal(&value).ok_or(Failure::usage(cause));
        }
    }
    Err(Failure::usage(format!(
        "--per-rank finds none of {}; start it as in `srun clsteer run --per-rank -- CMD`",
        LOCAL_RANKS.join(", ")
    )))
}
