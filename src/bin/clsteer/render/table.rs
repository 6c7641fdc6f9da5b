//! The devices as a table, with notes under the rows that need them.

use clsteer::config::{Facts, cite};
use clsteer::host::text::printable;
use clsteer::inventory::{Access, Fit, Kind};
use clsteer::opencl::model::{Device, Location};
use clsteer::plan::IsaChange;
use clsteer::plan::Verdict;
use console::{Alignment, Style, Term, measure_text_width, pad_str};

use super::output::{WIDTH, wrapped};
use super::{apis, leases};
use crate::job::lease::Leases;
use crate::survey::State;
use crate::survey::{ListedGpu, Listing};

const HEADINGS: [&str; 8] = ["#", "POS", "NAME", "MODEL", "KIND", "DRIVER", "PCI", "CU"];
/// These columns give way when a terminal is too narrow.
const ELASTIC: [&str; 3] = ["NAME", "MODEL", "DRIVER"];
const GAP: &str = "  ";

/// Only a terminal gets colour, and cells that are cut to fit.
#[derive(Clone, Copy)]
pub enum Stream {
    Output,
    Error,
}

struct Row {
    /// One for each heading.
    cells: Vec<Option<String>>,
    is_visible: bool,
    notes: Vec<String>,
}

struct Column {
    heading: &'static str,
    /// Its position among the cells of a row.
    cell: usize,
    width: usize,
}

pub fn of(listing: &Listing, leases: &Leases, stream: Stream) -> String {
    let (terminal, plain) = match stream {
        Stream::Output => (Term::stdout(), Style::new()),
        Stream::Error => (Term::stderr(), Style::new().for_stderr()),
    };
    let mut rows: Vec<Row> =
        listing.devices().map(|device| device_row(listing, device, leases)).collect();
    rows.extend(listing.gpus_without_driver().map(|listed| gpu_row(listing, listed, leases)));
    let mut columns = columns_for(&rows);
    if terminal.is_term() {
        let width = terminal.size_checked().map_or(WIDTH, |(_, width)| width.into());
        shrink(&mut columns, width.max(WIDTH));
    }

    let mut lines = Vec::new();
    if !rows.is_empty() {
        let headings = line(&columns, |column| column.heading.to_owned());
        lines.push(plain.clone().bold().apply_to(headings).to_string());
    }
    for row in &rows {
        let style = if row.is_visible { plain.clone().green() } else { plain.clone().dim() };
        lines.push(style.apply_to(line(&columns, |column| row.text(column.cell))).to_string());
        for note in &row.notes {
            let note = wrapped(note, "     ", "       ");
            lines.push(plain.clone().yellow().apply_to(note).to_string());
        }
    }
    lines.extend(halved_compute_units(listing).map(|note| wrapped(note, "", "  ")));
    lines.extend(skipped_drivers(listing).iter().map(|note| wrapped(note, "", "  ")));
    lines.extend(leases.waiters.iter().map(|waiter| wrapped(&leases::waiter(waiter), "", "  ")));
    lines.into_iter().map(|line| line + "\n").collect::<String>() + &apis::table(listing)
}

impl Row {
    fn text(&self, cell: usize) -> String {
        printable(self.cells[cell].as_deref().unwrap_or("-"))
    }
}

fn cells(facts: &Facts, position: Option<String>, name: Option<&str>) -> Vec<Option<String>> {
    let kind = match facts.kind {
        Kind::Discrete => "dGPU",
        Kind::Integrated => "iGPU",
        Kind::Gpu => "GPU",
        Kind::Cpu => "CPU",
        Kind::Accelerator => "accel",
        Kind::Custom => "custom",
    };
    let is_in_name = |model: &String| name.is_some_and(|name| name.starts_with(model));
    vec![
        facts.index.map(|index| index.to_string()),
        position,
        name.map(str::to_owned),
        facts.model.clone().filter(|model| !is_in_name(model)),
        Some(kind.into()),
        facts.opencl.as_ref().map(|opencl| opencl.driver.name()),
        facts.address.map(|address| address.to_string()),
        facts.compute_units.map(|units| units.to_string()),
    ]
}

fn device_row(listing: &Listing, device: &Device, leases: &Leases) -> Row {
    let (view, facts) = (&listing.view, &device.facts);
    let mut notes = view.steps(device);
    if matches!(view.verdict(device), Verdict::Free) {
        notes.remove(0);
    }
    if let (Some(isa), Some(target)) = (facts.isa, device.compiles_for) {
        if device.fit() == Some(Fit::No) {
            notes.push(format!("incompatible: it is a {isa}, and gets code for {target}"));
        } else if isa != target {
            notes.push(format!("it gets code for {target}"));
        }
    }
    if facts.is_duplicate() {
        notes.push("duplicate: a preferred driver offers this GPU too".into());
    }
    if let Location::OneOf(_) = device.location {
        notes.push(format!("its address is {}; nothing tells which", device.location));
    }
    notes.extend(leases.holders.get(&device.index).map(leases::holder));
    let position = view.position(device).map(|position| position.to_string());
    let cells = cells(facts, position, Some(&view.naming(device).name));
    Row { cells, is_visible: view.verdict(device).is_visible(), notes }
}

fn gpu_row(listing: &Listing, listed: &ListedGpu, leases: &Leases) -> Row {
    let cells = cells(&listed.facts, None, listed.facts.name.as_deref());
    let mut notes = vec![why_no_driver_shows(listing, listed)];
    let holder = listed.facts.index.and_then(|index| leases.holders.get(&index));
    notes.extend(holder.map(leases::holder));
    Row { cells, is_visible: false, notes }
}

fn why_no_driver_shows(listing: &Listing, ListedGpu { gpu, facts, .. }: &ListedGpu) -> String {
    if let Some(rule) = listing.rules.skips_gpu(facts) {
        return format!("skipped by {}", cite("skip-gpus", rule));
    }
    if let Some(verdict) = listing.outside_the_job(facts) {
        return verdict.to_string();
    }
    let change = listing.survey.machine.amd_runtime.isa_at(gpu.address);
    let reason = match (gpu.access, change) {
        (Some(Access::Denied), _) => "; you may not open its device file".into(),
        (Some(Access::Withheld | Access::Missing), _) => {
            "; this job or container was not given it".into()
        }
        (_, Some(IsaChange { given: Some(isa), .. })) => {
            format!("; it is given {isa}, which AMD's runtime may not know")
        }
        (_, Some(_)) => {
            "; it is spared the override, and AMD's runtime may not know its chip".into()
        }
        (_, None) => String::new(),
    };
    format!("no OpenCL driver shows it{reason}")
}

fn halved_compute_units(listing: &Listing) -> Option<&'static str> {
    let is_halved = |device: &Device| {
        let claimed = device.claims.compute_units.and_then(|units| units.checked_mul(2));
        device.driver.is_amd() && claimed.is_some() && claimed == device.facts.compute_units
    };
    let note = "Programs report half these CUs: from RDNA on, AMD's runtime counts pairs.";
    listing.view.devices.iter().any(is_halved).then_some(note)
}

/// A line for each driver that `skip-drivers` leaves out.
fn skipped_drivers(listing: &Listing) -> Vec<String> {
    let mut skipped = Vec::new();
    for entry in listing.entries().filter(|entry| entry.state == State::Skipped) {
        skipped
            .extend(listing.rules.skips_library(&entry.library).map(|rule| (&entry.library, rule)));
    }
    skipped.extend(listing.view.skipped.iter().map(|(library, rule)| (library, rule)));
    let line = |(library, rule)| format!("{library} is skipped by {}", cite("skip-drivers", rule));
    skipped.into_iter().map(line).collect()
}

/// A column with nothing in it is left out, but for the positions, whose dashes mean "hidden".
fn columns_for(rows: &[Row]) -> Vec<Column> {
    let mut columns = Vec::new();
    for (cell, heading) in HEADINGS.into_iter().enumerate() {
        if heading == "POS" || rows.iter().any(|row| row.cells[cell].is_some()) {
            let widths = rows.iter().map(|row| measure_text_width(&row.text(cell)));
            columns.push(Column { heading, cell, width: widths.fold(heading.len(), usize::max) });
        }
    }
    columns
}

fn shrink(columns: &mut [Column], limit: usize) {
    let total: usize = columns.iter().map(|column| column.width + GAP.len()).sum();
    for _ in limit + GAP.len()..total {
        let elastic = columns.iter_mut().filter(|column| ELASTIC.contains(&column.heading));
        match elastic.max_by_key(|column| column.width) {
            Some(widest) if widest.width > 4 => widest.width -= 1,
            _ => break,
        }
    }
}

fn line(columns: &[Column], text_of: impl Fn(&Column) -> String) -> String {
    let cells: Vec<String> =
        columns.iter().map(|column| fit(&text_of(column), column.width)).collect();
    cells.join(GAP).trim_end().to_owned()
}

fn fit(mut text: &str, width: usize) -> String {
    // The end of a model's name says more than its brand does.
    for brand in ["AMD ", "NVIDIA ", "Intel(R) ", "Radeon ", "GeForce "] {
        if measure_text_width(text) > width {
            text = text.strip_prefix(brand).unwrap_or(text);
        }
    }
    let cut_mark = (measure_text_width(text) > width).then_some("~");
    pad_str(text, width, Alignment::Left, cut_mark).into_owned()
}
