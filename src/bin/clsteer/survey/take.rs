//! Takes a survey of this machine.

use std::collections::BTreeMap;
use std::path::Path;

use clsteer::config::Rules;
use clsteer::host::Variables;
use clsteer::inventory::Detail;
use clsteer::opencl::loader::Loader;
use clsteer::opencl::model::machine_with;
use clsteer::opencl::registration::{self, Registration, SONAME};

use super::answer::{Answer, State};
use super::entry::Entry;
use super::machine_file::Survey;
use super::prober::Prober;
use super::set_aside;
use super::setup::Setup;
use super::sources::Sources;
use super::vendor_order::is_amd;
use crate::failure::Result;

/// What a program gets from these sources. The drivers that `rules` skip are not loaded.
pub fn of(sources: &Sources, rules: &Rules, variables: &Variables) -> Result<Survey> {
    let (survey, setup, _) = take(sources, rules, variables)?;
    Ok(Survey { setup: Some(setup), ..survey })
}

/// Starts the drivers of a survey together, as a program does.
pub fn add_conflict(survey: &mut Survey, rules: &Rules, variables: &Variables) -> Result {
    if let Some(setup) = &mut survey.setup {
        let prober = Prober::new(variables)?.steered(rules);
        setup.conflict = prober.conflict(&setup.entries)?;
    }
    Ok(())
}

/// The GPUs alone. No driver is started.
pub fn of_kernel(rules: &Rules, variables: &Variables) -> Survey {
    let detail = if rules.needs_models() { Detail::WithNames } else { Detail::WithUuids };
    let machine = machine_with(&[], variables, detail);
    Survey { machine, has_asked_drivers: false, platforms: Vec::new(), setup: None }
}

pub(super) fn take(
    sources: &Sources,
    rules: &Rules,
    variables: &Variables,
) -> Result<(Survey, Setup, Prober)> {
    let mut prober = Prober::new(variables)?;
    let of_loader = registration::in_sources(&sources.loaders);
    let mut exclusive = registration::in_exclusive_sources(&sources.exclusive);
    exclusive.retain(|found| !found.file.as_deref().is_some_and(set_aside::is_idle_link));
    let mut setup = Setup { orphans: sources.orphans(), ..Setup::default() };
    let loader_has_amd = of_loader.iter().filter_map(Registration::library).any(is_amd);
    if loader_has_amd || !variables.paths("OCL_ICD_FILENAMES").is_empty() {
        setup.loader = prober.loader()?;
    }
    if let (Some(loader), true) = (&setup.loader, loader_has_amd) {
        setup.too_late = starts_amd_before_us(loader, sources, variables);
    }
    if !setup.too_late {
        prober = prober.steered(rules);
    }

    let mut libraries: Vec<&Path> =
        of_loader.iter().chain(&exclusive).filter_map(Registration::library).collect();
    libraries.retain(|library| rules.skips_library(&library.to_string_lossy()).is_none());
    libraries.sort();
    libraries.dedup();
    let answers: BTreeMap<&Path, Answer> =
        libraries.iter().copied().zip(prober.each_alone(&libraries)?).collect();

    let mut platforms = Vec::new();
    for (registrations, is_exclusive) in [(&of_loader, false), (&exclusive, true)] {
        for found in registrations {
            let answer = found.library().and_then(|library| answers.get(library));
            let entry = Entry::new(found, is_exclusive, answer);
            let is_new = setup.entries.iter().all(|earlier| earlier.resolved != entry.resolved);
            if let (true, Some(answer)) = (is_new, answer) {
                platforms.extend(answer.platforms.iter().cloned());
            }
            setup.entries.push(entry);
        }
    }
    let is_registered = |entry: &Entry| entry.state == State::Clsteer && !entry.exclusive;
    setup.installed = sources.has_layer || setup.entries.iter().any(is_registered);
    setup.has_node_overrides = answers.values().find_map(|answer| answer.has_node_overrides);
    let mut machine = machine_with(&platforms, variables, Detail::WithNames);
    machine.has_node_overrides = setup.has_node_overrides;
    machine.amd_runtime =
        answers.into_values().find_map(|answer| answer.amd_runtime).unwrap_or_default();
    Ok((Survey { machine, has_asked_drivers: true, platforms, setup: None }, setup, prober))
}

/// ocl-icd opens every library before it starts any. Other loaders start each at once, and every
/// loader opens its layers last.
fn starts_amd_before_us(loader: &Loader, sources: &Sources, variables: &Variables) -> bool {
    let libraries = loader.libraries(variables);
    match libraries.iter().position(|library| library.ends_with(SONAME)) {
        Some(ours) => !loader.is_ocl_icd && libraries[..ours].iter().any(|library| is_amd(library)),
        None => sources.has_layer,
    }
}
