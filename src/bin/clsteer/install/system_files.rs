//! What a system gets beside the library: the command, the stub for services, the manifest of the
//! Vulkan layer, and the lock directory.

use super::layout::Layout;
use super::lease_space;
use super::record::Record;
use super::step::Step;
use crate::failure::{Failure, Result};
use crate::system::embedded::{STUB, STUB_NAME, TMPFILES_ENTRY};
use crate::system::vulkan_manifest;

pub fn set_up(layout: &Layout, record: &mut Record) -> Result<Vec<Step>> {
    let Some(system) = &layout.system else { return Ok(Vec::new()) };
    let (mut steps, stub) = (Vec::new(), layout.library.with_file_name(STUB_NAME));
    if layout.packaged_library.is_some() {
        // The package has these, and an older command of ours would come before its own on the PATH.
        steps.extend(record.files.remove(layout, &system.tmpfiles_entry));
        steps.extend(record.files.remove(layout, &system.command));
        steps.extend(record.files.remove(layout, &stub));
    } else {
        let own = std::env::current_exe().and_then(std::fs::read);
        let own =
            own.map_err(|error| Failure::new(format!("cannot read this command: {error}")))?;
        steps.extend(record.files.write(layout, &system.command, &own, 0o755));
        steps.extend(record.files.write(layout, &stub, STUB, 0o644));
        steps.extend(record.files.write(layout, &system.tmpfiles_entry, TMPFILES_ENTRY, 0o644));
    }
    let manifest = vulkan_manifest::text(&layout.as_programs_see(layout.registered_library()));
    steps.extend(record.files.write(layout, &system.vulkan_manifest, manifest.as_bytes(), 0o644));
    steps.extend(lease_space::set_up(&system.locks));
    Ok(steps)
}

pub fn remove_locks(layout: &Layout, record: &Record) -> Vec<Step> {
    let system = layout.system.iter().filter(|_| record.is_stored);
    system.flat_map(|system| lease_space::take_down(&system.locks)).collect()
}
