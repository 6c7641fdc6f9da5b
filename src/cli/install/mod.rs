//! `clsteer install` and `clsteer uninstall`.
//!
//! Both look at what is there and plan only the [`Step`]s that are still missing, so a second run
//! completes one that was killed. After every step, each OpenCL driver is loaded either by the ICD
//! loader or by us. Later folders add their own steps through [`Feature`].

pub mod layout;
mod load_order;
pub mod migrate;
pub mod record;
pub mod status;
pub mod step;
mod system;
mod vendors;

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::config::{Api, Apis};
use crate::sys::Env;
use crate::sys::fs::entries;

use crate::cli::args::{Target, parse_apis};
use crate::cli::context::Context;
use crate::cli::error::Result;
use crate::cli::probe::sources;
use crate::cli::sys::unit_name::UnitName;
use crate::cli::sys::{fs, output};
use layout::Layout;
use record::Record;
use status::UnfinishedInstall;
use step::Step;

/// What to install. Every request includes the plain installation, which is all that the default
/// asks for. What an earlier request added is kept, and brought up to date.
#[derive(Clone, Default, PartialEq)]
pub struct InstallRequest {
    /// A conda environment to install into, in place of the system.
    pub prefix: Option<PathBuf>,
    /// A directory to treat as `/`.
    pub root: Option<PathBuf>,
    /// Divert the vendors' `.icd` files, so that only clsteer loads the drivers.
    pub exclusive: bool,
    pub logins: Logins,
    /// AMD's OpenCL library, to register because its package has not.
    pub driver: Option<PathBuf>,
    /// Also steer Flatpaks.
    pub flatpak: bool,
    /// Also steer these services of the system.
    pub services: Vec<UnitName>,
}

/// Whether logins are to export the rules, which is how they reach APIs other than OpenCL.
#[derive(Clone, Default, PartialEq)]
pub enum Logins {
    /// Yes, unless an earlier `install --apis` left logins out.
    #[default]
    AsBefore,
    /// Yes. A default for `apis` that left them out is removed.
    Enabled,
    /// Only if one of these APIs needs it. They become the default for `apis`.
    ForApis(Apis),
}

/// The steps that a later folder adds to every `install` and `uninstall`.
pub struct Feature {
    /// Plans what the request asks of this feature, and updates what is installed of it. The files
    /// go on the record, which the caller stores.
    pub plan_install: fn(&Context, &InstallRequest, &Layout, &mut Record) -> Result<Vec<Step>>,
    /// Plans what is left to undo once the files on the record are removed.
    pub plan_uninstall: fn(&Layout, &Record) -> Vec<Step>,
}

/// Plans and applies [`InstallRequest`]s. `main` makes it, as only `main` knows all the features.
#[derive(Clone, Copy)]
pub struct Installer<'a> {
    pub context: &'a Context,
    pub features: &'a [Feature],
}

/// `clsteer install`
pub fn install(
    installer: Installer,
    target: &Target,
    exclusive: bool,
    apis: &[String],
    unattended: bool,
) -> Result {
    let logins = match parse_apis(apis)? {
        Some(apis) => Logins::ForApis(apis),
        None if unattended => Logins::AsBefore,
        None => Logins::Enabled,
    };
    let steps = installer
        .run(&InstallRequest { exclusive, logins, ..InstallRequest::new(target) }, target)?;
    let place = target.root.as_ref().or(target.prefix.as_ref());
    let place = place.map(|path| format!(" in {}", path.display())).unwrap_or_default();
    print_outcome(&steps, target, &format!("clsteer is installed{place}."))?;
    if target.dry_run || target.root.is_some() || !steps.iter().any(Step::changes_something) {
        return Ok(());
    }
    print_what_is_steered(installer.context, &InstallRequest::new(target).layout()?)
}

/// `clsteer uninstall`
pub fn uninstall(installer: Installer, target: &Target) -> Result {
    let layout = InstallRequest::new(target).layout()?;
    let _lock = layout.lock();
    let steps = plan_uninstall(&layout, installer.features)?;
    run_steps(&steps, target, &installer.context.env)?;
    if !fs::is_there(&layout.registration) {
        return print_outcome(&steps, target, "clsteer is not installed.");
    }
    let file = layout.registration.display();
    let outcome = format!("{file} is from an installation by hand; delete it to stop steering.");
    print_outcome(&steps, target, &outcome)
}

impl InstallRequest {
    /// The plain installation, in the place that the command line names.
    pub fn new(target: &Target) -> Self {
        Self { prefix: target.prefix.clone(), root: target.root.clone(), ..Self::default() }
    }

    pub fn layout(&self) -> Result<Layout> {
        Layout::new(self.root.as_deref(), self.prefix.as_deref())
    }
}

impl Installer<'_> {
    /// Plans the steps that the installation still lacks. This changes nothing.
    pub fn plan(&self, request: &InstallRequest) -> Result<Vec<Step>> {
        let layout = &request.layout()?;
        let mut record = Record::read(layout)?;
        // Diverted files show an exclusive installation, even if its record is lost.
        record.exclusive |= request.exclusive || !sources::diverted_in(&layout.vendors).is_empty();
        vendors::record_diverted_libraries(layout, &mut record);

        let mut changes = plan_permissions(layout, &record);
        changes.extend(record.exclusive.then(|| Step::MakeDirectory(layout.exclusive.clone())));
        changes.extend(vendors::register(layout, &mut record)?);
        changes.extend(system::plan_install(layout, &mut record, &request.logins)?);
        for feature in self.features {
            changes.extend((feature.plan_install)(self.context, request, layout, &mut record)?);
        }
        changes.extend(vendors::link_orphans(layout));
        if request.exclusive {
            changes.extend(vendors::divert(layout, &mut record, |_| true));
        }
        changes.extend(load_order::plan(layout, &changes));
        if let Some(library) = &request.driver {
            changes.extend(vendors::register_amd_driver(layout, &mut record, library));
        }

        let mut steps = clean_up_killed_run(layout);
        steps.extend(record.store_before(layout, changes)?);
        steps.extend(Step::remove(&layout.marker));
        Ok(steps)
    }

    /// Installs what is missing, under the lock, and calls `report` after each step. Returns the
    /// steps that it planned. Any refusal comes before the first change.
    pub fn apply(
        &self,
        request: &InstallRequest,
        report: impl Fn(&Step) -> Result,
    ) -> Result<Vec<Step>> {
        let (layout, env) = (&request.layout()?, &self.context.env);
        let _lock = layout.lock();
        let steps = self.plan(request)?;
        let apply = |step: &Step| step.apply(env).and_then(|()| report(step));
        let mut is_marked = false;
        for step in &steps {
            // The marker lies beside the record, and `uninstall` needs that to remove it.
            if !is_marked && step.changes_something() && fs::is_there(&layout.record) {
                UnfinishedInstall::mark(layout, request.exclusive)?;
                is_marked = true;
            }
            match step {
                Step::FixLoadOrder(_) => load_order::fix(layout, apply)?,
                _ => apply(step)?,
            }
        }
        Step::remove(&layout.marker).map_or(Ok(()), |step| step.apply(env))?;
        Ok(steps)
    }

    /// Applies a request as the command line asks: verbosely, or as a dry run.
    pub fn run(&self, request: &InstallRequest, target: &Target) -> Result<Vec<Step>> {
        if !target.dry_run {
            return self.apply(request, |step| print_step(step, target));
        }
        let steps = self.plan(request)?;
        steps.iter().try_for_each(|step| print_step(step, target))?;
        Ok(steps)
    }
}

/// Applies steps as the command line asks: verbosely, or as a dry run.
pub fn run_steps(steps: &[Step], target: &Target, env: &Env) -> Result {
    for step in steps {
        if !target.dry_run {
            step.apply(env)?;
        }
        print_step(step, target)?;
    }
    Ok(())
}

fn print_step(step: &Step, target: &Target) -> Result {
    if !step.changes_something() {
        output::tell(step);
        Ok(())
    } else if target.dry_run {
        output::print_line(format!("would {step}"))
    } else if target.verbose || matches!(step, Step::BackUp { .. }) {
        output::print_line(step)
    } else {
        Ok(())
    }
}

/// Prints a row for each group of APIs that the installation steers, and the next command.
fn print_what_is_steered(context: &Context, layout: &Layout) -> Result {
    let (rules, record) = (context.read_rules(), Record::read(layout)?);
    let has_logins = layout.system.is_some() && !record.without_logins;
    let (by_login, others): (Vec<Api>, Vec<Api>) = (rules.steered())
        .filter(|&api| api != Api::OpenCl)
        .partition(|&api| has_logins && api != Api::OpenGl);
    let name = |&api: &Api| match api {
        // A login leaves the GPUs of games and other graphics alone.
        Api::Vulkan if has_logins => "Vulkan compute".into(),
        _ => api.to_string(),
    };
    for (apis, when) in [
        (vec![Api::OpenCl], "steered from each program's next start"),
        (by_login, "steered from the next login"),
        (others, "steered only under `clsteer run`"),
    ] {
        let names = Vec::from_iter(apis.iter().map(name)).join(", ");
        if !names.is_empty() {
            output::print_line(format!("  {names:<25}  {when}"))?;
        }
    }
    let diverted = sources::diverted_in(&layout.vendors).into_iter();
    for file in diverted.map(|file| file.with_extension("")) {
        output::print_line(format!("{} is diverted; `uninstall` restores it.", file.display()))?;
    }
    output::print_line("Next, check the result: clsteer doctor")
}

/// Prints the state that the steps have led to. A dry run prints it only if it holds already.
pub fn print_outcome(steps: &[Step], target: &Target, outcome: &str) -> Result {
    if !steps.iter().any(Step::changes_something) {
        output::print_line(format!("Nothing to do: {outcome}"))
    } else if target.dry_run {
        Ok(())
    } else {
        output::print_line(format!("Done: {outcome}"))
    }
}

fn clean_up_killed_run(layout: &Layout) -> Vec<Step> {
    let leftovers = layout.leftovers().into_iter().map(Step::RemoveLeftover);
    leftovers.chain(load_order::finish_requeueing(layout)).collect()
}

/// Makes the paths that we created and that programs load readable by all users again. A prefix
/// is left alone, as it may be private on purpose.
fn plan_permissions(layout: &Layout, record: &Record) -> Vec<Step> {
    if layout.system.is_none() {
        return Vec::new();
    }
    let make_readable = |path: PathBuf| {
        let found = path.symlink_metadata().ok()?;
        let (mode, wanted) =
            (found.permissions().mode(), if found.is_dir() { 0o055 } else { 0o044 });
        let is_readable = mode & wanted & 0o007 == wanted & 0o007;
        (!is_readable).then_some(Step::MakeReadable { path, mode: mode | wanted })
    };
    let loaded = [&layout.library, &layout.registration, &layout.exclusive];
    let directories = record.directories.iter().map(|directory| layout.base.join(directory));
    let ours = directories.chain(record.files.paths(layout));
    ours.filter(|path| loaded.iter().any(|file| file.starts_with(path)))
        .filter_map(make_readable)
        .collect()
}

/// Plans the steps that undo whatever there is of an installation.
fn plan_uninstall(layout: &Layout, features: &[Feature]) -> Result<Vec<Step>> {
    let record = Record::read(layout)?;
    let mut steps = clean_up_killed_run(layout);
    steps.extend(Step::remove(&layout.marker));
    steps.extend(vendors::restore(layout, &record));
    steps.extend(load_order::remove_early_links(layout));
    steps.extend(vendors::unregister(layout, &record));
    steps.extend(system::plan_uninstall(layout, &record));
    let others = record.files.paths(layout).into_iter().filter(|path| *path != layout.registration);
    steps.extend(others.filter_map(|path| record.files.remove(layout, &path)));
    steps.extend(features.iter().flat_map(|feature| (feature.plan_uninstall)(layout, &record)));

    // The record goes as late as it can, as a second run needs it.
    let records_directory = layout.record.with_file_name("");
    let children_first = created_directories(layout, &record).into_iter().rev();
    let (around_record, others): (Vec<_>, Vec<_>) =
        children_first.partition(|directory| records_directory.starts_with(directory));
    steps.extend(others.into_iter().map(Step::RemoveIfEmpty));
    steps.extend(Step::remove(&layout.record));
    steps.extend(around_record.into_iter().map(Step::RemoveIfEmpty));
    Ok(steps)
}

fn created_directories(layout: &Layout, record: &Record) -> BTreeSet<PathBuf> {
    let mut created: BTreeSet<PathBuf> =
        record.directories.iter().map(|directory| layout.base.join(directory)).collect();
    // A killed run may have created it but not yet the record, or have removed only the record.
    let own = layout.record.with_file_name("");
    if fs::is_there(&layout.record) || entries(&own).all(|path| fs::is_unfinished(&path)) {
        created.insert(own);
    }
    if !record.is_stored && fs::is_there(&layout.record) {
        created.insert(layout.exclusive.clone());
    }
    created.retain(|directory| directory.is_dir() && !directory.is_symlink());
    created
}
