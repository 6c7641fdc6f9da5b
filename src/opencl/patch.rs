//! Writes our hooks into the dispatch table through which the loader calls a platform.
//!
//! That is normally the driver's own table. An ICD 2.0 driver *tags* its table, and a loader that
//! knows the tag builds a table of its own, with a function in every slot. We remove the tags only
//! if the driver's table is sure to have all those slots too. Otherwise they stay, and we hook the
//! loader's table.

use std::ffi::{CStr, c_void};
use std::io;

use log::{debug, info, warn};
use once_cell::race::OnceBox;

use super::ffi::table;
use super::ffi::{DeviceList, DriverPlatform, SlotValue, Table};
use super::loader::Loader;
use super::state::{self, REGISTRY};
use super::{cache, hooks};
use crate::config::load;

/// Hooks a platform that `loader` is about to use and adds it to the registry, unless it is there.
pub fn hook_platform(mut platform: DriverPlatform, loader: &Loader) -> &'static HookedPlatform {
    let is_disabled = load::get().rules.is_disabled;
    let is_skipped = is_skipped(&platform);
    let patch = Patch::for_loader(&platform, loader);

    let mut failure = None;
    let mut is_new = false;
    let hooked = REGISTRY.with(|registry| {
        if let Some(hooked) = state::find(platform.id()) {
            return hooked;
        }
        is_new = true;
        let hook_state = if let Some(sibling) = find_sibling(&platform) {
            // The table may have held our hooks already when the platform was inspected.
            platform.take_functions_from(&sibling.platform);
            sibling.hook_state
        } else if is_disabled {
            HookState::Untouched
        } else if platform.was_hooked {
            HookState::ByAnotherCopy
        } else {
            patch.apply(&platform).unwrap_or_else(|error| {
                failure = Some(error);
                HookState::Untouched
            })
        };
        let (generation, devices) = (registry.generation(), OnceBox::new());
        registry.add(HookedPlatform { platform, hook_state, is_skipped, generation, devices })
    });

    let library = &hooked.platform.reported().library;
    match (failure, hooked.hook_state) {
        _ if !is_new => {}
        (Some(error), _) => warn_not_hooked(hooked, &error.to_string()),
        (None, HookState::ByAnotherCopy) => info!("another copy of clsteer steers {library}"),
        (None, HookState::Hooked(number)) => debug!("{library}: hooked as table {number}"),
        (None, HookState::Untouched) => debug!("{library}: left untouched"),
    }
    hooked
}

/// Whether a platform's dispatch table has our hooks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HookState {
    /// It has the hooks of this index in [`cache::TABLES`].
    Hooked(usize),
    /// It has those of another copy of clsteer, which does not know of this one.
    ByAnotherCopy,
    /// clsteer is disabled, or could not write to the table.
    Untouched,
}

/// A platform that we know, with the result of hooking it. It is never freed.
pub struct HookedPlatform {
    pub platform: DriverPlatform,
    pub hook_state: HookState,
    /// `skip-drivers` names it.
    pub is_skipped: bool,
    /// 0, unless a later loader brought the platform after the program had seen devices. It rises
    /// with each such loader.
    pub generation: usize,
    devices: OnceBox<DeviceList>,
}

impl HookedPlatform {
    /// Hooks `clCreateProgramWithBinary`, which only a device with relabelled binaries needs. If
    /// this fails, the driver refuses binaries for the device's native ISA, as it does without us.
    pub fn hook_binaries(&self) {
        let HookState::Hooked(number) = self.hook_state else { return };
        let table = self.platform.loader_table().unwrap_or(self.platform.table());
        // SAFETY: the hook is the one for this platform's driver.
        let _ = unsafe { self.write_slots(table, &[hooks::for_binaries(number)]) };
    }

    /// Writes to the driver's table, or to the one that a loader has built for this platform.
    ///
    /// # Safety
    /// As [`Table::write`], apart from the lock, which this takes.
    unsafe fn write_slots(&self, table: Table, values: &[SlotValue]) -> io::Result<()> {
        // A loader's table is on the heap, which must never become executable.
        let is_beside_code = self.platform.table_is_beside_code
            && table.address() == self.platform.table().address();
        // SAFETY: the caller vouches for the values, and we hold the lock.
        REGISTRY.with(|_| unsafe { table.write(values, is_beside_code) })
    }

    /// The driver's devices. The first call initialises them, so make it as late as possible.
    pub fn devices(&self) -> &DeviceList {
        self.devices.get_or_init(|| {
            let list = if self.is_skipped {
                DeviceList::default()
            } else {
                DeviceList::query(&self.platform)
            };
            Box::new(list)
        })
    }
}

/// Whether `skip-drivers` names the platform's driver.
pub fn is_skipped(platform: &DriverPlatform) -> bool {
    load::get().rules.skips(&platform.reported().driver()).is_some()
}

/// A platform that we know and that shares this one's dispatch table.
fn find_sibling(platform: &DriverPlatform) -> Option<&'static HookedPlatform> {
    state::platforms().into_iter().find(|other| other.platform.shares_table_with(platform))
}

fn warn_not_hooked(hooked: &HookedPlatform, cause: &str) {
    let library = &hooked.platform.reported().library;
    warn!(
        "cannot steer {library}: {cause}; no rule or pin holds for its devices where the loader \
         lists them"
    );
}

/// Which table to hook, and what to write into it besides the hooks.
struct Patch {
    /// The driver's table. `None` if it holds only the tags, so that no loader calls through it.
    table: Option<Table>,
    /// Functions for the empty slots of a tagged table, and last for those that hold the tags.
    fillers: Vec<SlotValue>,
}

impl Patch {
    /// Plans the patch. This calls the driver, so it must run before the lock is taken.
    fn for_loader(platform: &DriverPlatform, loader: &Loader) -> Self {
        let table = platform.table();
        if !table.is_tagged() {
            return Self { table: Some(table), fillers: Vec::new() };
        }
        if !loader.knows_icd2 {
            // SAFETY: this loader ignores the tags, and is about to get the platform.
            let table = unsafe { platform.table_for_old_loader() };
            return Self { table: Some(table), fillers: fillers(platform, table, &[]) };
        }
        // We prefer the driver's table, which we can hook before any loader starts. Besides,
        // ocl-icd 2.3.3 moves its own table after it has told the driver where that is.
        if loader.stops_at_opencl_3_0 && table.length() == Table::length_for((3, 0)) {
            let fillers = fillers(platform, table, &Table::TAG_SLOTS);
            return Self { table: Some(table), fillers };
        }
        Self { table: (!platform.has_only_tags()).then_some(table), fillers: Vec::new() }
    }

    /// Reserves a set of hooks and writes them. The caller holds the registry's lock.
    fn apply(&self, platform: &DriverPlatform) -> io::Result<HookState> {
        let number = cache::reserve(*platform.functions())
            .ok_or_else(|| io::Error::other("there are too many drivers"))?;
        let Some(table) = self.table else { return Ok(HookState::Hooked(number)) };
        let mut values = hooks::for_table(number);
        let hooked: Vec<usize> = values.iter().map(|hook| hook.index).collect();
        values.extend(self.fillers.iter().filter(|filler| !hooked.contains(&filler.index)));
        // SAFETY: the hooks are those for this driver, the fillers are its own functions or stubs,
        // neither the driver nor we are ever unloaded, and the only caller holds the lock.
        unsafe { table.write(&values, platform.table_is_beside_code) }.map_err(|error| {
            io::Error::other(format!("its dispatch table cannot be made writable: {error}"))
        })?;
        Ok(HookState::Hooked(number))
    }
}

/// Returns a function for each empty slot and then for each slot in `also`: the driver's function
/// of that name, or else a stub that fails as the loader's own would.
fn fillers(platform: &DriverPlatform, table: Table, also: &[usize]) -> Vec<SlotValue> {
    let mut fillers = table::stubs();
    fillers.retain(|slot| table.word(slot.index) == Some(0) || also.contains(&slot.index));
    fillers.sort_by_key(|slot| also.contains(&slot.index));
    for filler in &mut fillers {
        let own = platform.function_by_name(filler.name);
        if !own.is_null() {
            filler.address = own.expose_provenance();
        }
    }
    fillers
}

/// The function that an ICD 2.0 loader is to put into its table: our hook, or else the driver's.
pub fn function_for_loader(hooked: &HookedPlatform, name: &CStr) -> *mut c_void {
    if let HookState::Hooked(number) = hooked.hook_state {
        if let Some(hook) = hooks::for_table(number).iter().find(|hook| hook.name == name) {
            return hook.address as *mut c_void;
        }
    }
    hooked.platform.function_by_name(name)
}

/// Whether `loader` calls this platform through its own table, which [`hook_platform`] left out.
pub fn needs_loader_table(hooked: &HookedPlatform, loader: &Loader) -> bool {
    let is_hooked = matches!(hooked.hook_state, HookState::Hooked(_));
    is_hooked && loader.knows_icd2 && hooked.platform.table().is_tagged()
}

/// Hooks the table that a loader has just built for a tagged platform. Warns and returns false if
/// that is not possible.
pub fn hook_loader_table(hooked: &HookedPlatform) -> bool {
    let HookState::Hooked(number) = hooked.hook_state else { return true };
    let Some(table) = hooked.platform.loader_table() else {
        warn_not_hooked(hooked, "it is an ICD 2.0 driver, and the loader's table is out of reach");
        return false;
    };
    // SAFETY: the hooks are those for this platform's driver.
    let written = unsafe { hooked.write_slots(table, &hooks::for_table(number)) };
    match &written {
        Ok(()) => debug!("{}: hooked in the loader's table", hooked.platform.reported().library),
        Err(error) => warn_not_hooked(hooked, &error.to_string()),
    }
    written.is_ok()
}

/// Makes an ICD 2.0 loader skip a tagged platform that it has not read yet, by removing the second
/// of its two tags.
pub fn withhold_from_loader(hooked: &HookedPlatform) {
    let mut stub = table::stubs();
    stub.retain(|slot| slot.index == Table::TAG_SLOTS[1]);
    // SAFETY: the stub has its slot's type, and only returns an error.
    let _ = unsafe { hooked.write_slots(hooked.platform.table(), &stub) };
}
