//! `clsteer list`

pub mod json;
pub mod table;

use std::path::Path;

use clsteer::config::error::cite;
use clsteer::config::{Api, Problem};
use clsteer::policy::job;
use clsteer::sys::text::quoted;

use crate::context::Context;
use crate::edit::apps::AppBlock;
use crate::error::{Failure, Result};
use crate::launch::not_applied;
use crate::lease::holders::Leases;
use crate::probe::prober::{ProbeResult, State};
use crate::probe::resolved::Resolved;
use crate::probe::scan::{self, Scan};
use crate::sys::{libraries, output};
use table::Stream;

// `clsteer list`

const WHAT_TO_INSTALL: &str = "Install the loader and your GPU's driver, or pocl-opencl-icd for any \
    CPU; `clsteer doctor` names the packages";

pub fn list(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    let rules = context.checked_rules()?;
    let scan = match machine_file {
        Some(path) => Scan::read(path)?,
        None => {
            let mut scan = context.scan()?;
            scan::add_conflict(&mut scan, rules, &context.env)?;
            if let Some(setup) = &mut scan.setup {
                setup.other_apis = libraries::installed_apis(&context.env);
            }
            scan
        }
    };
    let resolved = Resolved::new(&scan, rules);
    let is_this_machine = machine_file.is_none();
    let leases =
        if is_this_machine { Leases::read(&resolved, &context.env) } else { Leases::default() };
    let lacks_opencl = resolved.view.devices.is_empty();
    let has_other = [Api::Hip, Api::Cuda].into_iter().any(|api| resolved.kernel_offers(api));
    if as_json {
        output::print_json(&json::document(&resolved, &leases))?;
    } else {
        output::print(table::of(&resolved, &leases, Stream::Output))?;
        if let Some(found) =
            is_this_machine.then(|| not_applied::find(context, &resolved)).flatten()
        {
            output::print(format!("\n{}\n", output::wrapped(&found.sentence, "", "")))?;
            found.advice.lines().try_for_each(output::print_line)?;
        }
    }

    about(&resolved);
    warn_of_unknown_app(context);
    if is_this_machine {
        warn_of_ignored_filenames(context, &resolved);
    }
    if lacks_opencl && !has_other {
        return Err(Failure::new(why_empty(&resolved)));
    } else if lacks_opencl {
        output::tell(why_empty(&resolved));
    }
    if resolved.pin_fails() || resolved.pin_matches_nothing() {
        Err(Failure::reported())
    } else {
        Ok(())
    }
}

fn warn_of_unknown_app(context: &Context) {
    let Some(name) = &context.flags.app else { return };
    let blocks = AppBlock::all(&context.env);
    if !blocks.iter().any(|block| block.app.matches(std::slice::from_ref(name))) {
        output::warn(format!("no [[app]] block matches {}", quoted(name)));
    }
}

/// We list those drivers all the same, as `run` loads them, and other loaders do.
fn warn_of_ignored_filenames(context: &Context, resolved: &Resolved) {
    let Some(loader) = resolved.scan.setup.as_ref().and_then(|setup| setup.loader.as_ref()) else {
        return;
    };
    if loader.reads_filenames {
        return;
    }
    for library in context.env.paths("OCL_ICD_FILENAMES") {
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

// What the commands say about a listing on standard error.

/// Tells of drivers that failed, and of rules that cannot hold on this machine.
pub fn about(resolved: &Resolved) {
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
            "AMD's runtime applies this job's list of GPUs twice, and so loses some; `clsteer run` \
             delivers it once",
        );
    }
    if resolved.has_gpu_for_other_apis() && !resolved.pin_matches_nothing() {
        return about_indexes(resolved);
    }
    Problem::summarize(&view.problems(rules)).iter().for_each(output::warn);
    if resolved.hides_every_device() {
        output::warn(
            "every device is hidden; `clsteer reset`, with the same flags, undoes `clsteer hide`",
        );
    }
}

pub fn about_indexes(resolved: &Resolved) {
    Problem::summarize(&resolved.view.bad_indexes(&resolved.rules)).iter().for_each(output::warn);
}

/// For a job that did not choose its GPUs itself.
pub fn about_unfit_gpus(resolved: &Resolved) {
    for address in resolved.unfit_gpus() {
        output::warn(format!("kernels will not run on {address}; see `clsteer doctor`"));
    }
}

pub fn if_not_installed(resolved: &Resolved) {
    if resolved.scan.setup.as_ref().is_some_and(|setup| !setup.installed) {
        output::warn(format!(
            "clsteer is not installed, so the rules hold only under `clsteer run`; install it with \
             `{} install`",
            output::sudo_clsteer()
        ));
    }
}

/// For a command that cannot go on: shows what there is, and hands the failure back.
pub fn before_failing(resolved: &Resolved, failure: Failure) -> Failure {
    about(resolved);
    if let Some(rule) = resolved.hide_that_beats_pin() {
        output::warn(format!("{} wins over a pin; lift it with --show", cite("hide", rule)));
    }
    output::print_to_stderr(&table::of(resolved, &Leases::default(), Stream::Error));
    failure
}
