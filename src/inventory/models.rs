//! Finds the name that a GPU is sold under, among the lines of the id files.

use super::hardware::ModelName;
use super::ids::PciId;
use super::vendor::Vendor;

/// What libdrm calls every card that it does not know, and many APUs.
pub const GENERIC: &str = "AMD Radeon Graphics";

/// libdrm's name for exactly this board. It does not list every revision, so with an unknown
/// revision even a name that all its lines share would be a guess.
pub fn of_board(names: &[ModelName], id: PciId, revision: Option<u8>) -> Option<String> {
    let revision = Some(revision?);
    let line = names.iter().find(|line| line.id == id && line.revision == revision)?;
    Some(line.name.clone())
}

/// The name in `pci.ids`, which often covers several boards: `Navi 23 [Radeon RX 6600/6600 XT]`
/// becomes `AMD Radeon RX 6600/6600 XT`.
pub fn of_chip(names: &[ModelName], id: PciId) -> Option<String> {
    let line = names.iter().find(|line| line.id == id && line.revision.is_none())?;
    let name = match line.name.split_once('[') {
        Some((_chip, boards)) => boards.trim_end_matches(']'),
        None => &line.name,
    };
    let brand = match Vendor::with_id(id.vendor) {
        Some(Vendor::Amd) => "AMD ",
        Some(Vendor::Nvidia) => "NVIDIA ",
        Some(Vendor::Intel) => "Intel ",
        _ => "",
    };
    Some(format!("{brand}{}", name.strip_prefix(brand).unwrap_or(name)))
}
