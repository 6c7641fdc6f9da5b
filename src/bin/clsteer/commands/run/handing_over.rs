//! Commands that have a server start the job, which then inherits neither a pin nor a lease.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use clsteer::host::text::file_name;

use crate::context::Context;
use crate::failure::{Failure, Result};

/// The commands of tmux that start a program, with their short names.
const TMUX_STARTS: [&str; 10] = [
    "new-session",
    "new",
    "new-window",
    "neww",
    "split-window",
    "splitw",
    "respawn-pane",
    "respawnp",
    "respawn-window",
    "respawnw",
];

pub fn refuse(command: &[OsString], context: &Context) -> Result {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
    let (program, arguments) = (file_name(words[0]), &words[1..]);
    let start = match program {
        "tmux" if is_for_running_tmux(command, arguments) => "tmux new -d",
        "systemd-run" if !arguments.contains(&"--scope") => "systemd-run ...",
        "docker" | "podman" if detaches_container(arguments) => {
            &format!("{program} run -d ... IMAGE")
        }
        // With one GPU there is no other that it could take.
        "docker" | "podman" if starts_blind_container(arguments) && context.gpus().len() > 1 => {
            return Err(Failure::usage(format!(
                "the container would not know which GPUs are this job's; give it their flags: \
                 clsteer run ... -- sh -c '{program} run $(clsteer env --format {program}) IMAGE'"
            )));
        }
        _ => return Ok(()),
    };
    Err(Failure::usage(format!(
        "{program} would start the job outside `clsteer run`, with neither its pin nor its lease; \
         turn them round: {start} clsteer run ... -- PROGRAM"
    )))
}

/// With no server yet, tmux starts one, and that is a part of the job.
fn is_for_running_tmux(command: &[OsString], arguments: &[&str]) -> bool {
    let Some(at) = arguments.iter().position(|word| TMUX_STARTS.contains(word)) else {
        return false;
    };
    // The options before the command choose the server.
    let mut asking = Command::new(&command[0]);
    asking.args(&command[1..=at]).arg("list-sessions").stdin(Stdio::null());
    asking.output().is_ok_and(|answer| answer.status.success())
}

/// A container gets none of our variables, unless its flags pass them on.
fn starts_blind_container(arguments: &[&str]) -> bool {
    const SIGNS: [&str; 3] = ["VISIBLE_DEVICES", "CLSTEER_", "--env-host"];
    let passes_on = |word: &&str| SIGNS.iter().any(|sign| word.contains(sign));
    arguments.contains(&"run") && !arguments.iter().any(passes_on)
}

fn detaches_container(arguments: &[&str]) -> bool {
    let mut words = arguments.iter().skip_while(|word| !matches!(**word, "run" | "exec")).skip(1);
    let mut may_be_value = false;
    for word in &mut words {
        let is_switches =
            word.strip_prefix('-').is_some_and(|rest| rest.chars().all(|c| "dit".contains(c)));
        if matches!(*word, "--detach" | "--detach=true") || (is_switches && word.contains('d')) {
            return true;
        }
        // From the image on, a `-d` is the program's own.
        if !word.starts_with('-') && !may_be_value {
            break;
        }
        may_be_value =
            word.starts_with('-') && !word.contains('=') && !is_switches && *word != "--rm";
    }
    false
}
