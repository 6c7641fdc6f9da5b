//! Applies the rules to the identified devices: which are visible, in what order, and under what name.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;

use super::code_object::Relabelling;
use super::device::{Device, ReportedPlatform};
use super::identify::identify;
use super::join::Location;
use crate::config::error::cite;
use crate::config::{Driver, DriverPattern, Located, Names, Origin, ParseError, Problem, Rules};
use crate::gpu::{Compat, Gpu, Isa};
use crate::policy::select::decide;
use crate::policy::{
    Allocation, Candidate, JobLimits, JobStatus, Machine, RuntimeIndex, Selection, Verdict, intel,
};
use crate::sys::Env;
use crate::sys::text::{printable, shortened};

/// What OpenCL programs see on a machine under a set of rules.
pub struct View {
    /// The machine's GPUs, with the model names that their devices report.
    pub gpus: Vec<Gpu>,
    /// The GPUs that a scheduler has allocated to this job.
    pub allocation: Option<Allocation>,
    /// In the default order, hidden ones too.
    pub devices: Vec<Device>,
    /// In the order of their first visible devices, empty ones last. Skipped drivers are left out.
    pub platforms: Vec<PlatformView>,
    /// Each skipped driver's library, and the rule that skips it.
    pub skipped: Vec<(String, Located<DriverPattern>)>,
    /// The decision for each of `devices`.
    selection: Selection,
    /// One for each of `devices`.
    namings: Vec<Naming>,
    keeps_empty_platforms: bool,
    /// No driver offers a GPU, so an empty platform that can compile offline is of use.
    is_build_host: bool,
}

/// One platform as programs see it.
pub struct PlatformView {
    /// Its index among the platforms that the view was made from.
    pub platform: usize,
    pub driver: Driver,
    /// Indexes into [`View::devices`], in the order that programs see.
    pub visible: Vec<usize>,
}

/// The indexes of a device's platform and of the device on it, as programs see them.
#[derive(Clone, Copy)]
pub struct Position {
    pub platform: usize,
    pub device: usize,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.platform, self.device)
    }
}

impl View {
    pub fn new(machine: &Machine, platforms: &[ReportedPlatform], rules: &Rules) -> Self {
        let (devices, limits) =
            (identify(machine, platforms, rules), JobLimits::new(machine, rules));
        let mut gpu_properties = BTreeMap::new();
        if !rules.skip_gpus.is_empty() {
            gpu_properties
                .extend(machine.gpus.iter().map(|gpu| (gpu.address, machine.properties_of(gpu))));
        }
        let candidates: Vec<Candidate> = devices
            .iter()
            .map(|device| Candidate {
                gpu: device.properties.address.and_then(|address| gpu_properties.get(&address)),
                is_incompatible: device.compat() == Some(Compat::None),
                ..Candidate::new(
                    &device.properties,
                    runtime_index(device, &machine.environment),
                    job_status(device, &limits),
                )
            })
            .collect();
        let mut view = Self {
            selection: decide(&candidates, rules),
            namings: devices.iter().map(|device| Naming::choose(device, rules)).collect(),
            gpus: with_device_models(&devices, &machine.gpus),
            allocation: limits.allocation,
            is_build_host: !devices.iter().any(|device| device.properties.kind.is_gpu())
                && !machine.is_rocm_emptied_by_rules(),
            devices,
            platforms: Vec::new(),
            skipped: Vec::new(),
            keeps_empty_platforms: rules.is_disabled || rules.keep_empty_platforms == Some(true),
        };
        view.add_platforms(platforms, rules);
        view
    }

    fn add_platforms(&mut self, platforms: &[ReportedPlatform], rules: &Rules) {
        let is_on = |platform: usize, index: usize| self.devices[index].platform == platform;
        for (platform, reported) in platforms.iter().enumerate() {
            let driver = reported.driver();
            if let Some(skip) = rules.skips(&driver) {
                self.skipped.push((driver.library, skip.clone()));
                continue;
            }
            let mut visible = self.selection.visible.clone();
            visible.retain(|&index| is_on(platform, index));
            self.platforms.push(PlatformView { platform, driver, visible });
        }
        self.platforms.sort_by(|a, b| a.driver.preference().cmp(&b.driver.preference()));
        self.platforms.sort_by_cached_key(|shown| {
            let first =
                self.selection.visible.iter().position(|&index| is_on(shown.platform, index));
            first.unwrap_or(usize::MAX)
        });
    }

    pub fn verdict(&self, device: &Device) -> &Verdict {
        &self.selection.decisions[device.index].verdict
    }

    pub fn naming(&self, device: &Device) -> &Naming {
        &self.namings[device.index]
    }

    pub fn has_repaired_name(&self) -> bool {
        self.namings.iter().any(Naming::is_repaired)
    }

    /// Undoes the repair of names. A name that the user chose stays.
    pub fn restore_reported_names(&mut self) {
        for (naming, device) in self.namings.iter_mut().zip(&self.devices) {
            if naming.is_repaired() {
                (naming.name, naming.hidden_override) = (device.reported.name.clone(), None);
            }
        }
    }

    /// The answer to `clGetPlatformIDs` for a loader that has the platforms for which `loader_has` holds.
    pub fn listed(&self, loader_has: impl Fn(usize) -> bool) -> Vec<&PlatformView> {
        let mut listed: Vec<_> =
            self.platforms.iter().filter(|shown| loader_has(shown.platform)).collect();
        if !self.keeps_empty_platforms && listed.iter().any(|shown| !shown.visible.is_empty()) {
            // AMD's drivers have `cl_amd_offline_devices`.
            listed.retain(|shown| {
                !shown.visible.is_empty() || (self.is_build_host && shown.driver.is_amd())
            });
        }
        listed
    }

    /// The indexes of all `count` platforms of the machine: in our order, and skipped ones last.
    pub fn platform_order(&self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = self.platforms.iter().map(|shown| shown.platform).collect();
        let skipped: Vec<usize> = (0..count).filter(|index| !order.contains(index)).collect();
        order.extend(skipped);
        order
    }

    /// The visible devices, in the order that programs see.
    pub fn visible(&self) -> impl Iterator<Item = &Device> {
        self.platforms.iter().flat_map(|shown| &shown.visible).map(|&index| &self.devices[index])
    }

    pub fn has_visible_device(&self) -> bool {
        !self.selection.visible.is_empty()
    }

    pub fn position(&self, device: &Device) -> Option<Position> {
        let platform = self.platforms.iter().position(|shown| shown.platform == device.platform)?;
        let visible = &self.platforms[platform].visible;
        Some(Position {
            platform,
            device: visible.iter().position(|&index| index == device.index)?,
        })
    }

    /// The GPUs that no device can be. They are numbered after all devices.
    pub fn gpus_without_device(&self) -> Vec<&Gpu> {
        let has_device = |gpu: &Gpu| self.devices.iter().any(|device| device.may_be(gpu));
        self.gpus.iter().filter(|gpu| gpu.has_compute_vendor() && !has_device(gpu)).collect()
    }

    /// A problem for each index selector that names no device or GPU.
    pub fn bad_indexes(&self, rules: &Rules) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (_, rule) in rules.selectors() {
            let Some(index) = rule.value.index() else { continue };
            if index >= self.devices.len() + self.gpus_without_device().len() {
                problems.push(Problem::new(rule.origin.clone(), no_such_index(index)));
            }
        }
        problems
    }

    /// Errors in the rules that show only against the devices: a bad index, or a pin that matches none.
    pub fn problems(&self, rules: &Rules) -> Vec<Problem> {
        let mut problems = self.bad_indexes(rules);
        // In the other cases the pin is empty on purpose, or its error has been reported.
        if problems.is_empty() && rules.lost_pin.is_none() && !self.has_visible_device() {
            let error = ParseError::new("`only` matches no visible device, so none is shown")
                .with_hint(match &self.allocation {
                    Some(allocation) => {
                        format!("it chooses within this job's allocation: {allocation}")
                    }
                    None => "`clsteer list` shows the devices".into(),
                });
            let first_pin = rules.pinned().first();
            problems.extend(first_pin.map(|rule| Problem::new(rule.origin.clone(), error)));
        }
        problems
    }

    /// A device as messages name it: `#1 gfx1036 (AMD Radeon Graphics, 0000:15:00.0, rocm)`.
    pub fn describe(&self, device: &Device) -> String {
        let name = &self.naming(device).name;
        let mut details = Vec::new();
        if let Some(model) = device.properties.model.as_ref().filter(|model| !name.contains(*model))
        {
            details.push(shortened(model, 60));
        }
        details.extend(device.properties.address.map(|address| address.to_string()));
        details.push(shortened(&device.driver.name(), 30));
        format!("#{} {} ({})", device.index, shortened(name, 60), details.join(", "))
    }

    /// What the rules did to a device, starting with whether it is shown.
    pub fn steps(&self, device: &Device) -> Vec<String> {
        let (decision, naming) = (&self.selection.decisions[device.index], self.naming(device));
        let mut steps = vec![decision.verdict.to_string()];
        if let (Some(rule), true) = (&decision.ordered_by, decision.verdict.is_visible()) {
            steps.push(format!("moved forward by {}", cite("order", rule)));
        }
        if let (Some(asked), Some(given)) = (device.properties.asked_isa, device.compiles_for) {
            if asked != given && device.properties.isa == Some(given) {
                steps.push(format!("exempt from the override: compiled as {given}, not {asked}"));
            }
        }
        let reported = shortened(&device.reported.name, 60);
        if let Some(origin) = &naming.chosen_by {
            steps.push(format!("renamed from {reported} ({origin})"));
        } else if naming.is_repaired() {
            steps.push(format!("name repaired: the driver claims {reported}"));
        }
        steps
    }
}

fn with_device_models(devices: &[Device], gpus: &[Gpu]) -> Vec<Gpu> {
    let mut gpus = gpus.to_vec();
    for gpu in &mut gpus {
        let device = devices.iter().find(|device| device.properties.address == Some(gpu.address));
        if let Some(model) = device.and_then(|device| device.properties.model.as_ref()) {
            gpu.model = Some(model.clone());
        }
    }
    gpus
}

/// Whether the job's allocation and lease include this device.
fn job_status(device: &Device, limits: &JobLimits) -> JobStatus {
    let Some(allocation) = &limits.allocation else { return limits.status_of(&device.properties) };
    let is_allocated_anyway = match &device.location {
        Location::Certain(_) => false,
        // We cannot tell which GPU it is, but its driver lists only allocated ones.
        _ if device.visibility_masks().iter().any(|name| allocation.env.contains(name)) => true,
        Location::OneOf(twins) => twins.iter().all(|twin| allocation.gpus.contains(twin)),
        _ => false,
    };
    if is_allocated_anyway {
        limits.status_in_lease(&device.properties)
    } else {
        limits.status_of(&device.properties)
    }
}

/// The device's position in its driver's list, and whether the user's visibility mask set that order.
fn runtime_index(device: &Device, environment: &Env) -> RuntimeIndex {
    // Intel's mask hides devices, but does not reorder them.
    let can_reorder = |name: &&&str| **name != intel::ZE_AFFINITY_MASK;
    let is_users_order =
        device.visibility_masks().iter().filter(can_reorder).any(|name| environment.has(name));
    RuntimeIndex { list: device.platform, position: device.ordinal, is_users_order }
}

/// The error for an index past the end. A large number is more likely part of a model's name.
fn no_such_index(index: usize) -> ParseError {
    let error = ParseError::new(format!("there is no device #{index}"));
    if index >= 100 {
        error.meaning(format!("name={index}"))
    } else {
        error.with_hint("see `clsteer list`")
    }
}

/// The name that programs see for a device, and the other answers that must agree with it.
#[derive(Clone, Debug)]
pub struct Naming {
    pub name: String,
    /// The rule whose template gave the name.
    pub chosen_by: Option<Origin>,
    /// A new `CL_DEVICE_BOARD_NAME_AMD`.
    pub board: Option<String>,
    pub hidden_override: Option<HiddenOverride>,
    /// Lets the device load binaries for its native ISA, which its name invites.
    pub relabelling: Option<Relabelling>,
}

/// An ISA override that the device's name no longer shows, because we have changed the name.
#[derive(Clone, Copy, Debug)]
pub struct HiddenOverride {
    pub true_isa: Isa,
    pub compiles_for: Isa,
}

impl Naming {
    pub fn choose(device: &Device, rules: &Rules) -> Self {
        let Device { reported, properties, .. } = device;
        let from_template = name_from_template(device, rules);
        let keeps_names =
            rules.is_disabled || matches!(rules.names, Some(Located { value: Names::Keep, .. }));
        let name = match (&from_template, &properties.name) {
            (Some(chosen), _) => chosen.value.clone(),
            (None, Some(true_name)) if !keeps_names => printable(true_name),
            (None, _) => reported.name.clone(),
        };
        let board = match &from_template {
            Some(chosen) if reported.board.is_some() => Some(chosen.value.clone()),
            _ if reported.has_blank_board() => properties.model.as_deref().map(printable),
            _ => None,
        };
        let is_renamed = from_template.is_some() || name != reported.name;
        let hidden_override = match (properties.isa, device.compiles_for) {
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

    /// Whether the name shows the chip's native ISA in place of the override that the driver reports.
    pub fn is_repaired(&self) -> bool {
        self.chosen_by.is_none() && self.hidden_override.is_some()
    }
}

/// The name from the user's `rename` or `names` rule. A template that needs an unknown property is
/// skipped, so that nothing is renamed on a guess.
fn name_from_template(device: &Device, rules: &Rules) -> Option<Located<String>> {
    let properties = &device.properties;
    let mut renames = rules.renames.iter().flatten();
    let rename =
        renames.find(|rename| rename.devices.iter().any(|rule| rule.value.matches(properties)));
    if let Some(Located { value: template, origin }) = rename.map(|rename| &rename.name) {
        if let Some(value) = template.fill(properties) {
            return Some(Located { value, origin: origin.clone() });
        }
    }
    match &rules.names {
        Some(Located { value: Names::Template(template), origin }) if properties.kind.is_gpu() => {
            Some(Located { value: template.fill(properties)?, origin: origin.clone() })
        }
        _ => None,
    }
}
