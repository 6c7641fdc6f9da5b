//! `clsteer list`

mod json;
mod table;

use std::collections::BTreeMap;
use std::path::Path;

use clsteer::host::{Program, Variables};
use clsteer::identity::Device;
use clsteer::rules::{Config, Origin, Outcome, Problem, Verdict, View, cite};

use crate::arguments::Flags;
use crate::failure::{Failure, Result};
use crate::lease::{self, Holder};
use crate::machine_file::Survey;
use crate::output;
use crate::survey::{self, Places, State};

pub const WHAT_TO_INSTALL: &str = "Install the loader and your GPU's driver. On Debian or Ubuntu these are \
    ocl-icd-libopencl1, and rocm-opencl-icd or mesa-opencl-icd (AMD), nvidia-opencl-icd (NVIDIA), \
    intel-opencl-icd (Intel) or pocl-opencl-icd (any CPU)";

pub fn list(as_json: bool, machine: Option<&Path>, flags: &Flags) -> Result {
    let variables = Variables::of_process();
    let config = flags.config(&variables, Program::default)?;
    let survey = machine.map_or_else(
        || survey::of(&Places::of_programs(&variables), &config, &variables),
        Survey::read,
    )?;
    let mut listing = Listing::new(&survey, &config);
    if machine.is_none() {
        listing.holders = lease::holders(&listing.view, &variables);
    }
    if as_json {
        output::print_json(&json::document(&listing))?;
    } else {
        output::print(listing.table(console::Style::new()))?;
    }
    listing.warn();
    let has_saved_rules =
        config.rules().iter().any(|(_, rule)| matches!(rule.origin, Origin::Line(..)));
    if has_saved_rules && machine.is_none() && !as_json {
        listing.warn_if_not_installed();
    }
    if listing.view.devices.is_empty() {
        return Err(Failure::new(listing.why_empty()));
    }
    if listing.pin_fails() { Err(Failure::reported()) } else { Ok(()) }
}

/// A machine under a configuration, ready to be shown.
pub struct Listing<'a> {
    survey: &'a Survey,
    config: &'a Config,
    pub view: View,
    /// By device index.
    holders: BTreeMap<usize, Holder>,
}

impl<'a> Listing<'a> {
    pub fn new(survey: &'a Survey, config: &'a Config) -> Self {
        Self { survey, config, view: View::new(&survey.machine, config), holders: BTreeMap::new() }
    }

    /// Visible devices in the order that applications see, then hidden ones.
    fn devices(&self) -> impl Iterator<Item = &Device> {
        let hidden = self
            .view
            .devices
            .iter()
            .filter(|device| !self.view.outcomes[device.index].verdict.is_visible());
        self.view.visible().chain(hidden)
    }

    fn entries(&self) -> impl Iterator<Item = &survey::Entry> {
        self.survey.setup.iter().flat_map(|setup| &setup.entries)
    }

    /// A line for each driver that `skip-drivers` leaves out.
    fn skipped(&self) -> Vec<String> {
        let unloaded = self
            .entries()
            .filter(|entry| entry.state == State::Skipped)
            .filter_map(|entry| Some((&entry.library, self.config.skips_library(&entry.library)?)));
        let all = unloaded.chain(self.view.skipped.iter().map(|(library, rule)| (library, rule)));
        all.map(|(library, rule)| format!("{library} is skipped by {}", cite("skip-drivers", rule)))
            .collect()
    }

    /// Whether devices are pinned, and none of them is there to be shown.
    pub fn pin_fails(&self) -> bool {
        self.config.only.as_ref().is_some_and(|only| !only.value.is_empty())
            && !self.view.has_visible_device()
    }

    /// Tells of drivers that failed, and of rules that cannot hold on this machine.
    pub fn warn(&self) {
        for trouble in self.entries().filter_map(survey::Entry::trouble) {
            output::warn(format!("{trouble}; see `clsteer doctor`"));
        }
        Problem::summarize(&self.view.problems(self.config)).iter().for_each(output::warn);
        let hides = |outcome: &Outcome| matches!(outcome.verdict, Verdict::Hidden(_));
        if self.config.only.is_none()
            && !self.view.has_visible_device()
            && self.view.outcomes.iter().any(hides)
        {
            output::warn("every device is hidden; `clsteer reset` undoes `clsteer hide`");
        }
    }

    pub fn warn_if_not_installed(&self) {
        if self.survey.setup.as_ref().is_some_and(|setup| !setup.installed) {
            output::warn(format!(
                "clsteer is not installed, so the rules hold only under `clsteer run`; install it with `{} install`",
                output::sudo_clsteer()
            ));
        }
    }

    /// For a command that cannot go on: shows on standard error what there is.
    pub fn refuse(&self, failure: Failure) -> Failure {
        self.warn();
        output::print_to_stderr(&self.table(console::Style::new().for_stderr()));
        failure
    }

    fn why_empty(&self) -> String {
        let has_driver = self.entries().any(|entry| entry.state != State::Clsteer);
        if has_driver || !self.survey.machine.platforms.is_empty() {
            "no OpenCL driver offers a device; `clsteer doctor` can say why".into()
        } else {
            format!("no OpenCL driver is installed. {WHAT_TO_INSTALL}")
        }
    }
}
