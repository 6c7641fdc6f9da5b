//! From the adopted platforms to the view, and to what each table's hooks serve.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use log::{Level, info, log_enabled, warn};

use super::adopted::{AdoptedPlatform, Steering};
use super::served::ServedTable;
use crate::config::{Problem, Rules, cite};
use crate::host::image::Image;
use crate::host::imports::Imports;
use crate::inventory::{Fit, Isa};
use crate::opencl::model::{Device, PlatformClaims, View, attach, machine_with, read_model_names};
use crate::plan::Machine;
use crate::plan::rocr::OVERRIDE;
use crate::rocr;
use crate::settings::Settings;

pub struct Snapshot {
    /// In the order of the view's machine.
    pub platforms: Vec<&'static AdoptedPlatform>,
    pub view: View,
    /// By the number of the table's hooks.
    pub served: BTreeMap<usize, ServedTable>,
    pub problems: Vec<Problem>,
    pub has_offline_context: bool,
}

impl Snapshot {
    pub fn take(
        platforms: Vec<&'static AdoptedPlatform>,
        settings: &Settings,
        has_offline_context: bool,
    ) -> Self {
        let rules = &settings.rules;
        #[cfg(debug_assertions)]
        assert!(!settings.variables.is_on("CLSTEER_TEST_PANIC"), "a test asked for this panic");

        let keeps_indexes = rules.uses_indexes();
        let claims = |adopted: &&AdoptedPlatform| PlatformClaims {
            arrival: if keeps_indexes { adopted.arrival } else { 0 },
            ..adopted.devices().claims(&adopted.platform)
        };
        let claims: Vec<PlatformClaims> = platforms.iter().map(claims).collect();
        let mut view = View::new(&machine(&claims, settings), &claims, rules);
        if has_offline_context {
            view.keep_false_names();
        } else if view.has_repaired_name() && has_miopen() {
            info!("this program has loaded MIOpen, which assembles for a device's name");
            view.keep_false_names();
        }

        let mut served: BTreeMap<usize, ServedTable> = BTreeMap::new();
        for index in view.platform_order(platforms.len()) {
            if let Steering::Hooked(number) = platforms[index].steering {
                let table = served.entry(number).or_default();
                table.add_platform(platforms[index], index, &view, rules.is_pinned());
            }
        }
        Self { platforms, problems: view.problems(rules), view, served, has_offline_context }
    }

    /// The platforms that have a device whose binaries we relabel.
    pub fn relabelling_platforms(&self) -> impl Iterator<Item = &'static AdoptedPlatform> {
        let devices = self.view.devices.iter();
        let relabelled = devices.filter(|device| self.view.naming(device).relabelling.is_some());
        relabelled.map(|device| self.platforms[device.platform])
    }

    pub fn log_decisions(&self) {
        for (library, skip) in &self.view.skipped {
            info!("{library}: skipped by {}", cite("skip-drivers", skip));
        }
        for device in &self.view.devices {
            info!("{}: {}", self.view.describe(device), self.view.steps(device).join("; "));
            if device.fit() == Some(Fit::No) && rocr::machine_at_start().is_none() {
                info!("#{} keeps the override. {}", device.index, load_order_advice());
            }
        }
    }

    /// Warns of the first visible GPU whose kernels will fault, unless a rule asks for its ISA.
    pub fn warn_of_incompatible_code(&self, rules: &Rules) {
        let will_fault = |device: &&Device| {
            device.fit() == Some(Fit::No) && rules.isa_rule_for(&device.facts).is_none()
        };
        let device =
            self.view.visible().find(will_fault).filter(|_| !rules.leaves_overrides_alone());
        let Some(device) = device else { return };
        let value = device.compiles_for.map(Isa::as_override).unwrap_or_default();
        let fix = match rocr::machine_at_start() {
            Some(_) => "Start the program with `clsteer run`, or unset that".to_owned(),
            None => load_order_advice(),
        };
        let gpu = self.view.describe(device);
        warn!("{gpu} cannot run the code that {OVERRIDE}={value} gives it. {fix}");
    }
}

fn load_order_advice() -> String {
    let own = Image::own().map(|own| own.path().display().to_string()).unwrap_or_default();
    format!(
        "AMD's runtime started before clsteer was loaded: set OCL_ICD_FILENAMES={own}, or run \
         `sudo clsteer install`"
    )
}

/// Reading the kernel's files is most of what we add to a start, so it is done once.
fn machine(platforms: &[PlatformClaims], Settings { rules, variables }: &Settings) -> Machine {
    let mut machine = match rocr::machine_at_start() {
        Some(machine) => machine.clone(),
        None => machine_with(platforms, variables, rules.needed_detail()),
    };
    // The log names each GPU's model.
    if (log_enabled!(Level::Info) || rules.needs_models()) && machine.hardware.models.is_empty() {
        read_model_names(&mut machine, platforms);
    }
    attach(&mut machine, platforms);
    machine
}

/// MIOpen's OpenCL back end passes a device's name to the assembler, so there the name must be the
/// ISA that the driver compiles for. Its HIP back end has the same file name, and never asks us.
fn has_miopen() -> bool {
    let asks_opencl = |image: &Image| {
        let slots = Imports::of(image).and_then(|imports| imports.slots_for(b"clGetDeviceInfo"));
        slots.is_some_and(|slots| !slots.is_empty())
    };
    Image::all_named("MIOpen").iter().any(asks_opencl)
}
