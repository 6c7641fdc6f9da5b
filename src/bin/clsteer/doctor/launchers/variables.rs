//! Checks of the GPUs' variables that a launcher sets.

use clsteer::config::Api;
use clsteer::host::text::quoted;
use clsteer::inventory::{Fit, Gpu, Isa, addresses};
use clsteer::plan::{Machine, Plan, cuda, hip, rocr};

use super::{Launched, services, title};
use crate::doctor::finding::Finding;
use crate::doctor::id::Id;
use crate::doctor::subject::{Subject, describe_all};
use crate::service::{Setting, drop_in};
use crate::survey::launchers::{Kind, Launcher};
use crate::system::shell::quote;

pub fn check(launched: &Launched, machine: &Machine, subject: &Subject) -> Vec<Finding> {
    let of_setting = |setting: &Setting| {
        let mut finding = if setting.name.starts_with(rocr::OVERRIDE) {
            of_override(setting, launched, machine, subject)
        } else {
            of_list(setting, launched, machine)
        }?;
        finding.blamed.push(setting.name.clone());
        Some(finding)
    };
    launched.launcher.variables.iter().filter_map(of_setting).collect()
}

fn opening(setting: &Setting, launcher: &Launcher) -> String {
    let Setting { name, value, .. } = setting;
    format!("{} gets {name}={} from {}", title(launcher), quoted(value), setting.place())
}

fn advise_editing(finding: Finding, advice: &str, launcher: &Launcher) -> Finding {
    match launcher.unit() {
        Some((name, manager)) => {
            finding.say(format!("{advice} Then:")).run(drop_in::restart_command(&name, manager))
        }
        None => finding.say(advice),
    }
}

fn of_list(setting: &Setting, launched: &Launched, machine: &Machine) -> Option<Finding> {
    let Setting { name, value, .. } = setting;
    // That is how one asks for no GPU.
    if value.is_empty() || value == "-1" {
        return None;
    }
    let (of_rocr, environment) = (machine.gpus_of_rocr(), &machine.environment);
    let (api, offered, left) = match name.as_str() {
        rocr::VISIBLE_DEVICES => {
            ("AMD's runtime", rocr::numbered(&machine.gpus).len(), of_rocr.len())
        }
        cuda::VISIBLE_DEVICES if machine.has_nvidias() => {
            let offered = machine.gpus.iter().filter(|gpu| gpu.is_nvidias_own()).count();
            ("CUDA", offered, machine.gpus_of_cuda(&launched.rules)?.len())
        }
        rocr::OPENCL_VISIBLE_DEVICES => {
            ("AMD's OpenCL", of_rocr.len(), rocr::filter(&of_rocr, Some(value)).len())
        }
        _ if hip::list_variable(environment) == Some(name) => {
            ("HIP", of_rocr.len(), hip::visible(&of_rocr, environment).len())
        }
        _ => return None,
    };
    if left == offered || left == value.split_terminator(',').count() {
        return None;
    }
    let cause = format!(
        "{}. The list ends at the first entry that names no GPU, so {api} has {} of its {offered}",
        opening(setting, launched.launcher),
        if left == 0 { "none".into() } else { left.to_string() }
    );
    let finding = Finding::problem(Id::VariableHidesGpus, cause).only_a_note_if(left > 0);
    Some(advise_editing(finding, "Remove or correct it there.", launched.launcher))
}

fn of_override(
    setting: &Setting,
    launched: &Launched,
    machine: &Machine,
    subject: &Subject,
) -> Option<Finding> {
    let (Setting { name, value, .. }, launcher) = (setting, launched.launcher);
    let is_global = name == rocr::OVERRIDE;
    let is_read_for = |gpu: &&Gpu| {
        let own = rocr::node_number(&machine.hardware, gpu.address).map(rocr::node_override);
        let own = own.filter(|own| machine.reads_node_overrides() && machine.environment.has(own));
        own.map_or(is_global, |own| own == *name)
    };
    let seen = hip::visible(&machine.gpus_of_rocr(), &machine.environment);
    let mut gpus: Vec<&Gpu> = seen.iter().copied().filter(is_read_for).collect();
    if gpus.is_empty() || (!is_global && value == rocr::NO_OVERRIDE) {
        return None;
    }
    let Some(isa) = Isa::from_override(value) else {
        let cause = format!(
            "{}. AMD's runtime takes three decimal numbers such as 11.0.0, and otherwise silently \
             shows no device",
            opening(setting, launcher)
        );
        let finding = Finding::problem(Id::MalformedOverride, cause);
        return Some(advise_editing(finding, "Remove or correct it there.", launcher));
    };
    gpus.retain(|gpu| gpu.isa.is_some_and(|own| isa.fit_on(own) == Fit::No));
    let plan = Plan::new(machine, &launched.rules, None);
    let is_spared = |gpu: &&Gpu| {
        plan.amd_start.isa_at(gpu.address).is_some() || !plan.amd.hip.contains(&gpu.address)
    };
    let plan_cures = launched.rules.steers(Api::Hip) && gpus.iter().all(is_spared);
    if gpus.is_empty() || launcher.is_wrapped || (launcher.is_steered && plan_cures) {
        return None;
    }
    let cause = format!(
        "{}. Code for {isa} does not run on {}, and a program that picks such a GPU may crash",
        opening(setting, launcher),
        describe_all(&gpus)
    );
    let finding = Finding::problem(Id::IncompatibleOverride, cause);
    let mut fitting = addresses(&seen);
    fitting.retain(|gpu| !addresses(&gpus).contains(gpu));
    Some(match launcher.kind {
        Kind::Service | Kind::UserService if plan_cures && !plan.amd.hip.is_empty() => {
            services::advise_steering(finding, launcher, false)
        }
        // The installed library cures its OpenCL.
        Kind::MenuEntry if plan_cures => finding
            .say("For HIP, put `clsteer run --` before the program in that line.")
            .only_a_note_if(subject.is_installed() && !subject.has_api(Api::Hip)),
        Kind::Flatpak if !fitting.is_empty() => {
            let list = rocr::list_naming(&fitting, &machine.gpus);
            let mut command =
                format!("flatpak override --user --env={}={list}", rocr::VISIBLE_DEVICES);
            if launcher.name != "global" {
                command += &format!(" -- {}", quote(&launcher.name));
            }
            let finding = finding.say("To leave it only the GPUs that the override fits:");
            finding.run(command).only_a_note_if(plan_cures && has_library(launcher, subject))
        }
        _ => advise_editing(finding, "Remove it there.", launcher),
    })
}

/// It then cures the Flatpak's OpenCL.
fn has_library(flatpak: &Launcher, subject: &Subject) -> bool {
    let flatpaks = subject.setup.and_then(|setup| setup.flatpak.as_ref());
    flatpaks.is_some_and(|flatpaks| {
        flatpaks.has_extension && flatpaks.unreached.iter().all(|app| app.id != flatpak.name)
    })
}
