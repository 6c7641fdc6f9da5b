//! `clsteer env`, which prints the steering environment for a shell, Slurm, systemd or an env file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::config::{Api, Problem};
use crate::policy::env_journal::{self, SetBy};
use crate::sys::EnvDiff;

use super::launch_env::{self, LaunchEnv};
use super::login;
use crate::cli::args::Format;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::list;
use crate::cli::probe::resolved::Resolved;
use crate::cli::sys::{output, process};

/// Prints the environment for a shell or a job. A shell goes on whatever our exit status is, so
/// under a pin even a failure prints lines, which deny every GPU.
pub fn print(context: &Context, format: Format) -> Result {
    let set_by = if matches!(format, Format::Slurm) { SetBy::Job } else { SetBy::Shell };
    let prepared =
        shell_env(context, set_by).and_then(|(diff, status)| Ok((text(format, &diff)?, status)));
    let (text, status) = match prepared {
        Ok(prepared) => prepared,
        Err(failure) if context.rules.is_pinned() => {
            let denied = launch_env::deny_all(context, set_by);
            (lines(format, &denied).flatten().flatten().collect(), Err(failure))
        }
        Err(failure) => return Err(failure),
    };
    output::print(text)?;
    Failure::on_problems(&context.rules.problems).and(status)
}

/// `clsteer env --login`. An error in the configuration is only a warning, so as not to fail a
/// login.
pub fn print_for_login(context: &Context, format: Format) -> Result {
    Problem::summarize(&context.rules.problems).iter().for_each(output::warn);
    // A login shell that a job or a steered shell starts, as tmux does, keeps their GPUs.
    if env_journal::has_more_than_a_login(&context.inherited, context.boot.as_deref()) {
        return Ok(());
    }
    let diff = context.exporting(login::env(&context.rules, &context.env), SetBy::Login);
    output::print(text(format, &diff)?)
}

/// The changes, and the command's status. That is an error if they are safe to apply, but give less
/// than was asked for.
fn shell_env(context: &Context, set_by: SetBy) -> Result<(EnvDiff, Result)> {
    // The shell may well start Python, whose wheels can bring drivers of their own.
    let python = process::executable("python3".as_ref());
    let resolved = Resolved::for_program(&python, &context.rules, &context.env)?;
    let mut launch_env = LaunchEnv::new(context, &resolved, None)?;
    let mut status = launch_env.add_plan(&resolved);
    launch_env.add_layer()?;
    if resolved.pin_fails() {
        status = Err(list::before_failing(&resolved, Failure::reported()));
    } else if resolved.rules.steers_other_apis() {
        list::warn_of_bad_indexes(&resolved);
    }
    if resolved.rules.steers(Api::Hip) && resolved.plan.needs_hooks(&resolved.scan.machine) {
        output::warn(
            "environment variables cannot skip a GPU, or set two different ISAs before ROCm 6.3; \
             start HIP programs with `clsteer run`",
        );
    }
    Ok((launch_env.into_diff(set_by), status))
}

/// The changes as lines in this format. Fails if it cannot hold one of the values.
fn text(format: Format, diff: &EnvDiff) -> Result<Vec<u8>> {
    Ok(lines(format, diff).collect::<Result<Vec<_>>>()?.concat())
}

/// One line for each change, or the reason why the format cannot hold it.
pub fn lines(format: Format, diff: &EnvDiff) -> impl Iterator<Item = Result<Vec<u8>>> {
    diff.iter().map(move |(name, value)| line(format, name, value))
}

/// One line, which sets the variable or, with no `value`, unsets it.
fn line(format: Format, name: &str, value: Option<&OsStr>) -> Result<Vec<u8>> {
    let Some(value) = value else {
        let command = match format {
            Format::Sh | Format::Slurm => "unset",
            Format::Fish => "set -e",
            // Such a file cannot unset. A container or a unit inherits nothing of ours to take back.
            Format::EnvFile | Format::Systemd => "# unset",
            Format::Docker | Format::Podman => unreachable!("`container` prints these"),
        };
        return Ok(format!("{command} {name}\n").into());
    };
    let (start, value) = match format {
        Format::Sh => (format!("export {name}="), output::word(value)),
        Format::Fish => (format!("set -gx {name} "), output::fish_word(value)),
        Format::Slurm => (format!("export {name}="), rest_of_line(name, value)?),
        Format::EnvFile => (format!("{name}="), rest_of_line(name, value)?),
        Format::Systemd => (format!("{name}="), in_double_quotes(value)),
        Format::Docker | Format::Podman => unreachable!("`container` prints these"),
    };
    Ok([start.as_bytes(), &value, b"\n"].concat())
}

/// The value as it is, for the formats that have no quoting.
fn rest_of_line(name: &str, value: &OsStr) -> Result<Vec<u8>> {
    if value.as_bytes().iter().any(|byte| matches!(byte, b'\n' | b'\r')) {
        return Err(Failure::usage(format!("this format cannot hold the line break in {name}")));
    }
    Ok(value.as_bytes().to_vec())
}

/// Quotes a value as systemd.exec(5) describes for `EnvironmentFile=`.
fn in_double_quotes(value: &OsStr) -> Vec<u8> {
    let mut quoted = vec![b'"'];
    for &byte in value.as_bytes() {
        quoted.extend(b"\"\\`$".contains(&byte).then_some(b'\\'));
        quoted.push(byte);
    }
    quoted.push(b'"');
    quoted
}
