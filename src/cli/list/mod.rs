//! `clsteer list`, and the warnings about drivers and rules that other commands print too.

pub mod json;
pub mod table;

use std::path::Path;

use crate::config::error::cite;
use crate::config::{Api, Problem};
use crate::policy::job;
use crate::sys::Env;

use crate::cli::context::Context;
use crate::cli::error::{Failure, Result};
use crate::cli::probe::prober::{ProbeResult, Prober, State};
use crate::cli::probe::resolved::Resolved;
use crate::cli::probe::scan::Scan;
use crate::cli::sys::{libraries, output};

const WHAT_TO_INSTALL: &str = "Install the loader and your GPU's driver, or pocl-opencl-icd for any \
    CPU; `clsteer doctor` names the packages";

/// Scans this machine, or reads a machine file, and applies the rules.
pub fn resolve(context: &Context, machine_file: Option<&Path>) -> Result<Resolved> {
    let rules = context.checked_rules()?;
    let scan = match machine_file {
        Some(path) => Scan::read(path)?,
        None => {
            let mut scan = Scan::current(context)?;
            if let Some(setup) = &mut scan.setup {
                setup.conflict =
                    Prober::new(&context.env)?.steered(rules).conflict(&setup.entries)?;
                setup.other_apis = libraries::installed_apis(&context.env);
            }
            scan
        }
    };
    Ok(Resolved::new(&scan, rules))
}

/// Fails if no API has a device, or if the pin matches none.
pub fn exit_status(resolved: &Resolved) -> Result {
    if resolved.view.devices.is_empty() {
        if ![Api::Hip, Api::Cuda].into_iter().any(|api| resolved.kernel_offers(api)) {
            return Err(Failure::new(why_empty(resolved)));
        }
        output::tell(why_empty(resolved));
    }
    if resolved.pin_fails() || resolved.pin_matches_nothing() {
        return Err(Failure::reported());
    }
    Ok(())
}

/// Warns of each driver that only `OCL_ICD_FILENAMES` names, if the system's loader ignores that. We
/// list those drivers all the same, as `run` and other loaders load them.
pub fn warn_of_ignored_filenames(resolved: &Resolved, env: &Env) {
    let Some(loader) = resolved.scan.setup.as_ref().and_then(|setup| setup.loader.as_ref()) else {
        return;
    };
    if loader.reads_filenames {
        return;
    }
    for library in env.paths("OCL_ICD_FILENAMES") {
        if resolved
            .entries()
            .any(|entry| entry.file.is_some() && library == Path::new(&entry.library))
        {
            continue;
        }
        output::warn(format!(
            "the loader {} ignores OCL_ICD_FILENAMES, so its programs get {} from there only under \
             `clsteer run`",
            loader.path.display(),
            library.display()
        ));
    }
}

/// Warns of drivers that failed, and of rules that cannot hold on this machine.
pub fn warn_of_problems(resolved: &Resolved) {
    let Resolved { view, rules, .. } = resolved;
    for trouble in resolved.entries().filter_map(ProbeResult::trouble) {
        output::warn(format!("{trouble}; see `clsteer doctor`"));
    }
    for file in resolved.scan.setup.iter().flat_map(|setup| &setup.orphans) {
        output::warn(format!("nothing loads the driver of {file}; see `clsteer doctor`"));
    }
    for conflict in resolved.scan.setup.iter().flat_map(|setup| &setup.conflict) {
        output::warn(format!("{}; see `clsteer doctor`", conflict.trouble()));
    }
    if job::repetition_loses_gpus(&view.gpus, &resolved.scan.machine.environment) {
        output::warn(
            "AMD's runtime applies this job's visibility mask twice, and so loses some GPUs; \
             `clsteer run` sets it only once",
        );
    }
    if resolved.has_gpu_for_other_apis() && !resolved.pin_matches_nothing() {
        return warn_of_bad_indexes(resolved);
    }
    Problem::summarize(&view.problems(rules)).iter().for_each(output::warn);
    if resolved.hides_every_device() {
        output::warn(
            "every device is hidden; `clsteer reset`, with the same flags, undoes `clsteer hide`",
        );
    }
}

pub fn warn_of_bad_indexes(resolved: &Resolved) {
    Problem::summarize(&resolved.view.bad_indexes(&resolved.rules)).iter().for_each(output::warn);
}

/// Warns a job that did not choose its GPUs itself of those on which no kernel will run.
pub fn warn_of_incompatible_gpus(resolved: &Resolved) {
    for address in resolved.incompatible_gpus() {
        let listed = resolved.gpus.iter().find(|listed| listed.gpu.address == address);
        let model = listed.and_then(|listed| listed.properties.model.as_deref());
        let name = model.unwrap_or("the GPU");
        output::warn(format!("kernels will not run on {name} ({address}); see `clsteer doctor`"));
    }
}

pub fn warn_if_not_installed(resolved: &Resolved) {
    if resolved.scan.setup.as_ref().is_some_and(|setup| !setup.installed) {
        output::warn(format!(
            "clsteer is not installed, so the rules hold only under `clsteer run`; install it with \
             `{} install`",
            output::sudo_clsteer()
        ));
    }
}

/// Shows the warnings and the table on standard error for a command that cannot go on, and returns
/// its failure.
pub fn before_failing(resolved: &Resolved, failure: Failure) -> Failure {
    warn_of_problems(resolved);
    if let Some(rule) = resolved.hide_that_beats_pin() {
        output::warn(format!("{} wins over a pin; lift it with --show", cite("hide", rule)));
    }
    table::print_to_stderr(resolved);
    failure
}

fn why_empty(resolved: &Resolved) -> String {
    let has_driver = resolved.entries().any(|entry| entry.state != State::Clsteer)
        || resolved.scan.setup.as_ref().is_some_and(|setup| !setup.orphans.is_empty())
        || !resolved.scan.platforms.is_empty();
    if has_driver {
        "no OpenCL driver offers a device; `clsteer doctor` can say why".into()
    } else {
        format!("no OpenCL driver is installed. {WHAT_TO_INSTALL}")
    }
}
