//! `clsteer env`

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use clsteer::config::{Api, Problem};
use clsteer::policy::env_journal::{self, SetBy};
use clsteer::sys::EnvDiff;

use super::launch_env::{self, LaunchEnv};
use super::login;
use crate::args::Format;
use crate::context::Context;
use crate::error::{Failure, Result};
use crate::list;
use crate::probe::resolved::Resolved;
use crate::sys::{output, process};

/// A shell goes on whatever our status is, so there are lines even after a failure, and under a pin
/// they leave no GPU open that the pin would have closed.
pub fn print(context: &Context, format: Format) -> Result {
    let route = if matches!(format, Format::Slurm) { SetBy::Job } else { SetBy::Shell };
    let mut shortfall = Ok(());
    let changes = changes(context, route, &mut shortfall);
    match changes.and_then(|changes| lines(format, &changes).collect::<Result<Vec<_>>>()) {
        Ok(lines) => output::print(lines.concat())?,
        Err(failure) if context.rules.is_pinned() => {
            let closed = launch_env::deny_all(context, route);
            output::print(lines(format, &closed).flatten().collect::<Vec<_>>().concat())?;
            shortfall = Err(failure);
        }
        Err(failure) => return Err(failure),
    }
    Failure::on_problems(&context.rules.problems).and(shortfall)
}

/// `shortfall` is set if they are sound, but give less than was asked for.
fn changes(context: &Context, route: SetBy, shortfall: &mut Result) -> Result<EnvDiff> {
    // The shell may well start Python, whose wheels can bring drivers of their own.
    let python = process::executable("python3".as_ref());
    let resolved = Resolved::for_program(&python, &context.rules, &context.env)?;
    let mut launch_env = LaunchEnv::new(context, &resolved, None)?;
    *shortfall = launch_env.add_plan(&resolved);
    launch_env.add_layer()?;
    if resolved.pin_fails() {
        *shortfall = Err(list::before_failing(&resolved, Failure::reported()));
    } else if resolved.rules.steers_other_apis() {
        list::about_indexes(&resolved);
    }
    if resolved.rules.steers(Api::Hip) && resolved.plan.needs_hooks(&resolved.scan.machine) {
        output::warn(
            "no variable can skip a GPU, or give two different ISAs before ROCm 6.3; start HIP \
             programs with `clsteer run`",
        );
    }
    Ok(launch_env.changes(route))
}

/// It succeeds whatever the configuration holds.
pub fn print_for_login(context: &Context, format: Format) -> Result {
    Problem::summarize(&context.rules.problems).iter().for_each(output::warn);
    // A login shell that a job or a steered shell starts, as tmux does, keeps their GPUs.
    if env_journal::has_more_than_a_login(&context.inherited, context.boot.as_deref()) {
        return Ok(());
    }
    let changes = context.exporting(login::env(&context.rules, &context.env), SetBy::Login);
    output::print(lines(format, &changes).collect::<Result<Vec<_>>>()?.concat())
}

// Changes to the environment, as lines for a shell, for Slurm, for systemd or for a container engine.

const FLAGS: &str = "an engine gets flags, from `render::container`";

pub fn lines(format: Format, changes: &EnvDiff) -> impl Iterator<Item = Result<Vec<u8>>> {
    changes.iter().map(move |(name, value)| line(format, name, value))
}

/// A `value` of `None` unsets the variable.
fn line(format: Format, name: &str, value: Option<&OsStr>) -> Result<Vec<u8>> {
    let Some(value) = value else {
        let command = match format {
            Format::Sh | Format::Slurm => "unset",
            Format::Fish => "set -e",
            // Such a file cannot unset. A container or a unit inherits nothing of ours to take back.
            Format::EnvFile | Format::Systemd => "# unset",
            Format::Docker | Format::Podman => unreachable!("{FLAGS}"),
        };
        return Ok(format!("{command} {name}\n").into());
    };
    let (start, value) = match format {
        Format::Sh => (format!("export {name}="), output::word(value)),
        Format::Fish => (format!("set -gx {name} "), output::fish_word(value)),
        Format::Slurm => (format!("export {name}="), rest_of_line(name, value)?),
        Format::EnvFile => (format!("{name}="), rest_of_line(name, value)?),
        Format::Systemd => (format!("{name}="), in_double_quotes(value)),
        Format::Docker | Format::Podman => unreachable!("{FLAGS}"),
    };
    Ok([start.as_bytes(), &value, b"\n"].concat())
}

/// For the formats that have no quoting.
fn rest_of_line(name: &str, value: &OsStr) -> Result<Vec<u8>> {
    if value.as_bytes().iter().any(|byte| matches!(byte, b'\n' | b'\r')) {
        return Err(Failure::usage(format!("this format cannot hold the line break in {name}")));
    }
    Ok(value.as_bytes().to_vec())
}

/// As systemd.exec(5) has it for `EnvironmentFile=`.
fn in_double_quotes(value: &OsStr) -> Vec<u8> {
    let mut quoted = vec![b'"'];
    for &byte in value.as_bytes() {
        quoted.extend(b"\"\\`$".contains(&byte).then_some(b'\\'));
        quoted.push(byte);
    }
    quoted.push(b'"');
    quoted
}
