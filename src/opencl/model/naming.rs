//! What a device is called, and the answers that must agree with that.

use super::code_object::Relabelling;
use super::device::Device;
use crate::config::{Names, Origin, Rules, Sourced};
use crate::host::text::printable;
use crate::inventory::Isa;

#[derive(Clone, Debug)]
pub struct Naming {
    pub name: String,
    /// The template that gave the name.
    pub chosen_by: Option<Origin>,
    /// A new `CL_DEVICE_BOARD_NAME_AMD`.
    pub board: Option<String>,
    pub hidden_override: Option<HiddenOverride>,
    /// Lets the device load binaries for its true ISA, which its name invites.
    pub relabelling: Option<Relabelling>,
}

/// The driver compiles for another ISA than the chip's, and our name no longer shows that.
#[derive(Clone, Copy, Debug)]
pub struct HiddenOverride {
    pub true_isa: Isa,
    pub compiles_for: Isa,
}

impl Naming {
    pub fn choose(device: &Device, rules: &Rules) -> Self {
        let Device { claims, facts, .. } = device;
        let from_template = from_template(device, rules);
        let keeps_names =
            rules.is_disabled || matches!(rules.names, Some(Sourced { value: Names::Keep, .. }));
        let name = match (&from_template, &facts.name) {
            (Some(chosen), _) => chosen.value.clone(),
            (None, Some(true_name)) if !keeps_names => printable(true_name),
            (None, _) => claims.name.clone(),
        };
        let board = match &from_template {
            Some(chosen) if claims.board.is_some() => Some(chosen.value.clone()),
            _ if claims.has_blank_board() => facts.model.as_deref().map(printable),
            _ => None,
        };
        let is_renamed = from_template.is_some() || name != claims.name;
        let hidden_override = match (facts.isa, device.compiles_for) {
            (Some(true_isa), Some(compiles_for)) if true_isa != compiles_for && is_renamed => {
                Some(HiddenOverride { true_isa, compiles_for })
            }
            _ => None,
        };
        let relabelling = hidden_override
            .and_then(|hidden| Relabelling::new(hidden.true_isa, hidden.compiles_for));
        let chosen_by = from_template.map(|chosen| chosen.origin);
        Self { name, chosen_by, board, hidden_override, relabelling }
    }

    /// Whether the chip's own ISA stands in place of the one that the driver claims.
    pub fn is_repaired(&self) -> bool {
        self.chosen_by.is_none() && self.hidden_override.is_some()
    }
}

/// A template that needs an unknown fact gives way, as nothing is renamed on a guess.
fn from_template(device: &Device, rules: &Rules) -> Option<Sourced<String>> {
    let facts = &device.facts;
    let mut renames = rules.renames.iter().flatten();
    let rename = renames.find(|rename| rename.devices.iter().any(|rule| rule.value.matches(facts)));
    if let Some(Sourced { value: template, origin }) = rename.map(|rename| &rename.name) {
        if let Some(value) = template.fill(facts) {
            return Some(Sourced { value, origin: origin.clone() });
        }
    }
    match &rules.names {
        Some(Sourced { value: Names::Template(template), origin }) if facts.kind.is_gpu() => {
            Some(Sourced { value: template.fill(facts)?, origin: origin.clone() })
        }
        _ => None,
    }
}
