//! Checks that each installed rocBLAS has code for the ISA that its programs get, and chooses an
//! override where it has none.

use std::collections::BTreeSet;

use crate::config::load::SYSTEM_FILE;
use crate::config::{Api, IsaRule, IsaTarget, Key, Origin, Rules};
use crate::gpu::{Compat, Gpu, Isa, Kind, Needs};
use crate::policy::login::Login;
use crate::policy::{Machine, Plan, amd};
use crate::sys::Env;

use super::launchers;
use crate::cli::doctor::finding::{Finding, Id, Severity, Symptom};
use crate::cli::doctor::fix::ConfigEdit;
use crate::cli::doctor::rocblas::{Owner, Rocblas};
use crate::cli::doctor::subject::{LauncherRules, Subject, describe, joined};
use crate::cli::edit::overrides::before_present;
use crate::cli::launch::login::command_for_this_shell;
use crate::cli::probe::prober::ProbeResult;
use crate::cli::sys::output::{quote, sudo_clsteer};
use crate::cli::systemd::unit::Manager;

/// Some programs that use rocBLAS: those of a shell, or one service.
struct Programs<'s> {
    copies: Vec<&'s Rocblas>,
    /// With their environment, but for clsteer's exports.
    machine: Machine,
    rules: &'s Rules,
    service: Option<&'s LauncherRules>,
    now: Isas,
    /// After a login, or with the service's drop-in.
    later: Isas,
}

/// The ISAs that programs get in one environment.
struct Isas {
    /// Each of HIP's GPUs, with the ISA that the runtime presents.
    by_runtime: Vec<(Gpu, Isa)>,
    /// The global override, which is the only one that ollama's own check reads.
    global: Option<Isa>,
}

/// Finds the GPUs that a rocBLAS has no code for. Alike GPUs are one finding.
pub fn missing_code(subject: &Subject) -> Vec<Finding> {
    let mut findings = Vec::new();
    for programs in Programs::all(subject) {
        let mut chips = BTreeSet::new();
        for (gpu, _) in
            programs.now.by_runtime.iter().filter(|(gpu, _)| programs.is_for(gpu, subject))
        {
            if gpu.isa.is_some_and(|own| chips.insert(own)) {
                findings.extend(check_gpu(gpu, &programs, subject));
            }
        }
    }
    findings
}

/// Finds an override for a GPU whose own ISA every rocBLAS serves.
pub fn needless_override(subject: &Subject) -> Option<Finding> {
    let (copies, hip) = (copies(subject), subject.observation(Api::Hip)?);
    let gpus = Isas::seen(&hip.now, subject.env(), subject).by_runtime;
    let mut overridden = Vec::from_iter(gpus.iter().filter(|(gpu, isa)| gpu.isa != Some(*isa)));
    // Programs on a card do not suffer from what rocBLAS lacks for an iGPU beside it.
    if gpus.iter().any(|(gpu, _)| gpu.kind != Kind::Integrated) {
        overridden.retain(|(gpu, _)| gpu.kind != Kind::Integrated);
    }
    let is_served = |gpu: &Gpu| gpu.isa.is_some_and(|own| copies.iter().all(|it| it.serves(own)));
    let rule_for = |gpu| subject.rules.isa_rule_for(&subject.properties(gpu));
    let (gpu, isa) = overridden.iter().find(|(gpu, _)| is_served(gpu) && !copies.is_empty())?;
    let cause = format!(
        "{} is compiled as {isa}, but every installed rocBLAS now works with its own {}",
        describe(gpu),
        gpu.isa?
    );
    let finding = Finding::note(Id::NeedlessOverride, cause)
        .symptoms([Symptom::NeedlessOverride])
        .say("Unless another program needs the override, you can drop it.");
    match rule_for(gpu) {
        // The override is then only left over from the last login.
        Some(rule) if rule.value.target == IsaTarget::Native => None,
        Some(rule) if rule.origin.line().is_some() => {
            let is_systems =
                matches!(&rule.origin, Origin::Line(path, _) if path.starts_with("/etc/clsteer"));
            let command = if is_systems { sudo_clsteer() } else { "clsteer".into() };
            Some(finding.suggest(format!("{command} override {} native", gpu.isa?)))
        }
        Some(rule) => Some(subject.advise_editing_rule(finding, &rule.origin)),
        None if overridden.iter().all(|(gpu, _)| is_served(gpu)) => {
            let name = variable_for(gpu, subject.machine())?;
            Some(subject.advise_unsetting(finding, &name))
        }
        None => None,
    }
}

fn copies(subject: &Subject) -> &[Rocblas] {
    subject.setup().map_or(&[], |setup| &setup.rocblas)
}

/// The user's environment variable that overrides this GPU's ISA.
fn variable_for(gpu: &Gpu, machine: &Machine) -> Option<String> {
    match machine.node_override_for(gpu) {
        Some(_) => amd::node_number(&machine.hardware, gpu.address).map(amd::node_override),
        None => machine.asked_isa(gpu).map(|_| amd::OVERRIDE.into()),
    }
}

fn check_gpu(gpu: &Gpu, programs: &Programs, subject: &Subject) -> Option<Finding> {
    let (own, lacking) = (gpu.isa?, programs.now.lacking(gpu, &programs.copies));
    let isa = programs.now.failing_isa(gpu, lacking.first()?)?;
    // Other checks report an incompatible override, and a GPU that should be hidden.
    let plan = Plan::new(&programs.machine, programs.rules, None);
    if isa.compat_with(own) == Compat::None || !plan.amd.hip.contains(&gpu.address) {
        return None;
    }
    let are_ollamas = lacking.iter().all(|copy| copy.owner == Owner::Ollama);
    let effect = if are_ollamas {
        "ollama does not use it through ROCm"
    } else {
        "programs such as llama.cpp and PyTorch fail on it"
    };
    let cause = format!(
        "{} gets {} as a {isa}, which the rocBLAS in {} has no code for. So {effect}",
        programs.service.map_or("A program".into(), |it| launchers::title(&it.launcher)),
        describe(gpu),
        joined(&Vec::from_iter(lacking.iter().map(|copy| &copy.directory))),
    );
    // ollama does no better on most iGPUs than on the CPU.
    let severity = Severity::problem_if(!are_ollamas || gpu.kind != Kind::Integrated);
    let finding = Finding::new(Id::RocblasLacksIsa, severity, cause);

    let mut curable = lacking;
    curable.retain(|copy| best_isa(own, &[copy]).is_some());
    if curable.is_empty() {
        return Some(finding.say(format!(
            "It has no code that is compatible with a {own}, so no override helps. Install a build \
             for {own}, or use the program's Vulkan backend."
        )));
    }
    if programs.later.lacking(gpu, &curable).is_empty() {
        return Some(advise_applying(finding, programs, subject));
    }
    let planned = plan.rocr_changes.isa_of(gpu, &programs.machine)?;
    if curable.iter().all(|copy| copy.serves(planned)) {
        return Some(match programs.service {
            Some(_) => finding.say(format!("Hide the other AMD GPUs from it, or set {}={} in its unit.", amd::OVERRIDE, planned.as_override())),
            None => finding
                .say(format!("It has code for {planned}, which a login cannot give this GPU here. Start such programs with:"))
                .suggest(format!("clsteer run --only {} -- PROGRAM", gpu.address)),
        });
    }
    // The rule reaches every program, so it must not cost another copy its code.
    let all =
        Vec::from_iter(copies(subject).iter().filter(|copy| best_isa(own, &[copy]).is_some()));
    Some(match best_isa(own, &all) {
        Some(best) => advise_rule(finding, gpu, best, programs, subject)?,
        None => finding
            .say("No ISA suits every installed rocBLAS. For the programs of this one:")
            .suggest(format!(
                "clsteer run --override '{own} as {}' -- PROGRAM",
                best_isa(own, &curable[..1])?
            )),
    })
}

/// The ISA that all these copies serve, and whose code runs best on the chip.
fn best_isa(chip: Isa, copies: &[&Rocblas]) -> Option<Isa> {
    let rank = |isa: Isa| match isa.compat_with(chip) {
        Compat::Full => Some((u8::from(isa != chip), isa)),
        Compat::Partial(Needs::Registers) => Some((2, isa)),
        // rocBLAS's kernels use the instructions that such a chip lacks.
        Compat::Partial(Needs::Instructions) | Compat::None => None,
    };
    let candidates = copies.iter().flat_map(|copy| &copy.isas).copied().chain([chip]);
    let served = candidates.filter(|&isa| copies.iter().all(|copy| copy.serves(isa)));
    served.filter_map(rank).min().map(|(_, isa)| isa)
}

/// Advises what it takes for the present rules to reach the programs.
fn advise_applying(finding: Finding, programs: &Programs, subject: &Subject) -> Finding {
    match programs.service {
        Some(service) => launchers::advise_steering(finding, &service.launcher),
        None if subject.steers_logins() => Finding { awaits_login: true, ..finding }
            .say("Log in again. For this shell:")
            .suggest(command_for_this_shell(subject.shell_env())),
        None => finding
            .say("Logins are not set up to apply the rules. Set them up, and then log in again:")
            .install(None, false),
    }
}

fn advise_rule(
    finding: Finding,
    gpu: &Gpu,
    isa: Isa,
    programs: &Programs,
    subject: &Subject,
) -> Option<Finding> {
    let Programs { machine, rules, service, .. } = programs;
    let (own, finding) =
        (gpu.isa?, finding.say(format!("It has code for {isa}, which this GPU runs.")));
    if rules.leaves_overrides_alone() || !rules.steers(Api::Hip) {
        let value = isa.as_override();
        return Some(finding.say(format!(
            "Your settings leave HIP's ISAs to you, so set {}={value}.",
            amd::OVERRIDE
        )));
    }
    // A per-node variable outranks any rule, and no rule is needed to undo the global one.
    let has_rule = rules.isa_rule_for(&machine.properties_of(gpu)).is_some();
    let is_at_fault = |name: &String| name != amd::OVERRIDE || (isa == own && !has_rule);
    if let Some(name) = variable_for(gpu, machine).filter(is_at_fault) {
        return Some(match service {
            Some(_) => finding.say(format!("Remove {name} from its unit, and restart it.")),
            None => subject.advise_unsetting(finding, &name),
        });
    }
    let target = if isa == own { IsaTarget::Native } else { IsaTarget::Isa(isa) };
    let rule = IsaRule { gpus: own.to_string().parse().ok()?, target };
    let mut edit = ConfigEdit::add(Key::Override, before_present(&[rule], rules));
    // Only a rule in the file whose list counts now has any effect.
    if let Some(Origin::Line(path, _)) = rules.isa_rules().first().map(|rule| &rule.origin) {
        edit.file = Some(path.to_path_buf()).filter(|path| !path.starts_with("/etc/clsteer"));
    }
    let Some(LauncherRules { launcher, has_block, .. }) = service else {
        let finding = finding.suggest(format!("clsteer override {own} {target}"));
        return Some(finding.say("Then log in again.").fix_by_edit(edit));
    };
    let mut command = "clsteer override".to_owned();
    if launcher.unit()?.1 == Manager::System {
        (command, edit.file) = (format!("{} override", sudo_clsteer()), Some(SYSTEM_FILE.into()));
    }
    if *has_block {
        edit.app = Some(launchers::app_name(launcher).to_owned());
        command += &format!(" --app {}", quote(launchers::app_name(launcher)));
    }
    let finding = finding.suggest(format!("{command} {own} {target}")).fix_by_edit(edit);
    Some(launchers::advise_steering(finding, launcher))
}

impl<'s> Programs<'s> {
    fn all(subject: &'s Subject) -> Vec<Self> {
        let services = launchers::llm_services(subject).map(|it| Self::in_service(it, subject));
        Self::in_subject(subject).into_iter().chain(services).collect()
    }

    /// The programs that start in the environment which was scanned.
    fn in_subject(subject: &'s Subject) -> Option<Self> {
        let (hip, machine) = (subject.observation(Api::Hip)?, subject.machine().clone());
        let service = subject.launchers.first().filter(|_| subject.is_service);
        let now = Isas::seen(&hip.now, subject.shell_env(), subject);
        let (copies, later) = match service {
            Some(it) => (used_by(it, subject), Isas::planned(&machine, &subject.rules)),
            None => {
                let has_ollama_service = launchers::llm_services(subject).any(is_ollama);
                let is_used = |copy: &&Rocblas| copy.owner != Owner::Ollama || !has_ollama_service;
                let env = match hip.after_login {
                    Some(_) => {
                        subject.env().with(&Login::new(&machine, &subject.rules, false).changes)
                    }
                    None => subject.shell_env().clone(),
                };
                (
                    copies(subject).iter().filter(is_used).collect(),
                    Isas::seen(hip.settled(), &env, subject),
                )
            }
        };
        Some(Self { copies, machine, rules: &subject.rules, service, now, later })
    }

    fn in_service(service: &'s LauncherRules, subject: &'s Subject) -> Self {
        let LauncherRules { launcher, rules, .. } = service;
        let machine = launchers::machine_for(launcher, subject);
        let now = match launcher.is_steered {
            true => Isas::planned(&machine, rules),
            false => Isas::unsteered(&machine),
        };
        let later = Isas::planned(&machine, rules);
        Self {
            copies: used_by(service, subject),
            machine,
            rules,
            service: Some(service),
            now,
            later,
        }
    }

    /// Whether people compute on this GPU: it is a card, or they have none.
    fn is_for(&self, gpu: &Gpu, subject: &Subject) -> bool {
        let is_card = |gpu: &Gpu| gpu.kind != Kind::Integrated;
        is_card(gpu)
            || !(self.now.by_runtime.iter().any(|(other, _)| is_card(other))
                || subject.machine().has_nvidia_gpus())
    }
}

fn is_ollama(service: &LauncherRules) -> bool {
    service.launcher.is_ollama || service.launcher.name.starts_with("ollama")
}

/// ollama uses its own copy if it has one. Any other service uses one of the others.
fn used_by<'s>(service: &LauncherRules, subject: &'s Subject) -> Vec<&'s Rocblas> {
    let (own, others): (Vec<_>, Vec<_>) =
        copies(subject).iter().partition(|copy| copy.owner == Owner::Ollama);
    if is_ollama(service) && !own.is_empty() {
        return own;
    }
    // The wheels are those of the environment that was scanned.
    others.into_iter().filter(|copy| copy.owner == Owner::System || subject.is_service).collect()
}

impl Isas {
    fn seen(result: &ProbeResult, env: &Env, subject: &Subject) -> Self {
        let gpus =
            result.gpus().filter_map(|it| Some((subject.gpu_at(it.address?)?.clone(), it.isa?)));
        Self {
            by_runtime: gpus.collect(),
            global: env.get(amd::OVERRIDE).and_then(Isa::from_override),
        }
    }

    fn unsteered(machine: &Machine) -> Self {
        let env = &machine.environment;
        let gpus = amd::visible_to_hip(&machine.rocr_gpus(), env).into_iter();
        let gpus = gpus.filter_map(|gpu| Some((gpu.clone(), machine.asked_isa(gpu).or(gpu.isa)?)));
        Self {
            by_runtime: gpus.collect(),
            global: env.get(amd::OVERRIDE).and_then(Isa::from_override),
        }
    }

    /// What a service gets with our drop-in.
    fn planned(machine: &Machine, rules: &Rules) -> Self {
        let plan = Plan::new(machine, rules, None);
        let exports = plan.env(machine, &rules.steered().collect());
        let mut isas = Self::unsteered(&machine.with_env(&machine.environment.with(&exports)));
        for (gpu, isa) in isas.by_runtime.iter_mut().filter(|_| rules.steers(Api::Hip)) {
            *isa = plan.rocr_changes.isa_of(gpu, machine).unwrap_or(*isa);
        }
        isas
    }

    /// The ISA under which this copy fails on the GPU, if any does.
    fn failing_isa(&self, gpu: &Gpu, copy: &Rocblas) -> Option<Isa> {
        let (_, given) = self.by_runtime.iter().find(|(other, _)| other.address == gpu.address)?;
        let checked = self.global.or(gpu.isa).filter(|_| copy.owner == Owner::Ollama);
        [*given].into_iter().chain(checked).find(|&isa| !copy.serves(isa))
    }

    fn lacking<'c>(&self, gpu: &Gpu, copies: &[&'c Rocblas]) -> Vec<&'c Rocblas> {
        copies.iter().copied().filter(|copy| self.failing_isa(gpu, copy).is_some()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chosen_isa_is_the_most_compatible_one_that_every_copy_has() {
        for (chip, copies, chosen) in [
            ("gfx1031", "gfx1010 gfx1030 gfx1100", Some("gfx1030")),
            ("gfx1031", "gfx1030 gfx1031", Some("gfx1031")),
            ("gfx1031", "gfx1030 gfx1031, gfx1030", Some("gfx1030")),
            ("gfx1031", "gfx1031, gfx1030", None),
            ("gfx1103", "gfx1100 gfx1101 gfx1102", Some("gfx1102")),
            ("gfx1103", "gfx1030 gfx1100", Some("gfx1100")),
            ("gfx1010", "gfx1030", None),
            ("gfx1201", "gfx1100", None),
        ] {
            let copy = |isas: &str| Rocblas {
                owner: Owner::System,
                directory: String::new(),
                isas: isas.split(' ').map(|isa| isa.parse().unwrap()).collect(),
            };
            let all = Vec::from_iter(copies.split(", ").map(copy));
            let best = best_isa(chip.parse().unwrap(), &Vec::from_iter(&all));
            assert_eq!(best.map(|isa| isa.to_string()).as_deref(), chosen, "{chip} in {copies}");
        }
    }
}
