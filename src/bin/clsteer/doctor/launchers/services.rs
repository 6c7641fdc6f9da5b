//! Checks that a service can open the GPUs, and gets those that the rules choose.

use clsteer::config::{Api, Rules};
use clsteer::inventory::{Gpu, PciAddress};
use clsteer::plan::{AmdLists, Machine, Plan};

use super::{Launched, title};
use crate::doctor::finding::{Finding, Remedy};
use crate::doctor::id::Id;
use crate::doctor::subject::describe_all;
use crate::service::{Manager, drop_in};
use crate::survey::launchers::Launcher;
use crate::system::shell::{quote, sudo_clsteer};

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
    Some(finding.only_a_note_if(machine.has_nvidias()))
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
        if !unwanted.is_empty() && callers.concern_gpus() {
            return Some(beyond_callers_rules(launcher, &unwanted, &planned, machine));
        }
    }
    let bare = gpus_under(&Rules { apis: Some(Default::default()), ..Rules::default() }, machine);
    if launcher.is_steered || launcher.is_wrapped || !rules.concern_gpus() || planned == bare {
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
    let of_cuda = if rules.steers(Api::Cuda) { plan.cuda } else { machine.gpus_of_cuda(rules) };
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
    let kind = |gpu: &Gpu| machine.facts_of(gpu).kind;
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
