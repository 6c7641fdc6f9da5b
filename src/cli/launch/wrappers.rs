//! Refuses the wrappers, such as `sudo`, that are certain to start a job without its pin or lease.
//!
//! Only plain forms are recognised. A command is allowed if it has an option that might pass the
//! environment on, or one that is not known here.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use crate::sys::text::file_name;

use crate::cli::args::ShareFlags;
use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};

/// Fails for such a wrapper, and says how to write the command instead.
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
        let nvidia_gpus = context.gpus().iter().filter(|gpu| gpu.has_nvidia_driver()).count();
        share.takes_gpus() && nvidia_gpus > share.lease.unwrap_or(1)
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

/// Whether a tmux server that is running already would start the program. With no server yet, tmux
/// starts one, and that is part of the job.
fn is_for_running_tmux(command: &[OsString], arguments: &[&str]) -> bool {
    const STARTS: [&str; 6] =
        ["new-session", "new", "new-window", "neww", "split-window", "splitw"];
    let rest = after_options(arguments, &[], &["-L", "-S", "-f"]);
    let mut query = Command::new(&command[0]);
    query.args(&command[1..command.len() - rest.len()]).arg("list-sessions").stdin(Stdio::null());
    rest.first().is_some_and(|word| STARTS.contains(word))
        && query.output().is_ok_and(|answer| answer.status.success())
}

/// Whether `docker run` has `-d`. Only the leading options count, as a later one may be the
/// program's own.
fn detaches(arguments: &[&str]) -> bool {
    let rest = after_options(arguments, &["--rm", "-i", "-t", "-it"], &["--name", "--gpus", "-e"]);
    matches!(rest, ["-d" | "--detach" | "-dit" | "-itd", ..])
}
