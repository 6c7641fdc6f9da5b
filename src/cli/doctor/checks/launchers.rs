//! Checks of the services, menu entries and Flatpaks that start a program with their own variables.

use clsteer::config::{Api, Rules};
use clsteer::gpu::{Compat, Gpu, Isa, PciAddress, addresses};
use clsteer::policy::env::driver_env;
use clsteer::policy::{AmdLists, Machine, Plan, RocrChanges, amd, nvidia};
use clsteer::sys::Env;
use clsteer::sys::text::quoted;

use crate::doctor::finding::{Finding, Id, Remedy};
use crate::doctor::subject::{Launched, Subject, describe_all};
use crate::sys::output::{quote, sudo_clsteer};
use crate::systemd::drop_in;
use crate::systemd::launcher::{Kind, Launcher};
use crate::systemd::unit::{Manager, Setting};

pub fn check_launchers(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for launched in &subject.launchers.all {
        let machine = &machine_of(launched, subject);
        let mut own = check_environment(launched, machine, subject);
        own.extend(access(launched, machine));
        // The drop-in could not give it what its own variables take away.
        if !own.iter().any(Finding::is_problem) {
            own.extend(rules(launched, machine, &subject.launchers.callers_rules));
        }
        findings.extend(own);
    }
    findings
}

/// With the variables that its program starts with, before any drop-in.
fn machine_of(Launched { launcher, .. }: &Launched, subject: &Subject) -> Machine {
    let inherited = match launcher.kind {
        Kind::MenuEntry | Kind::Flatpak => {
            driver_env(subject.shell.unwrap_or(&subject.machine.environment))
        }
        Kind::Service | Kind::UserService => Env::default(),
    };
    Machine {
        environment: launcher.add_to_env(inherited),
        amd_runtime: RocrChanges::default(),
        cuda: None,
        ..subject.machine.clone()
    }
}

/// As a sentence starts.
fn title(Launcher { kind, name, .. }: &Launcher) -> String {
    match kind {
        Kind::Service => format!("The service {name}"),
        Kind::UserService => format!("Your service {name}"),
        Kind::MenuEntry => format!("The menu entry {name}"),
        Kind::Flatpak if name == "global" => "Every Flatpak".into(),
        Kind::Flatpak => format!("The Flatpak {name}"),
    }
}

// Checks that a service can open the GPUs, and gets those that the rules choose.

pub fn access(Launched { launcher, .. }: &Launched, machine: &Machine) -> Option<Finding> {
    let (name, _) = launcher.unit().filter(|_| !launcher.missing_groups.is_empty())?;
    let groups = launcher.missing_groups.join(" ");
    let cause = format!(
        "{} runs as a user who may not open the GPUs' device files, for want of a group",
        title(launcher)
    );
    let finding = Finding::problem(Id::NoPermission, cause)
        .say(format!("Add SupplementaryGroups={groups} under [Service], and restart it:"))
        .run(format!("sudo systemctl edit {}", quote(name.to_string())));
    // NVIDIA's own files are open to all.
    Some(finding.only_a_note_if(machine.has_nvidia_gpus()))
}

pub fn rules(launched: &Launched, machine: &Machine, callers: &Rules) -> Option<Finding> {
    let Launched { launcher, rules, has_block } = launched;
    let (_, manager) = launcher.unit().filter(|_| !rules.is_disabled)?;
    let planned = gpus_under(rules, machine);
    // A block of its own says that someone has chosen for it.
    if manager == Manager::System && !has_block && !launcher.is_wrapped {
        let of_caller = gpus_under(callers, machine);
        let unwanted = planned.iter().filter(|gpu| !of_caller.contains(gpu));
        let unwanted: Vec<&Gpu> = unwanted.filter_map(|&gpu| machine.gpu_at(gpu)).collect();
        if !unwanted.is_empty() && callers.concerns_gpus() {
            return Some(beyond_callers_rules(launcher, &unwanted, &planned, machine));
        }
    }
    let bare = gpus_under(&Rules::default().with_apis(Some(Default::default())), machine);
    if launcher.is_steered || launcher.is_wrapped || !rules.concerns_gpus() || planned == bare {
        return None;
    }
    let hidden = bare.iter().filter(|gpu| !planned.contains(gpu));
    let hidden: Vec<&Gpu> = hidden.filter_map(|&gpu| machine.gpu_at(gpu)).collect();
    let effect = match hidden.is_empty() {
        true => "gets the GPUs in another order than the rules give".into(),
        false => format!("gets {}, which the rules hide", describe_all(&hidden)),
    };
    let cause = format!("{} is not steered, so in HIP or CUDA it {effect}", title(launcher));
    let mut finding =
        advise_steering(Finding::problem(Id::ServiceNotSteered, cause), launcher, false);
    if planned.is_empty() {
        finding = finding.say("The rules then leave it no GPU.");
        finding.remedies.clear();
    }
    Some(finding)
}

/// HIP's and then CUDA's.
fn gpus_under(rules: &Rules, machine: &Machine) -> Vec<PciAddress> {
    let plan = Plan::new(machine, rules, None);
    let mut gpus =
        if rules.steers(Api::Hip) { plan.amd.hip } else { AmdLists::unsteered(machine).hip };
    let of_cuda = if rules.steers(Api::Cuda) { plan.cuda } else { machine.cuda_gpus(rules) };
    gpus.extend(of_cuda.iter().flatten().map(|gpu| gpu.address));
    gpus
}

/// A user may well hide a card to leave it to the service. No one does so with an iGPU beside a card.
fn beyond_callers_rules(
    launcher: &Launcher,
    unwanted: &[&Gpu],
    planned: &[PciAddress],
    machine: &Machine,
) -> Finding {
    let cause = format!(
        "{} gets {}, which your own rules hide. A service reads only the system's",
        title(launcher),
        describe_all(unwanted)
    );
    let finding = Finding::problem(Id::ServiceNotSteered, cause);
    let kind = |gpu: &Gpu| machine.properties_of(gpu).kind;
    let mut all = planned.iter().filter_map(|&gpu| machine.gpu_at(gpu));
    let hides_igpus = unwanted.iter().all(|gpu| kind(gpu).is_integrated() == Some(true))
        && all.any(|gpu| kind(gpu).is_integrated() != Some(true));
    let addresses: Vec<String> = unwanted.iter().map(|gpu| gpu.address.to_string()).collect();
    let selector = if hides_igpus { "integrated".into() } else { addresses.join(",") };
    advise_hiding_from(finding, launcher, &selector, hides_igpus).only_a_note_if(!hides_igpus)
}

pub fn advise_hiding_from(
    finding: Finding,
    launcher: &Launcher,
    selector: &str,
    hides_igpus: bool,
) -> Finding {
    let app = quote(launcher.name.trim_end_matches(".service"));
    let finding = finding
        .say("If it is to go without:")
        .run(format!("{} hide --app {app} {selector}", sudo_clsteer()));
    advise_steering(finding, launcher, hides_igpus)
}

pub fn advise_steering(mut finding: Finding, launcher: &Launcher, hides_igpus: bool) -> Finding {
    let Some((name, manager)) = launcher.unit() else { return finding };
    if !launcher.is_steered {
        finding = finding.run(drop_in::install_command(&name, manager));
    }
    let restart = drop_in::restart_command(&name, manager);
    finding.run(restart).remedy(Remedy::Steer { name, manager, hides_igpus })
}

// Checks of the GPUs' variables that a launcher sets.

pub fn check_environment(
    launched: &Launched,
    machine: &Machine,
    subject: &Subject,
) -> Vec<Finding> {
    let of_setting = |setting: &Setting| {
        let mut finding = if setting.name.starts_with(amd::OVERRIDE) {
            of_override(setting, launched, machine, subject)
        } else {
            of_list(setting, launched, machine)
        }?;
        finding.blamed.push(setting.name.clone());
        Some(finding)
    };
    launched.launcher.env.iter().filter_map(of_setting).collect()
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
    let (of_rocr, environment) = (machine.rocr_gpus(), &machine.environment);
    let (api, offered, left) = match name.as_str() {
        amd::ROCR_VISIBLE_DEVICES => {
            ("AMD's runtime", amd::numbered(&machine.gpus).len(), of_rocr.len())
        }
        nvidia::CUDA_VISIBLE_DEVICES if machine.has_nvidia_gpus() => {
            let offered = machine.gpus.iter().filter(|gpu| gpu.has_nvidia_driver()).count();
            ("CUDA", offered, machine.cuda_gpus(&launched.rules)?.len())
        }
        amd::GPU_DEVICE_ORDINAL => {
            ("AMD's OpenCL", of_rocr.len(), amd::apply_mask(&of_rocr, Some(value)).len())
        }
        _ if amd::hip_mask_name(environment) == Some(name) => {
            ("HIP", of_rocr.len(), amd::visible_to_hip(&of_rocr, environment).len())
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
    let is_global = name == amd::OVERRIDE;
    let is_read_for = |gpu: &&Gpu| {
        let own = amd::node_number(&machine.hardware, gpu.address).map(amd::node_override);
        let own = own.filter(|own| machine.reads_node_overrides() && machine.environment.has(own));
        own.map_or(is_global, |own| own == *name)
    };
    let seen = amd::visible_to_hip(&machine.rocr_gpus(), &machine.environment);
    let mut gpus: Vec<&Gpu> = seen.iter().copied().filter(is_read_for).collect();
    if gpus.is_empty() || (!is_global && value == amd::NO_OVERRIDE) {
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
    gpus.retain(|gpu| gpu.isa.is_some_and(|own| isa.compat_with(own) == Compat::None));
    let plan = Plan::new(machine, &launched.rules, None);
    let is_spared = |gpu: &&Gpu| {
        plan.rocr_changes.isa_at(gpu.address).is_some() || !plan.amd.hip.contains(&gpu.address)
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
            advise_steering(finding, launcher, false)
        }
        // The installed library cures its OpenCL.
        Kind::MenuEntry if plan_cures => finding
            .say("For HIP, put `clsteer run --` before the program in that line.")
            .only_a_note_if(subject.is_installed() && !subject.has_api(Api::Hip)),
        Kind::Flatpak if !fitting.is_empty() => {
            let list = amd::rocr_mask_for(&fitting, &machine.gpus);
            let mut command =
                format!("flatpak override --user --env={}={list}", amd::ROCR_VISIBLE_DEVICES);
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
        flatpaks.has_extension && flatpaks.unsteered.iter().all(|app| app.id != flatpak.name)
    })
}
