//! The name that a device is sold under.

use super::claims::DeviceClaims;
use crate::config::Facts;
use crate::inventory::{Board, Kind, ModelName, Vendor, models};

pub fn model_name(
    claims: &DeviceClaims,
    facts: &Facts,
    revision: Option<u8>,
    names: &[ModelName],
) -> Option<String> {
    // Other vendors' drivers call a device by its model.
    if !claims.is_by(Vendor::Amd) || !claims.is_card() {
        let name = claims.name.trim();
        return (!name.is_empty()).then(|| name.to_owned());
    }
    let id = facts.pci_id;
    let board = if claims.has_blank_board() { None } else { claims.board.as_deref() };
    let board = board.map(|board| board.trim().to_owned());
    let is_generic = board.as_deref() == Some(models::GENERIC);
    let best_first = [
        id.and_then(|id| Board::name_of(id, revision, facts.compute_units)),
        if is_generic { None } else { board.clone() },
        id.and_then(|id| models::of_board(names, id, revision)),
        // Mesa's name is the board's, then the chip and versions in brackets.
        claims.name.split_once(" (").map(|(name, _)| name.to_owned()),
        // Many APUs are sold under the generic name.
        if facts.kind == Kind::Integrated { board.clone() } else { None },
        id.and_then(|id| models::of_chip(names, id)),
        board,
    ];
    best_first.into_iter().flatten().next()
}
