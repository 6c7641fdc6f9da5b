//! The `clsteer` command. It shares the library's identity and rules code, so that what it
//! shows is what programs see.

#![deny(unsafe_code)]

mod arguments;
mod atomic;
mod doctor;
mod edit;
mod failure;
mod flags;
mod install;
mod lease;
mod list;
mod machine_file;
mod manual;
mod output;
mod report;
mod run;
mod survey;
#[allow(unsafe_code)]
mod system;

use std::process::ExitCode;

use arguments::{Arguments, Command};
use edit::Change;
use failure::Result;

/// The library, built without the command's dependencies.
const LIBRARY: &[u8] = include_bytes!(env!("CLSTEER_LIBRARY"));

fn main() -> ExitCode {
    match Arguments::read().and_then(|arguments| execute(arguments.command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn execute(command: Command) -> Result {
    match command {
        Command::List { json, machine, flags } => list::list(json, machine.as_deref(), &flags),
        Command::Run { flags, lease, command } => run::run(&flags, &lease, &command),
        Command::Env { flags } => run::print_environment(&flags),
        Command::Hide { selector, scope } => edit::edit(Change::Hide, &selector.join(" "), &scope),
        Command::Pin { selector, scope } => edit::edit(Change::Pin, &selector.join(" "), &scope),
        Command::Reset { scope } => edit::edit(Change::Reset, "", &scope),
        Command::Doctor { json, machine } => doctor::doctor(json, machine.as_deref()),
        Command::Install { exclusive, target } => install::install(&target, exclusive),
        Command::Uninstall { target } => install::uninstall(&target),
        Command::Report => report::report(),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man(directory.as_deref()),
        Command::Probe { libraries } => survey::child::answer(&libraries),
    }
}
