//! Reads what a login needs to know about this host. [`Login`] decides what it exports.

use std::path::Path;

use clsteer::config::Rules;
use clsteer::host::{Changes, Variables};
use clsteer::inventory::{Access, Detail, Hardware, id_files};
pub use clsteer::plan::login::enables_vulkan_layer;
use clsteer::plan::login::{self, Login};
use clsteer::plan::{Machine, Plan};

use crate::survey::{self, Prober};

/// In seconds. A library that hangs as it is loaded must not hold a login up.
const PROBE_TIMEOUT: &str = "3";

/// Slurm's and PBS's commands for submitting a job.
const SUBMIT_COMMANDS: [&str; 2] = ["sbatch", "qsub"];
/// Other programs are called `flux` too, so that scheduler is known by its configuration.
const FLUX_CONFIG: &str = "/etc/flux";

/// What a login with this environment exports now.
pub fn variables(rules: &Rules, inherited: &Variables) -> Changes {
    let machine = match login::may_steer_hip_or_cuda(rules, inherited) {
        true => read_machine(rules, inherited),
        false => Machine::new(Hardware::default(), inherited),
    };
    plan(&machine, rules, inherited).changes
}

/// What a login on this host exports, for a machine that has been read already.
pub fn plan(machine: &Machine, rules: &Rules, variables: &Variables) -> Login {
    Login::new(machine, rules, is_submit_host(variables))
}

/// The command that gives a running shell the environment of a login.
pub fn command_for_this_shell(variables: &Variables) -> &'static str {
    match variables.path("SHELL") {
        Some(shell) if shell.ends_with("fish") => "clsteer env --login --format fish | source",
        _ => "eval \"$(clsteer env --login)\"",
    }
}

pub fn is_submit_host(variables: &Variables) -> bool {
    let is_on_path = |command: &&str| which::which_in(command, variables.raw("PATH"), "/").is_ok();
    SUBMIT_COMMANDS.iter().any(is_on_path) || Path::new(FLUX_CONFIG).exists()
}

/// Reads the machine without waking a GPU, unless the login may export a mask for it.
fn read_machine(rules: &Rules, inherited: &Variables) -> Machine {
    let mut hardware = Hardware::read(inherited.sysfs(), Detail::Quick);
    if rules.needs_models() {
        hardware.models = id_files::names_for(&hardware.ids());
    }
    let mut machine = Machine::new(with_access(hardware), inherited);
    if login::needs_nvidia_uuids(&machine, rules) {
        let hardware = survey::of_kernel(rules, inherited).machine.hardware;
        machine = machine.on(with_access(hardware));
    }

    // Without an answer we go by a current runtime.
    let mut for_probe = inherited.clone();
    for_probe.set("CLSTEER_PROBE_TIMEOUT", PROBE_TIMEOUT);
    if rules.apis.is_some() {
        let _ = survey::ask_rocr_for_its_age(&mut machine, rules, &for_probe);
    } else if !rules.isa_rules().is_empty()
        && !login::ruled_isas(&Plan::new(&machine, rules, None), &machine, rules).is_empty()
    {
        let answer = Prober::new(&for_probe).and_then(|prober| prober.has_node_overrides());
        machine.has_node_overrides = answer.ok().flatten();
    }
    machine
}

/// Counts every device file as accessible, as a seat's user is given them only as the desktop starts.
fn with_access(mut hardware: Hardware) -> Hardware {
    let of_nvidia = hardware.nvidia.iter_mut().map(|gpu| &mut gpu.access);
    let of_pci = hardware.pci.iter_mut().map(|device| &mut device.access);
    let of_kfd = hardware.kfd.iter_mut().map(|node| &mut node.access);
    for access in of_nvidia.chain(of_pci).chain(of_kfd) {
        access.take_if(|access| *access == Access::Denied);
    }
    hardware
}
