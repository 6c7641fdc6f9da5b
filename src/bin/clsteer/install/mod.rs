//! `clsteer install` and `clsteer uninstall`
//!
//! Each looks at what is there and plans the steps that are still missing, so a second run
//! completes one that was killed. After every step, each driver is loaded by the loader or by us.

mod layout;
mod record;
mod setting_up;
mod step;
mod taking_down;
mod vendors;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use clsteer::host::file::sorted_entries;

pub use vendors::set_aside_name;

use crate::arguments::Target;
use crate::failure::Result;
use crate::{atomic, output, system};
use layout::Layout;
use step::Step;

pub fn install(target: &Target, exclusive: bool) -> Result {
    carry_out(
        target,
        |layout| setting_up::plan(layout, exclusive),
        |_| "clsteer is installed.".into(),
    )
}

pub fn uninstall(target: &Target) -> Result {
    carry_out(target, taking_down::plan, |Layout { registration, .. }| {
        if is_there(registration) {
            format!(
                "{} is from an installation by hand; delete it to stop steering.",
                registration.display()
            )
        } else {
            "clsteer is not installed.".into()
        }
    })
}

fn carry_out(
    target: &Target,
    plan: impl FnOnce(&Layout) -> Result<Vec<Step>>,
    outcome: impl FnOnce(&Layout) -> String,
) -> Result {
    let layout = Layout::new(target)?;
    let _turn = atomic::take_turn(&layout.base, Duration::from_secs(10));
    let mut steps = leftovers(&layout);
    steps.extend(plan(&layout)?);
    for step in &steps {
        if !target.dry_run {
            system::with_umask(0o022, || step.take())?;
        }
        output::print_line(format!("{}{step}", if target.dry_run { "would " } else { "" }))?;
    }
    let outcome = outcome(&layout);
    match (steps.is_empty(), target.dry_run) {
        (true, _) => output::print_line(format!("Nothing to do: {outcome}")),
        (false, false) => output::print_line(format!("Done: {outcome}")),
        (false, true) => Ok(()),
    }
}

/// The unfinished files of a run that was killed.
fn leftovers(layout: &Layout) -> Vec<Step> {
    let directories =
        [&layout.record, &layout.library, &layout.registration].map(|file| file.with_file_name(""));
    directories
        .iter()
        .flat_map(|directory| sorted_entries(directory))
        .filter(|path| is_unfinished(path))
        .map(Step::Remove)
        .collect()
}

fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(atomic::TEMPORARY.as_bytes()))
}

/// Unlike `exists`, true for a link that dangles.
fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
