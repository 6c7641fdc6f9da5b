//! The devices as a table of at most 80 columns, with notes under the rows that need them.

use clsteer::identity::{Device, Kind, Place};
use clsteer::rules::Verdict;
use clsteer::text::printable;
use console::{Alignment, Style, measure_text_width, pad_str};

use super::Listing;
use crate::output::{WIDTH, wrapped};

const HEADINGS: [&str; 8] = ["#", "POS", "NAME", "MODEL", "KIND", "DRIVER", "PCI", "CU"];
/// The columns that give way when the table is too wide.
const ELASTIC: [usize; 3] = [2, 3, 5];
const GAP: &str = "  ";

type Row = [String; HEADINGS.len()];

impl Listing<'_> {
    /// `plain` says which stream the table is for, as only a terminal gets colour.
    pub fn table(&self, plain: Style) -> String {
        let rows: Vec<Row> = self.devices().map(|device| self.row(device)).collect();
        let widths = widths(&rows);
        let mut lines = Vec::new();
        if !rows.is_empty() {
            lines.push(
                plain
                    .clone()
                    .bold()
                    .apply_to(line(&HEADINGS.map(String::from), &widths))
                    .to_string(),
            );
        }
        for (device, row) in self.devices().zip(&rows) {
            let is_visible = self.view.outcomes[device.index].verdict.is_visible();
            let style = if is_visible { plain.clone().green() } else { plain.clone().dim() };
            lines.push(style.apply_to(line(row, &widths)).to_string());
            let notes =
                self.notes(device).into_iter().map(|note| wrapped(&note, "     ", "       "));
            lines.extend(notes.map(|note| plain.clone().yellow().apply_to(note).to_string()));
        }
        lines.extend(self.skipped().iter().map(|note| wrapped(note, "", "  ")));
        lines.into_iter().map(|line| line + "\n").collect()
    }

    fn row(&self, device: &Device) -> Row {
        let name = &self.view.outcomes[device.index].naming.name;
        let kind = match device.kind {
            Kind::Discrete => "dGPU",
            Kind::Integrated => "iGPU",
            Kind::Gpu => "GPU",
            Kind::Cpu => "CPU",
            Kind::Accelerator => "accel",
            Kind::Custom => "custom",
        };
        let cells = [
            Some(device.index.to_string()),
            self.view.position(device),
            Some(name.clone()),
            device.model.clone().filter(|model| !name.starts_with(model)),
            Some(kind.into()),
            Some(device.driver.family.clone()),
            device.place.address().map(|address| address.to_string()),
            device.compute_units.map(|units| units.to_string()),
        ];
        cells.map(|cell| printable(cell.as_deref().unwrap_or("-")))
    }

    fn notes(&self, device: &Device) -> Vec<String> {
        let verdict = &self.view.outcomes[device.index].verdict;
        let mut notes = self.view.steps(device);
        if matches!(verdict, Verdict::Free) {
            notes.remove(0);
        }
        if let (Some(true), Some(isa), Some(claimed)) =
            (device.incompatible(), device.isa, device.claimed_isa)
        {
            notes.push(format!("incompatible: it is a {isa}, and gets code for {claimed}"));
        }
        if device.duplicate {
            notes.push("duplicate: a preferred driver offers this GPU too".into());
        }
        if let Place::OneOf(addresses) = &device.place {
            let addresses: Vec<String> = addresses.iter().map(ToString::to_string).collect();
            notes.push(format!("its address is {}; nothing tells which", addresses.join(" or ")));
        }
        notes.extend(self.holders.get(&device.index).map(|holder| format!("leased by {holder}")));
        notes
    }
}

/// A column that would hold only dashes gets no width, and is left out.
fn widths(rows: &[Row]) -> [usize; HEADINGS.len()] {
    let mut widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| &row[column]).filter(|cell| *cell != "-" || column == 1);
        cells
            .map(|cell| measure_text_width(cell).clamp(HEADINGS[column].len(), WIDTH))
            .max()
            .unwrap_or(0)
    });
    let total = |widths: &[usize]| {
        widths.iter().filter(|&&width| width > 0).map(|width| width + GAP.len()).sum::<usize>()
    };
    while total(&widths) > WIDTH + GAP.len() {
        let Some(widest) = ELASTIC
            .into_iter()
            .filter(|&column| widths[column] > 4)
            .max_by_key(|&column| widths[column])
        else {
            break;
        };
        widths[widest] -= 1;
    }
    widths
}

fn line(row: &Row, widths: &[usize]) -> String {
    let cells = row.iter().zip(widths).filter(|(_, width)| **width > 0).map(|(cell, &width)| {
        // The end of a model's name says more than its vendor does.
        let is_cut = |text: &str| measure_text_width(text) > width;
        let cell = ["AMD ", "NVIDIA ", "Intel(R) ", "Radeon ", "GeForce "]
            .iter()
            .fold(cell.as_str(), |cell, start| {
                cell.strip_prefix(start).filter(|_| is_cut(cell)).unwrap_or(cell)
            });
        pad_str(cell, width, Alignment::Left, is_cut(cell).then_some("~")).into_owned()
    });
    cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
}
