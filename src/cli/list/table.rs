//! The table of `list`: a row for each OpenCL device and for each GPU that has none, with notes under
//! the rows that need them.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::error::cite;
use crate::config::{Api, Properties};
use crate::gpu::{Access, Compat, Kind, PciAddress};
use crate::opencl::{Device, Location};
use crate::policy::{IsaChange, Verdict, VisibleGpu, amd, graphics, nvidia};
use crate::sys::text::printable;
use console::{Alignment, Style, Term, measure_text_width, pad_str};

use crate::cli::error::Result;
use crate::cli::probe::prober::State;
use crate::cli::probe::resolved::{ListedGpu, Resolved};
use crate::cli::sys::output::{self, WIDTH, wrapped};

const HEADINGS: [&str; 7] = ["#", "MODEL", "NAME", "KIND", "MEMORY", "PCI", "OPENCL"];
/// When a terminal is too narrow, cells lose these prefixes, which say least. Only then are the
/// columns of [`TRUNCATED_COLUMNS`] cut.
const DROPPED_PREFIXES: [&str; 6] =
    ["0000:", "AMD ", "NVIDIA ", "Intel(R) ", "Radeon ", "GeForce "];
const TRUNCATED_COLUMNS: [&str; 3] = ["MODEL", "NAME", "OPENCL"];
const GAP: &str = "  ";

/// Notes that another feature adds to the table.
#[derive(Default)]
pub struct Notes {
    /// Each goes under the row with this `#`.
    pub by_index: BTreeMap<usize, String>,
    pub below: Vec<String>,
}

pub fn print(resolved: &Resolved, notes: &Notes) -> Result {
    output::print(render(Table::new(resolved, notes), &Term::stdout(), Style::new()))
}

pub fn print_to_stderr(resolved: &Resolved) {
    let rows = Table::new(resolved, &Notes::default());
    output::print_to_stderr(&render(rows, &Term::stderr(), Style::new().for_stderr()));
}

/// What the table says, before it is laid out.
struct Table {
    headings: Vec<String>,
    rows: Vec<Row>,
    /// These go below the table.
    notes: Vec<String>,
}

struct Row {
    /// One for each heading. A column that has only `None` is left out.
    cells: Vec<Option<String>>,
    is_visible: bool,
    notes: Vec<String>,
    address: Option<PciAddress>,
    kind: Kind,
}

impl Table {
    fn new(resolved: &Resolved, extra: &Notes) -> Self {
        let device_rows =
            resolved.devices().map(|device| (device_row(resolved, device), &device.properties));
        let bare = resolved.gpus.iter().filter(|listed| listed.devices.is_empty());
        let gpu_rows = bare.map(|listed| (gpu_row(resolved, listed), &listed.properties));
        let apis: Vec<_> =
            resolved.other_apis().map(|api| (api, resolved.plan.visible(api))).collect();

        let (mut rows, mut listed_gpus) = (Vec::new(), BTreeSet::new());
        for (mut row, properties) in device_rows.chain(gpu_rows) {
            row.notes
                .extend(properties.index.and_then(|index| extra.by_index.get(&index)).cloned());
            let gpu = resolved.gpus.iter().find(|listed| Some(listed.gpu.address) == row.address);
            let is_repeated = gpu.is_some_and(|listed| !listed_gpus.insert(listed.gpu.address));
            for (api, seen) in &apis {
                let cell = row.cell_for(*api, seen.filter(|_| gpu.is_some()), resolved);
                row.is_visible |= !is_repeated && !matches!(&*cell, "-" | "?" | "");
                row.cells.push(Some(if is_repeated { String::new() } else { cell }));
            }
            if let (Some(listed), false) = (gpu, is_repeated) {
                row.notes.extend(other_api_notes(resolved, listed));
            }
            rows.push(row);
        }

        let mut headings = Vec::from(HEADINGS.map(str::to_owned));
        headings.extend(apis.iter().map(|(api, _)| api.name().to_uppercase()));
        let mut notes = skipped_drivers(resolved);
        notes.extend(column_notes(resolved));
        notes.extend(extra.below.iter().cloned());
        Self { headings, rows, notes }
    }
}

impl Row {
    /// `name` is left out where it only repeats the model.
    fn new(
        properties: &Properties,
        name: Option<&str>,
        memory: Option<u64>,
        opencl: Option<String>,
    ) -> Self {
        let kind = match properties.kind {
            Kind::Discrete => "dGPU",
            Kind::Integrated => "iGPU",
            Kind::Gpu => "GPU",
            Kind::Cpu => "CPU",
            Kind::Accelerator => "accel",
            Kind::Custom => "custom",
        };
        let cells = vec![
            properties.index.map(|index| index.to_string()),
            properties.model.clone(),
            name.filter(|name| Some(name.trim()) != properties.model.as_deref()).map(str::to_owned),
            Some(kind.into()),
            memory.map(size),
            properties.address.map(|address| address.to_string()),
            opencl,
        ];
        let Properties { address, kind, .. } = *properties;
        Self { cells, is_visible: false, notes: Vec::new(), address, kind }
    }

    /// This row's cell in an API's column. `seen` is that API's GPUs, or `None` if we cannot tell.
    fn cell_for(&self, api: Api, seen: Option<&[VisibleGpu]>, resolved: &Resolved) -> String {
        let Some(seen) = seen else { return if self.kind.is_gpu() { "?" } else { "-" }.into() };
        match seen.iter().position(|gpu| Some(gpu.address) == self.address) {
            Some(_) if api == Api::Vulkan && !orders_vulkan(resolved) => "yes".into(),
            Some(index) => index.to_string(),
            None => "-".into(),
        }
    }
}

/// Whether the rules set Vulkan's order. Otherwise its loader does.
fn orders_vulkan(Resolved { rules, view, .. }: &Resolved) -> bool {
    rules.steers(Api::Vulkan) && (graphics::is_concerned_by(rules) || view.allocation.is_some())
}

/// Formats a size as a selector takes it. It rounds, as a card reports a little less than its
/// nominal size.
fn size(bytes: u64) -> String {
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    match mebibytes / 1024.0 {
        ..0.97 => format!("{mebibytes:.0}M"),
        small @ ..10.0 if (small / small.round() - 1.0).abs() > 0.03 => format!("{small:.1}G"),
        gibibytes => format!("{gibibytes:.0}G"),
    }
}

fn device_row(resolved: &Resolved, device: &Device) -> Row {
    let (view, properties) = (&resolved.view, &device.properties);
    let mut notes = view.steps(device);
    if matches!(view.verdict(device), Verdict::Free) {
        notes.remove(0);
    }
    if let (Some(isa), Some(target)) = (properties.isa, device.compiles_for) {
        if device.compat() == Some(Compat::None) {
            notes.push(format!("incompatible: it is a {isa}, but compiled as {target}"));
        } else if isa != target {
            notes.push(format!("compiled as {target}"));
        }
    }
    if properties.is_duplicate() {
        notes.push("duplicate: a preferred driver offers this GPU too".into());
    }
    if let Location::OneOf(_) = device.location {
        notes.push(format!("its address is {}; nothing tells which", device.location));
    }
    let position = view.position(device).map_or("-".into(), |position| position.to_string());
    let opencl = format!("{position:3} {}", device.driver.name());
    let naming = view.naming(device);
    // Mesa's name is the model, and then its versions.
    let repeats_model =
        properties.model.as_ref().is_some_and(|model| naming.name.starts_with(model));
    let name = Some(&*naming.name).filter(|_| naming.chosen_by.is_some() || !repeats_model);
    let is_visible = view.verdict(device).is_visible();
    Row { notes, is_visible, ..Row::new(properties, name, properties.memory, Some(opencl)) }
}

fn gpu_row(resolved: &Resolved, listed: &ListedGpu) -> Row {
    let ListedGpu { gpu, properties, .. } = listed;
    let verdict = resolved.verdict_on_gpu(properties);
    let mut notes =
        Vec::from_iter((!matches!(verdict, Verdict::Free)).then(|| verdict.to_string()));
    if !listed.has_no_driver {
        notes.push("in OpenCL it may be one of the devices with no address".into());
    } else if !matches!(verdict, Verdict::Skipped(_) | Verdict::NotAllocated | Verdict::NotLeased) {
        notes.extend(why_no_driver_shows(resolved, listed));
    }
    let in_hip = resolved.plan.visible(Api::Hip).into_iter().flatten();
    let isa = in_hip.filter(|seen| seen.address == gpu.address).find_map(|seen| seen.foreign_isa);
    notes.extend(isa.map(|isa| format!("in HIP, compiled as {isa}")));
    // The kernel tells the memory of a whole card.
    let memory = properties.memory.filter(|_| !gpu.is_partition(&resolved.view.gpus));
    let opencl = (!listed.has_no_driver).then(|| "?".into());
    Row { notes, ..Row::new(properties, properties.name.as_deref(), memory, opencl) }
}

fn why_no_driver_shows(resolved: &Resolved, ListedGpu { gpu, .. }: &ListedGpu) -> Option<String> {
    let change = resolved.scan.machine.amd_runtime.isa_at(gpu.address);
    let reason = match (gpu.access, change) {
        (Some(Access::Denied), _) => return Some("you may not open its device file".into()),
        (Some(Access::Withheld | Access::Missing), _) => {
            return Some("this job or container was not given it".into());
        }
        (_, Some(IsaChange { given: Some(isa), .. })) => {
            format!("; it is compiled as {isa}, which AMD's runtime may not support")
        }
        (_, Some(_)) => {
            "; it is exempt from the override, and AMD's runtime may not support its chip".into()
        }
        // One line for all GPUs says so then.
        (_, None) if resolved.view.devices.is_empty() => return None,
        (_, None) => String::new(),
    };
    Some(format!("no OpenCL driver shows it{reason}"))
}

fn other_api_notes(resolved: &Resolved, listed: &ListedGpu) -> Vec<String> {
    let (Resolved { plan, rules, .. }, address) = (resolved, listed.gpu.address);
    let has = |api| rules.steers(api) && plan.position(api, address).is_some();
    let mut notes = Vec::new();
    let is_changed = plan.rocr_changes.isa_at(address).is_some() && !plan.amd.hip.is_empty();
    let is_in_opencl = resolved.position(Api::OpenCl, listed).is_some();
    if rules.steers(Api::Hip) && is_changed && is_in_opencl && !has(Api::Hip) {
        notes
            .push("not in HIP beside a GPU that keeps the override: its kernels would fail".into());
    }
    if let Verdict::NotPinned(_) = resolved.verdict_on_gpu(&listed.properties) {
        let own_api = [Api::Hip, Api::Cuda].into_iter().find(|&api| has(api));
        notes.extend(
            own_api.map(|api| format!("a stored pin leaves another vendor's card to {api}")),
        );
    }
    if rules.apis.is_some() && rules.steers_other_apis() {
        notes.extend(has(Api::OpenGl).then(|| "OpenGL prefers it under `clsteer run`".into()));
        notes.extend(
            selecting_variable(resolved, listed).map(|variable| format!("by hand: {variable}")),
        );
    }
    notes
}

/// The vendor's own environment variable that picks this GPU, without clsteer.
fn selecting_variable(
    resolved: &Resolved,
    ListedGpu { gpu, properties, .. }: &ListedGpu,
) -> Option<String> {
    if resolved.outside_the_job(properties).is_some() {
        return None;
    }
    let numbered = amd::numbered(&resolved.view.gpus);
    Some(match numbered.iter().position(|other| other.address == gpu.address) {
        Some(index) => format!("{}={index}", amd::ROCR_VISIBLE_DEVICES),
        None if gpu.has_nvidia_driver() => {
            format!("{}=GPU-{}", nvidia::CUDA_VISIBLE_DEVICES, &properties.uuid?.digits()[..8])
        }
        None => format!("{}={}", graphics::MESA_GPU, graphics::mesa_name(gpu.address)),
    })
}

fn column_notes(resolved: &Resolved) -> Vec<String> {
    let Resolved { plan, rules, .. } = resolved;
    let mut notes = Vec::new();
    if rules.steers(Api::Cuda) && plan.changes_cuda && plan.cuda.is_none() {
        notes.push("CUDA cannot be steered, as nothing tells which GPUs it has.".into());
    }
    if games_may_differ(resolved) {
        notes.push(
            "Games get the VULKAN column only under `clsteer run`, or by a rule with --app.".into(),
        );
    }
    notes
}

/// Whether a game may pick another GPU than the table's first for Vulkan. A login does not steer
/// games, and they prefer a card anyway, so a rule that only hides an iGPU needs no reminder.
fn games_may_differ(resolved: &Resolved) -> bool {
    let Resolved { plan, rules, gpus, .. } = resolved;
    let is_card = |listed: &&ListedGpu| {
        listed.properties.kind == Kind::Discrete && graphics::has_vulkan(&listed.gpu)
    };
    let is_moved = |(nth, card): (usize, &ListedGpu)| {
        plan.position(Api::Vulkan, card.gpu.address) != Some(nth)
    };
    resolved.other_apis().any(|api| api == Api::Vulkan)
        && orders_vulkan(resolved)
        && !rules.has_own_block
        && gpus.iter().filter(is_card).enumerate().any(is_moved)
}

/// A line for each driver that `skip-drivers` leaves out.
fn skipped_drivers(resolved: &Resolved) -> Vec<String> {
    let mut skipped = Vec::new();
    for entry in resolved.entries().filter(|entry| entry.state == State::Skipped) {
        skipped.extend(
            resolved.rules.skips_library(&entry.library).map(|rule| (&entry.library, rule)),
        );
    }
    skipped.extend(resolved.view.skipped.iter().map(|(library, rule)| (library, rule)));
    let line = |(library, rule)| format!("{library} is skipped by {}", cite("skip-drivers", rule));
    skipped.into_iter().map(line).collect()
}

/// Lays out the table. Only a terminal gets colour, and cells that are cut to fit.
fn render(Table { headings, rows, notes }: Table, terminal: &Term, plain: Style) -> String {
    let mut columns = Vec::new();
    for (nth, heading) in headings.into_iter().enumerate() {
        if rows.iter().any(|row| row.cells[nth].is_some()) {
            let cells = rows.iter().map(|row| printable(row.cells[nth].as_deref().unwrap_or("-")));
            columns.push(Column([heading].into_iter().chain(cells).collect()));
        }
    }
    if terminal.is_term() {
        let width = terminal.size_checked().map_or(WIDTH, |(_, width)| width.into());
        shrink(&mut columns, width.max(WIDTH));
    }
    let widths: Vec<usize> = columns.iter().map(Column::width).collect();
    let line = |nth: usize, style: Style| {
        let cells = columns.iter().zip(&widths);
        let cells = cells.map(|(column, &width)| pad(&column.0[nth], width, None));
        style.apply_to(cells.collect::<Vec<_>>().join(GAP).trim_end()).to_string()
    };

    let mut lines = Vec::from_iter((!rows.is_empty()).then(|| line(0, plain.clone().bold())));
    for (nth, row) in rows.iter().enumerate() {
        let style = if row.is_visible { plain.clone().green() } else { plain.clone().dim() };
        lines.push(line(nth + 1, style));
        for note in &row.notes {
            let note = wrapped(note, "     ", "       ");
            lines.push(plain.clone().yellow().apply_to(note).to_string());
        }
    }
    lines.extend(notes.iter().map(|note| wrapped(note, "", "  ")));
    lines.into_iter().map(|line| line + "\n").collect()
}

/// A heading, and then a cell for each row.
struct Column(Vec<String>);

impl Column {
    fn width(&self) -> usize {
        self.0.iter().map(|cell| measure_text_width(cell)).max().unwrap_or(0)
    }
}

fn pad(text: &str, width: usize, cut_mark: Option<&str>) -> String {
    pad_str(text, width, Alignment::Left, cut_mark).into_owned()
}

/// Shortens cells until a line is at most `limit` wide, or none can be shortened further.
fn shrink(columns: &mut [Column], limit: usize) {
    let excess = |columns: &[Column]| {
        let total: usize = columns.iter().map(|column| column.width() + GAP.len()).sum();
        total.saturating_sub(limit + GAP.len())
    };
    for prefix in DROPPED_PREFIXES {
        if excess(columns) > 0 {
            for cell in columns.iter_mut().flat_map(|column| &mut column.0) {
                *cell = cell.strip_prefix(prefix).unwrap_or(cell).to_owned();
            }
        }
    }
    let mut widths: Vec<usize> = columns.iter().map(Column::width).collect();
    for _ in 0..excess(columns) {
        let elastic =
            (0..widths.len()).filter(|&nth| TRUNCATED_COLUMNS.contains(&&*columns[nth].0[0]));
        match elastic.max_by_key(|&nth| widths[nth]) {
            Some(widest) if widths[widest] > 6 => widths[widest] -= 1,
            _ => break,
        }
    }
    for (column, width) in columns.iter_mut().zip(widths) {
        for cell in column.0.iter_mut().filter(|cell| measure_text_width(cell) > width) {
            *cell = pad(cell, width, Some("~"));
        }
    }
}
