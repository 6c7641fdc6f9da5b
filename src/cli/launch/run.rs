//! `clsteer run`

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal, stderr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use clsteer::config::{Api, Rules};
use clsteer::policy::env;
use clsteer::policy::env_journal::SetBy;
use clsteer::sys::text::{decimal, file_name, quoted};
use clsteer::sys::{Env, EnvDiff};

use super::flatpak;
use super::launch_env::LaunchEnv;
use crate::args::ShareFlags;
use crate::context::Context;
use crate::error::{Failure, Result};
use crate::lease::holders::{self, Leases};
use crate::lease::queue::{Lease, Nesting, QueueEntry};
use crate::lease::{self, Choice};
use crate::list;
use crate::probe::resolved::Resolved;
use crate::sys::output;
use crate::sys::process::{executable, pass_on_inherited};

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
        check(command, share, context)?;
    }
    if !executable.is_file() && command.iter().any(|word| word == "--") {
        return Err(Failure::usage(format!(
            "{} before `--` is neither a flag's value nor a program; write values like --lease=2, \
             --only 0,1 or --only 'gpu vendor=amd'",
            quoted(&command[0].to_string_lossy())
        )));
    }
    let (mut changes, lease) = environment(context, share, command, &executable)?;
    if context.rules.is_pinned() {
        flatpak::warn_if_pin_is_lost(command, has_flatpak_extension);
    }
    let command = flatpak::with_sandbox_options(command, &changes, &context.env)?;
    if let Some(lease) = lease {
        let is_for_us = context.env.text("LISTEN_PID") == Some(process::id().to_string());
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
) -> Result<(EnvDiff, Option<Lease>)> {
    let (rules, env) = (context.checked_rules()?, &context.env);
    let rank = share.per_rank.then(|| local_rank(env)).transpose()?;
    let needs_drivers = |by_kernel: &Resolved| {
        share.takes_gpus()
            && !(by_kernel.rules.steers_other_apis() && lease::has_gpus_to_offer(by_kernel))
    };
    let look = |rules: &Rules| Resolved::for_job(executable, rules, env, needs_drivers);
    let mut resolved = look(rules)?;
    if resolved.pin_fails() {
        return Err(list::before_failing(&resolved, Failure::reported()));
    }
    if rules.steers_other_apis() {
        list::about_indexes(&resolved);
    }
    let mut launch_env = LaunchEnv::new(context, &resolved, Some(command))?;

    let mut held = None;
    if share.takes_gpus() {
        let mut chosen = EnvDiff::default();
        if let Some(rank) = rank {
            chosen.set("CLSTEER_ONLY", gpu_of_rank(&resolved, rank)?);
        } else if let Some(count) = share.lease {
            let lease = for_lease(context, count, share.patience(), &mut resolved, look)?;
            lease.env.iter().for_each(|(name, value)| chosen.set(name, value));
            held = Some(lease);
        }
        resolved = resolved.with_rules(&resolved.rules.narrowed_by(&Env::default().with(&chosen)));
        launch_env.add_rules(chosen);
        list::about_unfit_gpus(&resolved);
    }
    launch_env.add_plan(&resolved)?;
    launch_env.add_layer()?;
    if resolved.rules.steers(Api::Hip) && resolved.plan.needs_hooks(&resolved.scan.machine) {
        launch_env.add_stub()?;
    }
    Ok((launch_env.changes(SetBy::Job), held))
}

/// With more ranks than GPUs, it starts again at the first.
fn gpu_of_rank(resolved: &Resolved, rank: usize) -> Result<String> {
    let mut choices = lease::choices(resolved);
    if choices.is_empty() {
        let cause = "--per-rank finds no visible GPU that has a known address or UUID";
        return Err(list::before_failing(resolved, Failure::new(cause)));
    }
    Ok(choices.swap_remove(rank % choices.len()).selector)
}

/// Returns only if that fails.
fn become_program(command: &[OsString], changes: &EnvDiff) -> Failure {
    let mut program = Command::new(&command[0]);
    for (name, value) in changes.iter() {
        match value {
            Some(value) => program.env(name, value),
            None => program.env_remove(name),
        };
    }
    let error = pass_on_inherited(program.args(&command[1..])).exec();
    // These are a shell's statuses, so that they are not taken for the program's own.
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Failure::with_status(status, format!("cannot run {}: {error}", command[0].to_string_lossy()))
}

// Waits for a lease, and follows the configuration meanwhile.

/// A lease ends a moment after its job. Where that may be all that is in the way, even `--no-wait`
/// waits so long, and a job can follow the one before it.
const MOMENT: Duration = Duration::from_millis(250);

/// If the rules change, `resolved` becomes what `look` makes of the new ones.
pub fn for_lease(
    context: &Context,
    count: usize,
    patience: Duration,
    resolved: &mut Resolved,
    look: impl Fn(&Rules) -> Result<Resolved>,
) -> Result<Lease> {
    let mut choices = first_choices(resolved, count)?;
    let nesting = Nesting::current(&context.env);
    if nesting.has_ended_lease {
        output::warn(
            "CLSTEER_LEASE and CLSTEER_ONLY are left from a lease that has ended; unset them to \
             choose among all GPUs",
        );
    }
    let mut place = QueueEntry::new(count, nesting, &context.env)?;
    let (start, mut config_files) = (Instant::now(), context.config_files.clone());
    let mut has_told = false;
    loop {
        let now = context.read_config_files();
        if now != config_files {
            (config_files, choices) = (now, Vec::new());
            let rules = context.read_rules();
            match Failure::on_problems(&rules.problems) {
                Ok(()) => {
                    *resolved = look(&rules)?;
                    choices = lease::for_lease(resolved).0;
                }
                Err(failure) => output::warn(format!("{}; waiting for a fix", failure.lines[0])),
            }
            has_told = false;
        }
        if let Some(lease) = place.try_take(&choices)? {
            return Ok(lease);
        }
        let is_in_vain = start.elapsed() >= patience && place.is_blocked_by_running_jobs(&choices);
        let left = patience.max(MOMENT).checked_sub(start.elapsed());
        let Some(left) = left.filter(|_| !is_in_vain) else {
            return Err(busy(count, place.count_free(&choices), choices.len()));
        };
        if !has_told && !patience.is_zero() {
            output::tell(format!("waiting for {count} of {} GPUs", choices.len()));
            if stderr().is_terminal() {
                tell_who_is_ahead(context, resolved, &choices);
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
fn first_choices(resolved: &Resolved, count: usize) -> Result<Vec<Choice>> {
    let (choices, reasons) = lease::for_lease(resolved);
    if count == 0 || count > choices.len() {
        let mut cause = format!(
            "cannot lease {count} of the {} visible GPUs that have a known address or UUID",
            choices.len()
        );
        for reason in reasons {
            cause += &format!("; {reason}");
        }
        if let Some(grant) = &resolved.view.allocation {
            cause += &format!("; this job's grant is {grant}");
        }
        return Err(list::before_failing(resolved, Failure::new(cause)));
    }
    // Under a device cgroup, the GPUs that we can open are the job's own.
    let is_confined = resolved.view.gpus.iter().any(|gpu| !gpu.is_available());
    let is_in_job = env::job_id(&resolved.scan.machine.environment).is_some();
    if is_in_job && resolved.view.allocation.is_none() && !is_confined {
        output::warn(
            "this job was granted no GPU, so the scheduler may give the leased one to another job; \
             ask it for one, as with --gres=gpu:1",
        );
    }
    Ok(choices)
}

fn tell_who_is_ahead(context: &Context, resolved: &Resolved, choices: &[Choice]) {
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
    let rivals = waiters.iter().filter(|waiter| waiter.gpus.iter().any(is_wanted)).count();
    if rivals > 1 {
        lines.push(format!("other jobs that wait for them: {}", rivals - 1));
    }
    lines.iter().for_each(|line| output::tell(format!("  {line}")));
}

// Refuses the commands that are certain to start their job without its pin or its lease.
//
// Only plain forms are recognised. A command with any option that might pass the environment on,
// or that is not known here, runs.

pub fn check(command: &[OsString], share: &ShareFlags, context: &Context) -> Result {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
    let (program, arguments) = (file_name(words[0]), &words[1..]);
    let has_option = |prefixes: &[&str]| {
        arguments.iter().any(|word| prefixes.iter().any(|prefix| word.starts_with(prefix)))
    };
    let takes_all_gpus =
        has_option(&["--gpus=all"]) || words.windows(2).any(|pair| pair == ["--gpus", "all"]);
    let leaves_gpus_to_others = || {
        let nvidias = context.gpus().iter().filter(|gpu| gpu.has_nvidia_driver()).count();
        share.takes_gpus() && nvidias > share.lease.unwrap_or(1)
    };
    let right_order = match (program, arguments) {
        ("sudo", _) if is_plain_sudo(arguments) => "sudo clsteer run ... -- PROGRAM".into(),
        ("su", ["-" | "-l" | "--login", ..]) if !has_option(&["-w", "--w"]) => {
            "su - USER -c 'clsteer run ... -- PROGRAM'".into()
        }
        ("tmux", _) if !has_option(&["-e"]) && is_for_running_tmux(command, arguments) => {
            "tmux new -d clsteer run ... -- PROGRAM".into()
        }
        ("systemd-run", [_, ..]) if !has_option(&["--sc", "-E", "--set", "-h", "--h", "--v"]) => {
            "systemd-run ... clsteer run ... -- PROGRAM".into()
        }
        // Podman's containers descend from it, so they keep the lease.
        ("docker", ["run", rest @ ..]) if share.lease.is_some() && detaches(rest) => {
            "docker run -d ... IMAGE clsteer run ... -- PROGRAM".into()
        }
        ("docker" | "podman", ["run", ..])
            if takes_all_gpus && !has_option(&["-e", "--env"]) && leaves_gpus_to_others() =>
        {
            format!(
                "clsteer run ... -- sh -c '{program} run $(clsteer env --format {program}) IMAGE'"
            )
        }
        _ => return Ok(()),
    };
    Err(Failure::usage(format!(
        "{program} would start the job without its pin or its lease; write: {right_order}"
    )))
}

/// The arguments after the leading ones that are `switches`, or `options` with their values.
fn after_options<'a>(
    mut words: &'a [&'a str],
    switches: &[&str],
    options: &[&str],
) -> &'a [&'a str] {
    loop {
        words = match words {
            [switch, rest @ ..] if switches.contains(switch) => rest,
            [option, _, rest @ ..] if options.contains(option) => rest,
            _ => return words,
        }
    }
}

/// Whether sudo runs a program and is not told to keep or set any environment variable.
fn is_plain_sudo(arguments: &[&str]) -> bool {
    let rest = after_options(arguments, &["-i", "-H", "-n", "--"], &["-u", "-g"]);
    rest.first().is_some_and(|word| !word.starts_with('-') && !word.contains('='))
}

/// With no server yet, tmux starts one, and that is a part of the job.
fn is_for_running_tmux(command: &[OsString], arguments: &[&str]) -> bool {
    const STARTS: [&str; 6] =
        ["new-session", "new", "new-window", "neww", "split-window", "splitw"];
    let rest = after_options(arguments, &[], &["-L", "-S", "-f"]);
    let mut query = Command::new(&command[0]);
    query.args(&command[1..command.len() - rest.len()]).arg("list-sessions").stdin(Stdio::null());
    rest.first().is_some_and(|word| STARTS.contains(word))
        && query.output().is_ok_and(|answer| answer.status.success())
}

/// Looks only at the leading options, as a later `-d` may be the program's own.
fn detaches(arguments: &[&str]) -> bool {
    let rest = after_options(arguments, &["--rm", "-i", "-t", "-it"], &["--name", "--gpus", "-e"]);
    matches!(rest, ["-d" | "--detach" | "-dit" | "-itd", ..])
}

// Which of a parallel job's processes on this machine we are.

/// Those of torchrun, Open MPI, MPICH, Flux and Slurm. An earlier launcher can run inside a later
/// one, whose variable then is the same for all ranks.
const LOCAL_RANKS: [&str; 5] = [
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
];

pub fn local_rank(env: &Env) -> Result<usize> {
    for name in LOCAL_RANKS {
        if let Some(value) = env.text(name) {
            let cause = format!("--per-rank: {name} is {}, which is no rank", quoted(&value));
            return decimal(&value).ok_or(Failure::usage(cause));
        }
    }
    Err(Failure::usage(format!(
        "--per-rank finds none of {}; start it as in `srun clsteer run --per-rank -- CMD`",
        LOCAL_RANKS.join(", ")
    )))
}
