//! Our own table of AMD's chips, `amd-chips.txt`.

use std::sync::LazyLock;

use crate::machine::{AMD, Isa, PciId};
use crate::text::hex;

const TABLE: &str = include_str!("amd-chips.txt");

#[derive(Debug, PartialEq)]
pub struct Chip {
    pub isa: Isa,
    pub integrated: bool,
    pub most_compute_units: u32,
    code_names: &'static str,
    devices: Vec<u16>,
}

/// A board that needs its compute units to be told from its siblings.
pub struct Model {
    device: u16,
    revision: Option<u8>,
    pub compute_units: u32,
    pub name: &'static str,
}

static CHIPS: LazyLock<Vec<Chip>> =
    LazyLock::new(|| rows("chip ").filter_map(parse_chip).collect());
static MODELS: LazyLock<Vec<Model>> =
    LazyLock::new(|| rows("model ").filter_map(parse_model).collect());

fn rows(kind: &'static str) -> impl Iterator<Item = &'static str> {
    TABLE.lines().filter_map(move |line| line.strip_prefix(kind))
}

fn parse_chip(row: &'static str) -> Option<Chip> {
    let mut fields = row.split_ascii_whitespace();
    Some(Chip {
        isa: Isa::parse(fields.next()?)?,
        integrated: fields.next()? == "igpu",
        most_compute_units: fields.next()?.parse().ok()?,
        code_names: fields.next()?,
        devices: fields.map(hex).collect::<Option<_>>()?,
    })
}

fn parse_model(row: &'static str) -> Option<Model> {
    let mut fields = row.split_ascii_whitespace();
    Some(Model {
        device: hex(fields.next()?)?,
        revision: hex(fields.next()?),
        compute_units: fields.next()?.parse().ok()?,
        name: &row[row.find("AMD")?..],
    })
}

impl Chip {
    pub fn with_id(id: PciId) -> Option<&'static Self> {
        CHIPS.iter().find(|chip| id.vendor == AMD && chip.devices.contains(&id.device))
    }

    pub fn with_code_name(word: &str) -> Option<&'static Self> {
        CHIPS.iter().find(|chip| chip.code_names.split(',').any(|name| name == word))
    }
}

impl Model {
    /// The boards that a card of this id and revision can be.
    pub fn with_id(id: PciId, revision: Option<u8>) -> impl Iterator<Item = &'static Self> {
        MODELS.iter().filter(move |model| {
            id == PciId { vendor: AMD, device: model.device }
                && (model.revision.is_none() || model.revision == revision)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses_and_no_id_has_two_chips() {
        let rows = TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        assert_eq!(rows.count(), CHIPS.len() + MODELS.len());
        for chip in CHIPS.iter() {
            for &device in &chip.devices {
                assert_eq!(Chip::with_id(PciId { vendor: AMD, device }), Some(chip));
            }
            assert!(chip.integrated || !chip.isa.is_apu_only(), "{chip:?}");
        }
        for model in MODELS.iter() {
            let chip = Chip::with_id(PciId { vendor: AMD, device: model.device }).unwrap();
            assert!(model.compute_units <= chip.most_compute_units, "{}", model.name);
        }
    }
}
