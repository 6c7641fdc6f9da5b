//! What the rules make AMD's runtime do differently when it starts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::numbering::{counted_nodes, node_number, numbered, visible_list_without};
use super::variables::{NO_OVERRIDE, OVERRIDE, VISIBLE_DEVICES, node_override};
use crate::apis::environment::DriverEnvironment;
use crate::config::{Facts, Rules, Target};
use crate::inventory::{Access, Fit, Gpu, Hardware, Isa, PciAddress};
use crate::policy::choose_isa;

/// This is the `[amd_runtime]` of a machine file, so a field may be added but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// The GPUs that the runtime does not open.
    pub skipped: Vec<PciAddress>,
    #[serde(rename = "isa")]
    pub isas: Vec<IsaChange>,
    /// The GPUs that get the override which the variables ask for.
    #[serde(skip)]
    pub keeping_override: Vec<PciAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsaChange {
    pub address: PciAddress,
    /// By the variables. `None` stands for the chip's own ISA, here and below.
    pub asked: Option<Isa>,
    pub given: Option<Isa>,
}

/// The runtime as it would start without us.
#[derive(Clone, Copy)]
pub struct Runtime<'a> {
    pub hardware: &'a Hardware,
    pub gpus: &'a [Gpu],
    pub environment: &'a DriverEnvironment,
    /// It reads `HSA_OVERRIDE_GFX_VERSION_<n>`.
    pub has_node_overrides: bool,
}

impl Runtime<'_> {
    fn node_override_for(&self, gpu: &Gpu) -> Option<&str> {
        if !self.has_node_overrides {
            return None;
        }
        self.environment.users(&node_override(node_number(self.hardware, gpu.address)?))
    }

    /// The kernel's facts, and the ISA that the variables ask for.
    pub fn facts_of(&self, gpu: &Gpu) -> Facts {
        let mut facts = Facts::of_gpu(gpu);
        if gpu.kfd_node.is_some() {
            let value = self.node_override_for(gpu).or(self.environment.get(OVERRIDE));
            facts.asked_isa = value.and_then(Isa::from_override);
        }
        facts
    }

    /// Sparing a GPU must not crash a program that ran with the override.
    fn target_for(&self, gpu: &Facts, rules: &Rules) -> Option<Target> {
        let target = choose_isa(gpu, rules)?;
        match gpu.isa {
            Some(own) if rules.isa_rule_for(gpu).is_none() && self.aborts_on(own) => {
                own.stand_in().map(Target::Isa)
            }
            _ => Some(target),
        }
    }

    /// The runtime takes these ISAs, and then crashes. The second group was mended by ROCm 6.4.
    fn aborts_on(&self, isa: Isa) -> bool {
        match isa.to_string().as_str() {
            "gfx801" | "gfx810" => true,
            "gfx909" | "gfx1150" | "gfx1151" => !self.has_node_overrides,
            _ => false,
        }
    }

    pub fn changes(&self, rules: &Rules) -> Changes {
        let mut changes = Changes::default();
        let is_left_alone = rules.leaves_overrides_alone();
        for gpu in numbered(self.gpus) {
            let facts = self.facts_of(gpu);
            // One node that cannot be opened would cost the runtime every GPU.
            let is_forbidden = gpu.access == Some(Access::Denied) && !is_left_alone;
            if is_forbidden || rules.skips_gpu(&facts).is_some() {
                changes.skipped.push(gpu.address);
                continue;
            }
            // The user's own variable for this very GPU stands.
            let has_own = self.node_override_for(gpu).is_some();
            let given = match self.target_for(&facts, rules) {
                Some(Target::Isa(isa)) if !has_own => Some(isa),
                Some(Target::Native) if !has_own => None,
                _ => {
                    changes.keeping_override.extend(facts.asked_isa.map(|_| gpu.address));
                    continue;
                }
            };
            changes.isas.push(IsaChange { address: gpu.address, asked: facts.asked_isa, given });
        }
        changes
    }

    /// The variables that the runtime must find changed; `None` is unset. Skipping a GPU shifts the
    /// numbers of all later ones, and the user's variables must still name the same GPUs.
    pub fn variables_for(&self, changes: &Changes) -> BTreeMap<String, Option<String>> {
        let mut variables = BTreeMap::new();
        if !changes.skipped.is_empty() && self.environment.has(VISIBLE_DEVICES) {
            let list = visible_list_without(self.gpus, self.environment, &changes.skipped);
            variables.insert(VISIBLE_DEVICES.to_owned(), Some(list));
        }
        if !self.has_node_overrides {
            return variables;
        }
        let nodes = counted_nodes(self.hardware).enumerate();
        let kept = nodes.filter(|(_, node)| !node.address.is_some_and(|at| changes.skips(at)));
        for (number, (unskipped_number, node)) in kept.enumerate() {
            let name = node_override(number);
            let value = match node.address.and_then(|address| changes.isa_at(address)) {
                Some(change) => Some(change.as_node_override()),
                None => self.environment.users(&node_override(unskipped_number)).map(str::to_owned),
            };
            if value.as_deref() != self.environment.get(&name) {
                variables.insert(name, value);
            }
        }
        variables
    }
}

impl IsaChange {
    pub fn as_node_override(&self) -> String {
        self.given.map_or(NO_OVERRIDE.into(), Isa::as_override)
    }
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.skipped.is_empty() && self.isas.is_empty()
    }

    /// Whether the GPU is left with an ISA whose code it cannot run.
    pub fn leaves_unfit(&self, gpu: &Facts) -> bool {
        let change = gpu.address.and_then(|address| self.isa_at(address));
        let given = change.map_or(gpu.asked_isa, |change| change.given);
        given.zip(gpu.isa).is_some_and(|(given, own)| given.fit_on(own) == Fit::No)
    }

    pub fn skips(&self, address: PciAddress) -> bool {
        self.skipped.contains(&address)
    }

    pub fn isa_at(&self, address: PciAddress) -> Option<&IsaChange> {
        self.isas.iter().find(|change| change.address == address)
    }

    /// Whether the GPU gets its own ISA in place of the one that the variables ask for.
    pub fn spares(&self, address: PciAddress) -> bool {
        self.isa_at(address).is_some_and(|change| change.given.is_none())
    }
}
