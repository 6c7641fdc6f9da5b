//! The name that a device is sold under.

use super::chips::Model;
use super::{Device, Kind};
use crate::machine::{AMD, ModelName};

/// What libdrm calls every card that it does not know, and many APUs.
const GENERIC_BOARD: &str = "AMD Radeon Graphics";

pub fn model(device: &Device, revision: Option<u8>, names: &[ModelName]) -> Option<String> {
    let claims = &device.claims;
    let own_name = || Some(claims.name.trim().to_owned()).filter(|name| !name.is_empty());
    if !claims.is_by(AMD) || !claims.is_card() {
        return own_name();
    }
    let lines = || names.iter().filter(|line| Some(line.id) == device.pci_id);
    let board = claims.board.as_deref().map(str::trim).filter(|_| !claims.has_blank_board());

    let from_our_table = || {
        let mut models = Model::with_id(device.pci_id?, revision);
        models
            .find(|model| Some(model.compute_units) == device.compute_units)
            .map(|model| model.name)
    };
    let from_libdrm = || {
        // With the revision unknown, a name counts only if all revisions have it.
        let mut fitting = lines().filter(|line| {
            line.revision.is_some() && (revision.is_none() || line.revision == revision)
        });
        let first = fitting.next()?;
        (revision.is_some() || fitting.all(|line| line.name == first.name))
            .then_some(first.name.as_str())
    };
    // Mesa's name is the board's, then the chip and versions in brackets.
    let from_mesa = || claims.name.split_once(" (").map(|(name, _)| name);
    let specific = from_our_table()
        .or(board.filter(|&board| board != GENERIC_BOARD))
        .or_else(from_libdrm)
        .or_else(from_mesa)
        .or(board.filter(|_| device.kind == Kind::Integrated));
    let from_pci_ids =
        || lines().find(|line| line.revision.is_none()).map(|line| marketing_part(&line.name));
    specific.map(str::to_owned).or_else(from_pci_ids).or(board.map(str::to_owned))
}

/// `Navi 23 [Radeon RX 6600]` becomes `AMD Radeon RX 6600`.
fn marketing_part(name: &str) -> String {
    let part = name.split_once('[').map_or(name, |(_, rest)| rest.trim_end_matches(']'));
    format!("AMD {}", part.trim_start_matches("AMD "))
}
