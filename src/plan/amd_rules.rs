//! Which GPUs the rules make AMD's runtime skip, and which ISA they give each of the others.

use super::amd_start::{AmdStart, IsaChange};
use super::machine::Machine;
use super::rocr;
use crate::config::{Facts, Rules, Target};
use crate::inventory::{Fit, Gpu, Isa};

impl AmdStart {
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let mut start = Self::default();
        for gpu in rocr::numbered(&machine.gpus) {
            let facts = machine.facts_of(gpu);
            if rules.skips_gpu(&facts).is_some() {
                start.skipped.push(gpu.address);
                continue;
            }
            // The user's own variable for this very GPU stands.
            if machine.node_override_for(gpu).is_some() {
                continue;
            }
            let given = match safe_target(&facts, rules, machine) {
                Some(Target::Isa(isa)) => Some(isa),
                Some(Target::Native) => None,
                None => continue,
            };
            start.isas.push(IsaChange { address: gpu.address, asked: facts.asked_isa, given });
        }
        start
    }

    /// The ISA that the runtime compiles for after these changes.
    pub fn isa_of(&self, gpu: &Gpu, machine: &Machine) -> Option<Isa> {
        self.isa_at(gpu.address).map_or(machine.asked_isa(gpu), |change| change.given).or(gpu.isa)
    }

    /// Whether the GPU is left with an ISA whose code it cannot run.
    pub fn leaves_unfit(&self, gpu: &Gpu, machine: &Machine) -> bool {
        let isas = self.isa_of(gpu, machine).zip(gpu.isa);
        isas.is_some_and(|(given, own)| given != own && given.fit_on(own) == Fit::No)
    }
}

/// Where the runtime would crash on a GPU's ISA, a near one stands in for it, unless a rule has
/// chosen that ISA. Sparing a GPU must not crash a program that ran with the override.
fn safe_target(gpu: &Facts, rules: &Rules, machine: &Machine) -> Option<Target> {
    let target = choose_isa(gpu, rules);
    let crashes = |isa: Option<Isa>| isa.is_some_and(|isa| aborts_on(isa, machine));
    let would_crash = if target.is_some() { crashes(gpu.isa) } else { crashes(gpu.asked_isa) };
    if would_crash && rules.isa_rule_for(gpu).is_none() && !rules.leaves_overrides_alone() {
        return gpu.isa?.stand_in().map(Target::Isa);
    }
    target
}

/// The runtime takes these ISAs, and then crashes. The second group was mended by ROCm 6.4.
fn aborts_on(isa: Isa, machine: &Machine) -> bool {
    match isa.to_string().as_str() {
        "gfx801" | "gfx810" => true,
        "gfx909" | "gfx1150" | "gfx1151" => !machine.reads_node_overrides(),
        _ => false,
    }
}

/// `None` leaves the GPU to the runtime and its variables.
pub(super) fn choose_isa(gpu: &Facts, rules: &Rules) -> Option<Target> {
    if rules.leaves_overrides_alone() {
        return None;
    }
    let chosen = match rules.isa_rule_for(gpu) {
        Some(rule) => rule.value.target,
        None if gpu.is_incompatible() == Some(true) => Target::Native,
        None => return None,
    };
    let asked = gpu.asked_isa.map_or(Target::Native, Target::Isa);
    let isa_of = |target| match target {
        Target::Native => gpu.isa,
        Target::Isa(isa) => Some(isa),
    };
    (isa_of(chosen) != isa_of(asked)).then_some(chosen)
}
