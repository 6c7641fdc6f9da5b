//! The `clsteer` command. It shares the library's code for identity and rules, so that what it
//! shows is what programs see.
//!
//! This file is its table of contents. Each folder is one feature, and uses only the modules that are
//! declared before it. Where a feature needs something of a later one, this file passes it in.

#![deny(unsafe_code)]

// What every command starts from.
mod args;
mod error;

mod sys;

mod context;

// The machine, and what the rules make of it.
mod probe;

mod list;

// Changing the rules, and starting programs under them.
mod edit;

mod lease;

mod launch;

// Making all programs follow the rules.
mod install;

mod systemd;

mod flatpak;

mod container;

// Finding what is wrong.
mod doctor;

mod report;

/// The command's parsers and what they work on, for the fuzz targets in `tests/fuzz`.
pub mod parsers {
    pub use super::args::Format;
    pub use super::doctor::launchers;
    pub use super::doctor::scan::FullScan;
    pub use super::edit::document::{self, Change, Edit, TargetApp};
    pub use super::flatpak::overrides;
    pub use super::launch::env;
    pub use super::lease::holders::Leases;
    pub use super::lease::lock_file::{LockFile, make_file};
    pub use super::probe::resolved::Resolved;
    pub use super::probe::scan::Scan;
    pub use super::probe::shell_files;
    pub use super::probe::stable_selector::stable_selector;
    pub use super::sys::unit_name::UnitName;
    pub use super::sys::users::Account;
    pub use super::systemd::drop_in;
    pub use super::systemd::launcher::Launcher;
    pub use super::systemd::services::unit_in;
    pub use super::systemd::unit::{Manager, Setting, Unit};
}

use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use crate::config::Key;
use crate::sys::text::quoted;
use crate::sys::{Env, logging};

use args::{Arguments, Command, Format};
use container::Engine;
use context::Context;
use doctor::other_program::OtherProgram;
use error::{Failure, Result};
use launch::{env, run};
use lease::holders::Leases;
use lease::keeper;
pub use sys::process::remember_inherited_signals;
use sys::unit_name::UnitName;
use sys::users::Invoker;
use sys::{output, process};
use systemd::helper;
use systemd::unit::Manager;

/// Reads the arguments, runs the command, and prints its error.
pub fn main() -> ExitCode {
    process::allow_waiting_for_children();
    match Arguments::read().and_then(|arguments| execute(&arguments.command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            failure.lines.iter().for_each(output::tell);
            failure.status.into()
        }
    }
}

fn execute(command: &Command) -> Result {
    // A lease's keeper starts with every job, and has no use for the rules.
    if let Command::KeepLease = command {
        keeper::keep(std::io::stdout().as_fd());
    }
    // What a probe writes to standard error is taken for its driver's message.
    if !matches!(command, Command::Probe) {
        logging::init_for_command(&Env::current());
    }
    let mut context = Context::new(command, Invoker::new(Env::current()));
    probe::flags::resolve(&mut context, command)?;
    let context = &context;
    let features = &[systemd::install::FEATURE, flatpak::install::FEATURE];
    let installer = install::Installer { context, features };
    match command {
        Command::List { json, machine, .. } => list(context, *json, machine.as_deref()),
        Command::Run { share, command, .. } => {
            let has_flatpak_extension =
                || flatpak::extension::is_installed(&flatpak::apps::Installations::new(None, None));
            run::run(context, share, command, has_flatpak_extension)
        }
        Command::Env { format: Format::Docker, .. } => {
            container::print_flags(context, Engine::Docker)
        }
        Command::Env { format: Format::Podman, .. } => {
            container::print_flags(context, Engine::Podman)
        }
        Command::Env { format, login: true, .. } => env::print_for_login(context, *format),
        Command::Env { format, .. } => env::print(context, *format),

        Command::Hide(rule) => after_edit(context, edit::save(context, Key::Hide, rule)?),
        Command::Pin(rule) => after_edit(context, edit::save(context, Key::Only, rule)?),
        Command::Show(rule) => after_edit(context, edit::save(context, Key::Show, rule)?),
        Command::Override(rule) => after_edit(context, edit::save_override(context, rule)?),
        Command::Reset { all: false, scope } => after_edit(context, edit::reset(context, scope)?),
        Command::Reset { all: true, scope } => {
            after_edit(context, edit::reset_all(context, scope)?)
        }

        Command::Doctor { fix, .. } if fix.fix => doctor::fix(installer, fix),
        Command::Doctor { json, pid: Some(pid), .. } => {
            doctor::check_program(context, OtherProgram::from_pid(*pid, context)?, *json)
        }
        Command::Doctor { json, service: Some(name), .. } => doctor::check_program(
            context,
            OtherProgram::from_service(&unit_name(name)?, context)?,
            *json,
        ),
        Command::Doctor { json, machine, .. } => doctor::check(context, *json, machine.as_deref()),

        Command::Install { service: Some(name), target, .. } => {
            systemd::install::install(installer, target, &unit_name(name)?)
        }
        Command::Install { flatpak: true, target, .. } => {
            flatpak::install::install(installer, target)
        }
        Command::Install { exclusive, apis, unattended, target, .. } => {
            install::install(installer, target, *exclusive, apis, *unattended)
        }
        Command::Uninstall { flatpak: true, target, .. } => {
            flatpak::install::uninstall(context, target)
        }
        Command::Uninstall { service: Some(name), target, .. } => {
            systemd::install::uninstall(context, target, &unit_name(name)?)
        }
        Command::Uninstall { target, .. } => install::uninstall(installer, target),

        Command::Report { keep_ids } => report::report(context, *keep_ids),
        Command::Completions { shell } => output::print(args::completion_script(*shell)),
        Command::Man { directory: None } => output::print(args::man_page()?),
        Command::Man { directory: Some(directory) } => args::write_man_pages(directory),

        // The hidden commands, which only clsteer and its units run.
        Command::ServiceStart { user, child, unit, file } => {
            let manager = if *user { Manager::User } else { Manager::System };
            match child {
                true => helper::answer(context, &unit_name(unit)?, manager),
                false => helper::prepare(context, &unit_name(unit)?, manager, file),
            }
        }
        Command::KeepLease => Ok(()),
        Command::Probe => probe::child::serve(&context.env),
    }
}

/// `clsteer list`, with what the later features add: leases, and whether this shell has the rules.
fn list(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    let resolved = &list::resolve(context, machine_file)?;
    let is_this_machine = machine_file.is_none();
    let leases =
        if is_this_machine { Leases::read(resolved, &context.env) } else { Leases::default() };
    if as_json {
        list::json::print(resolved, &leases.holders, &leases.waiters)?;
    } else {
        list::table::print(resolved, &leases.notes())?;
        if is_this_machine {
            launch::not_applied::print(context, resolved)?;
        }
    }
    list::warn_of_problems(resolved);
    edit::apps::warn_if_no_block(context.flags.app.as_deref(), &context.env);
    if is_this_machine {
        list::warn_of_ignored_filenames(resolved, &context.env);
    }
    list::exit_status(resolved)
}

fn unit_name(text: &str) -> Result<UnitName> {
    text.parse().map_err(|error| Failure::usage(format!("--service {}: {error}", quoted(text))))
}

/// Passes an edit of a config file on to all that keep a copy of the rules, and has each feature
/// say what it means there.
fn after_edit(context: &Context, edited: edit::Edited) -> Result {
    let (edit::Edited { path, scope, .. }, env) = (&edited, &context.env);
    systemd::user_managers::renew(path, env);
    flatpak::install::update_rules(path)?;
    let is_flatpak = edited.adds_rule() && flatpak::apps::check_reach(path, scope, context)?;
    let rules = edit::report::effect(context, &edited)?;
    launch::login::report_edit(context, &rules)?;
    if edited.may_change_gpus(&context.rules, &rules) {
        systemd::services::report_edit(path, scope.app.as_deref(), context)?;
    }
    if let Some(name) = scope.app.as_ref().filter(|_| edited.adds_rule()) {
        let is_known = || is_flatpak || systemd::services::exists(name, &context.invoker);
        edit::report::warn_if_no_such_program(name, env, is_known);
    }
    Ok(())
}
