//! Which ISA an AMD GPU is to compile for.

use crate::config::{Facts, Rules, Target};

/// `None` leaves the GPU to the runtime and its variables.
pub fn choose_isa(gpu: &Facts, rules: &Rules) -> Option<Target> {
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
