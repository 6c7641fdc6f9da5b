//! Our own table of AMD's chips, `amd-chips.txt`.

use memchr::memmem;

use crate::machine::{AMD, Isa, PciId};
use crate::text::hex;

/// Searched as text: parsing all of it would be a sixth of our start-up.
const TABLE: &str = include_str!("amd-chips.txt");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chip {
    pub isa: Isa,
    pub integrated: bool,
    pub most_compute_units: u32,
    code_names: &'static str,
}

/// A board that needs its compute units to be told from its siblings.
pub struct Model {
    revision: Option<u8>,
    pub compute_units: u32,
    pub name: &'static str,
}

/// The rows of a kind that have `part` in them, each without that first word.
fn rows_with(kind: &'static str, part: &str) -> Vec<&'static str> {
    let row = |offset: usize| {
        TABLE[TABLE[..offset].rfind('\n')? + 1..].lines().next()?.strip_prefix(kind)
    };
    memmem::find_iter(TABLE.as_bytes(), part).filter_map(row).collect()
}

impl Chip {
    fn parse(row: &'static str) -> Option<Self> {
        let mut fields = row.split_ascii_whitespace();
        Some(Self {
            isa: Isa::parse(fields.next()?)?,
            integrated: fields.next()? == "igpu",
            most_compute_units: fields.next()?.parse().ok()?,
            code_names: fields.next()?,
        })
    }

    pub fn with_id(id: PciId) -> Option<Self> {
        rows_with("chip ", &format!(" {:04x}", id.device))
            .into_iter()
            .find_map(Self::parse)
            .filter(|_| id.vendor == AMD)
    }

    pub fn with_code_name(word: &str) -> Option<Self> {
        // No code name is shorter, and a short word would be found in every row.
        let rows =
            if word.len() < 4 || !word.is_ascii() { Vec::new() } else { rows_with("chip ", word) };
        rows.into_iter()
            .filter_map(Self::parse)
            .find(|chip| chip.code_names.split(',').any(|name| name == word))
    }
}

impl Model {
    fn parse(row: &'static str) -> Option<Self> {
        let mut fields = row.split_ascii_whitespace().skip(1);
        Some(Self {
            revision: hex(fields.next()?),
            compute_units: fields.next()?.parse().ok()?,
            name: &row[row.find("AMD")?..],
        })
    }

    /// The boards that a card of this id and revision can be.
    pub fn with_id(id: PciId, revision: Option<u8>) -> impl Iterator<Item = Self> {
        let rows = rows_with("model ", &format!("model {:04x}", id.device));
        let models = rows.into_iter().filter(move |_| id.vendor == AMD).filter_map(Self::parse);
        models.filter(move |model| model.revision.is_none() || model.revision == revision)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_by_each_of_its_ids_and_names() {
        let id = |digits| PciId { vendor: AMD, device: hex(digits).unwrap() };
        for line in TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let words: Vec<&str> = line.split_whitespace().collect();
            if let Some(row) = line.strip_prefix("chip ") {
                let chip = Chip::parse(row).unwrap();
                assert!(
                    words[5..].iter().all(|digits| Chip::with_id(id(digits)) == Some(chip)),
                    "{line}"
                );
                let mut names = chip.code_names.split(',').filter(|&name| name != "-");
                assert!(names.all(|name| Chip::with_code_name(name) == Some(chip)), "{line}");
                assert!(chip.integrated || !chip.isa.is_apu_only(), "{line}");
            } else {
                let mut models = Model::with_id(id(words[1]), hex(words[2]));
                let model = models.find(|model| line.ends_with(model.name)).unwrap();
                assert!(
                    model.compute_units <= Chip::with_id(id(words[1])).unwrap().most_compute_units,
                    "{line}"
                );
            }
        }
    }
}
