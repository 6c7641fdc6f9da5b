//! Finds the services that use GPUs, and tells what an edit of the rules means for them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::config::load::SYSTEM_FILE;
use crate::config::parse::app_matches;
use crate::sys::Env;
use crate::sys::fs::entries;
use crate::sys::text::file_name;

use super::drop_in;
use super::launcher::{Launcher, is_mask_or_override};
use super::unit::{Manager, Unit, Units};
use crate::cli::context::Context;
use crate::cli::error::Result;
use crate::cli::sys::output;
use crate::cli::sys::unit_name::UnitName;
use crate::cli::sys::users::{AsUser, Invoker};

/// Services that are known to use GPUs, by the unit's name or the start of the program's.
const KNOWN: [&str; 10] = [
    "ollama",
    "llama-server",
    "llama.cpp",
    "llama-cpp",
    "llama-swap",
    "boinc",
    "fah-client",
    "fahclient",
    "foldingathome",
    "jellyfin",
];
/// Services that start other users' programs, which must keep their own rules.
const STARTS_OTHERS: [&str; 10] =
    ["atd", "cron", "crond", "cronie", "display-manager", "pbs", "slurmd", "ssh", "sshd", "user"];
/// Container engines, whose units' environment variables do not reach a container.
const ENGINES: [&str; 4] = ["containerd", "docker", "dockerd", "podman"];
/// The device files of computing. A render node would not do, as every desktop holds one.
const COMPUTE_FILES: [&str; 2] = ["/dev/kfd", "/dev/nvidia-uvm"];

/// The services of the system and of the invoker that use a GPU, or are likely to.
pub fn with_gpus(invoker: &Invoker) -> Vec<Launcher> {
    if !is_this_machine(&invoker.env) {
        return Vec::new();
    }
    let computing = units_that_compute();
    let mut found = with_gpus_in(&Units::for_system(Path::new("/")), &computing);
    if let Some(units) = Units::for_user(invoker) {
        // The user's units name files that we read, so root must not lend its rights.
        let _as_user = invoker.is_under_sudo().then(|| AsUser::new(invoker.uid));
        found.extend(with_gpus_in(&units, &computing));
    }
    found
}

/// Prints what an edit of this config file means for the service that is furthest from obeying it.
pub fn report_edit(path: &Path, app: Option<&str>, context: &Context) -> Result {
    let mut services = with_gpus(&context.invoker);
    if let Some(app) = app {
        let is_named = |service: &Launcher| {
            service.unit().is_some_and(|(name, _)| app_matches(app, name.stem()))
        };
        // A name that is no program of the user's may be that of a service's worker.
        if services.iter().any(is_named) || which::which(app).is_ok() {
            services.retain(is_named);
        }
    }
    let reads_it = |manager| manager == Manager::User || path == Path::new(SYSTEM_FILE);
    let is_steered = |service: &Launcher| service.is_steered || service.is_wrapped;
    let all = services.iter().filter_map(|service| Some((is_steered(service), service.unit()?)));
    let furthest = all.min_by_key(|&(is_steered, (_, manager))| (reads_it(manager), is_steered));
    let Some((is_steered, (name, manager))) = furthest else { return Ok(()) };
    let install = drop_in::install_command(&name, manager);
    let mut line = match (reads_it(manager), is_steered) {
        (true, true) => format!("{name} follows the rule from its next start"),
        (true, false) => format!("For HIP and CUDA in {name}: {install}"),
        (false, true) => {
            format!("{name} does not read that file; repeat this with sudo and --system")
        }
        (false, false) => format!(
            "{name} does not read that file; repeat this with sudo and --system, and run: {install}"
        ),
    };
    if services.len() > 1 {
        line += "  # `clsteer doctor` names the other services";
    }
    output::print_line(line)
}

/// False under `CLSTEER_SYSFS`, whose GPUs no program of this machine uses.
pub fn is_this_machine(env: &Env) -> bool {
    env.path("CLSTEER_SYSFS").is_none()
}

/// Whether there is a service of this name.
pub fn exists(name: &str, invoker: &Invoker) -> bool {
    name.parse::<UnitName>().is_ok_and(|name| Units::for_unit(&name, None, invoker).has(&name))
}

/// Finds a process's service in its `/proc/PID/cgroup`, such as `0::/system.slice/ollama.service`.
pub fn unit_in(cgroups: &str) -> Option<(UnitName, Manager)> {
    let mut lines = cgroups.lines();
    let path = lines.find(|line| line.starts_with("0::") || line.contains(":name=systemd:"))?;
    let unit =
        path.rsplit('/').find(|part| part.ends_with(".service") || part.ends_with(".scope"))?;
    let manager = if path.contains("/user@") { Manager::User } else { Manager::System };
    Some((UnitName::from_file_name(unit)?, manager))
}

fn with_gpus_in(units: &Units, computing: &[(UnitName, Manager)]) -> Vec<Launcher> {
    let uses_gpus = |unit: &&Unit| {
        // A desktop's own services hold GPUs for the programs that the user starts.
        let is_desktops =
            unit.manager == Manager::User && !unit.files[0].starts_with(&units.own_directory);
        unit.is_steered
            || is_known(unit)
            || (!is_desktops && computing.contains(&(unit.name.clone(), unit.manager)))
            || !unit.assignments(is_mask_or_override).is_empty()
    };
    let loaded = units.loaded();
    let own_programs = loaded.iter().filter(|unit| runs_its_own_program(unit));
    own_programs.filter(uses_gpus).map(Launcher::from_unit).collect()
}

fn program_name(unit: &Unit) -> String {
    file_name(unit.command()[0]).to_lowercase()
}

fn runs_its_own_program(unit: &Unit) -> bool {
    !STARTS_OTHERS.contains(&unit.name.prefix())
        && unit.name.prefix() != drop_in::HELPER
        && !unit.name.prefix().starts_with("nvidia-")
        && !ENGINES.contains(&program_name(unit).as_str())
}

fn is_known(unit: &Unit) -> bool {
    let (name, program) = (unit.name.prefix().to_lowercase(), program_name(unit));
    KNOWN.iter().any(|known| name == *known || program.starts_with(known))
}

/// The units with a process that computes on a GPU. Only root sees other users' processes.
fn units_that_compute() -> Vec<(UnitName, Manager)> {
    let is_for_computing = |descriptor: PathBuf| {
        descriptor
            .read_link()
            .is_ok_and(|path| COMPUTE_FILES.iter().any(|file| path == Path::new(file)))
    };
    let holds_a_gpu = |process: &Path| entries(&process.join("fd")).any(is_for_computing);
    let processes = entries(Path::new("/proc")).filter(|process| holds_a_gpu(process));
    processes
        .filter_map(|process| unit_in(&fs::read_to_string(process.join("cgroup")).ok()?))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_belongs_to_the_innermost_unit_of_its_cgroup() {
        let user = "0::/user.slice/user-1000.slice/user@1000.service/app.slice";
        for (cgroups, expected) in [
            ("0::/system.slice/a.service/worker".into(), Some(("a.service", false))),
            (
                "3:cpu:/\n1:name=systemd:/system.slice/a@1.service".into(),
                Some(("a@1.service", false)),
            ),
            (format!("{user}/a.service"), Some(("a.service", true))),
            (format!("{user}/terminal.scope"), None),
        ] {
            let found = unit_in(&cgroups);
            let found = found.map(|(name, manager)| (name.to_string(), manager == Manager::User));
            assert_eq!(found, expected.map(|(name, is_users)| (name.to_owned(), is_users)));
        }
    }
}
