//! `clsteer list`

mod shortfall;

use std::path::Path;

use clsteer::config::Api;
use clsteer::host::text::quoted;

use crate::context::Context;
use crate::edit::app_blocks::AppBlock;
use crate::failure::{Failure, Result};
use crate::job::lease::Leases;
use crate::render::table::{self, Stream};
use crate::render::{json, output, warnings};
use crate::survey::Listing;
use crate::survey::{self, State, Survey};

const WHAT_TO_INSTALL: &str = "Install the loader and your GPU's driver, or pocl-opencl-icd for any \
    CPU; `clsteer doctor` names the packages";

pub fn list(context: &Context, as_json: bool, machine_file: Option<&Path>) -> Result {
    let rules = context.checked_rules()?;
    let survey = match machine_file {
        Some(path) => Survey::read(path)?,
        None => {
            let mut survey = context.survey()?;
            survey::add_conflict(&mut survey, rules, &context.variables)?;
            if let Some(setup) = &mut survey.setup {
                setup.other_apis = survey::installed_apis(&context.variables);
            }
            survey
        }
    };
    let listing = Listing::new(&survey, rules);
    let is_this_machine = machine_file.is_none();
    let leases = if is_this_machine {
        Leases::read(&listing, &context.variables)
    } else {
        Leases::default()
    };
    let lacks_opencl = listing.view.devices.is_empty();
    let has_other = [Api::Hip, Api::Cuda].into_iter().any(|api| listing.kernel_offers(api));
    if as_json {
        output::print_json(&json::document(&listing, &leases))?;
    } else {
        output::print(table::of(&listing, &leases, Stream::Output))?;
        if let Some(found) = is_this_machine.then(|| shortfall::find(context, &listing)).flatten() {
            output::print(format!("\n{}\n", output::wrapped(&found.sentence, "", "")))?;
            found.advice.lines().try_for_each(output::print_line)?;
        }
    }

    warnings::about(&listing);
    warn_of_unknown_app(context);
    if is_this_machine {
        warn_of_ignored_filenames(context, &listing);
    }
    if lacks_opencl && !has_other {
        return Err(Failure::new(why_empty(&listing)));
    } else if lacks_opencl {
        output::tell(why_empty(&listing));
    }
    if listing.pin_fails() || listing.pin_matches_nothing() {
        Err(Failure::reported())
    } else {
        Ok(())
    }
}

fn warn_of_unknown_app(context: &Context) {
    let Some(name) = &context.flags.app else { return };
    let blocks = AppBlock::all(&context.variables);
    if !blocks.iter().any(|block| block.app.matches(std::slice::from_ref(name))) {
        output::warn(format!("no [[app]] block matches {}", quoted(name)));
    }
}

/// We list those drivers all the same, as `run` loads them, and other loaders do.
fn warn_of_ignored_filenames(context: &Context, listing: &Listing) {
    let Some(loader) = listing.survey.setup.as_ref().and_then(|setup| setup.loader.as_ref()) else {
        return;
    };
    if loader.reads_filenames {
        return;
    }
    for library in context.variables.paths("OCL_ICD_FILENAMES") {
        if listing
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

fn why_empty(listing: &Listing) -> String {
    let has_driver = listing.entries().any(|entry| entry.state != State::Clsteer)
        || listing.survey.setup.as_ref().is_some_and(|setup| !setup.orphans.is_empty())
        || !listing.survey.platforms.is_empty();
    if has_driver {
        "no OpenCL driver offers a device; `clsteer doctor` can say why".into()
    } else {
        format!("no OpenCL driver is installed. {WHAT_TO_INSTALL}")
    }
}
