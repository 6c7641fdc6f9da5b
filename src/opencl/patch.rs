//! A platform that is under our rules.

use std::ffi::{CStr, c_void};
use std::io;

use log::{debug, info, warn};
use once_cell::race::OnceBox;

use super::ffi::table::{self, slot};
use super::ffi::{DeviceList, DriverPlatform, SlotValue, Table};
use super::hooks;
use super::loader::Loader;
use super::state::{self, REGISTRY};
use crate::config::load;
use crate::sys::sync::Locked;

/// How far we could take a platform's table over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HookState {
    /// With the number of the table's hooks.
    Hooked(usize),
    /// By a copy of clsteer that does not know of this one.
    ByAnotherCopy,
    Untouched,
}

pub struct HookedPlatform {
    pub platform: DriverPlatform,
    pub steering: HookState,
    /// `skip-drivers` names it.
    pub is_skipped: bool,
    /// 0 unless a later loader brought it, after the program had seen devices. It rises with each
    /// such loader.
    pub arrival: usize,
    /// Our `clCreateProgramWithBinary`, which stays out of the table until a device needs it.
    binary_hook: Option<SlotValue>,
    devices: OnceBox<DeviceList>,
}

impl HookedPlatform {
    pub fn new(
        platform: DriverPlatform,
        steering: HookState,
        is_skipped: bool,
        arrival: usize,
        binary_hook: Option<SlotValue>,
    ) -> Self {
        Self { platform, steering, is_skipped, arrival, binary_hook, devices: OnceBox::new() }
    }

    /// Hooks `clCreateProgramWithBinary`. If that fails, the driver refuses binaries for a device's
    /// true ISA, as it does without us.
    pub fn hook_binaries(&self) {
        static WRITING: Locked<()> = Locked::new(());
        let Self { platform, binary_hook, .. } = self;
        let table = platform.loaders_table().unwrap_or(platform.table());
        // SAFETY: the hook is the one for this driver, and we are never unloaded. The lock keeps
        // our other threads from changing the page's protection meanwhile.
        let _ = WRITING.with(|()| unsafe {
            table.write(binary_hook.as_slice(), platform.table_is_beside_code)
        });
    }

    /// The first call starts the devices, so it should come as late as it can.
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

// Takes a platform under our rules, by putting hooks into the table that the loader will use.
//
// That is the driver's own table, unless the driver has tagged it for ICD 2.0 and the loader knows
// the tag. Such a loader builds a table of its own, with a function in every slot. We can remove
// the tags only where the driver's table is sure to have all of those slots too. Elsewhere they
// stay, and we hook the loader's table.

pub fn is_skipped(platform: &DriverPlatform) -> bool {
    load::get().rules.skips(&platform.reported().driver()).is_some()
}

/// Adopts a platform that `loader` is about to use, unless we have done so already.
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
        let steering = if let Some(sibling) = sibling_of(&platform) {
            // The table may have held our hooks already when the platform was inspected.
            platform.take_functions_from(&sibling.platform);
            sibling.steering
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
        let arrival = registry.views_announced();
        let binary_hook = match steering {
            HookState::Hooked(number) => Some(hooks::for_binaries(number)),
            HookState::ByAnotherCopy | HookState::Untouched => None,
        };
        registry.add(HookedPlatform::new(platform, steering, is_skipped, arrival, binary_hook))
    });

    let library = &hooked.platform.reported().library;
    match (failure, hooked.steering) {
        _ if !is_new => {}
        (Some(error), _) => warn_not_steered(hooked, &error.to_string()),
        (None, HookState::ByAnotherCopy) => info!("another copy of clsteer steers {library}"),
        (None, HookState::Hooked(number)) => debug!("{library}: hooked as table {number}"),
        (None, HookState::Untouched) => debug!("{library}: left untouched"),
    }
    hooked
}

fn sibling_of(platform: &DriverPlatform) -> Option<&'static HookedPlatform> {
    state::platforms().into_iter().find(|other| other.platform.shares_table_with(platform))
}

fn warn_not_steered(hooked: &HookedPlatform, cause: &str) {
    let library = &hooked.platform.reported().library;
    warn!(
        "cannot steer {library}: {cause}; no rule or pin holds for its devices where the loader \
         lists them"
    );
}

/// What to write into a driver's table, apart from the hooks.
struct Patch {
    /// `None` if no loader reads more of the table than its tags.
    table: Option<Table>,
    /// Functions for the empty slots of a tagged table, and last for those that hold the tags.
    fillers: Vec<SlotValue>,
}

impl Patch {
    /// This calls the driver, so it cannot wait until the lock is held.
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

    fn apply(&self, platform: &DriverPlatform) -> io::Result<HookState> {
        let number = state::reserve(*platform.functions())
            .ok_or_else(|| io::Error::other("there are too many drivers"))?;
        let Some(table) = self.table else { return Ok(HookState::Hooked(number)) };
        let mut values = hooks::numbered(number);
        let hooked: Vec<usize> = values.iter().map(|hook| hook.index).collect();
        values.extend(self.fillers.iter().filter(|filler| !hooked.contains(&filler.index)));
        // SAFETY: the hooks are those for this driver, the fillers are its own functions or ones
        // that only fail, and neither the driver nor we are ever unloaded.
        unsafe { table.write(&values, platform.table_is_beside_code) }.map_err(|error| {
            io::Error::other(format!("its dispatch table cannot be made writable: {error}"))
        })?;
        Ok(HookState::Hooked(number))
    }
}

/// For each empty slot, and then for each of `also`: the driver's function of that name, or else
/// one that fails as the loader's own would.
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

/// What goes into the table that a loader builds for a tagged platform which we report.
pub fn function_for_loader(hooked: &HookedPlatform, name: &CStr) -> *mut c_void {
    if let HookState::Hooked(number) = hooked.steering {
        if let Some(hook) = hooks::numbered(number).iter().find(|hook| hook.name == name) {
            return hook.address as *mut c_void;
        }
    }
    hooked.platform.function_by_name(name)
}

/// Whether `loader` calls this platform through a table of its own, which [`hook_platform`] cannot reach.
pub fn needs_loaders_table(hooked: &HookedPlatform, loader: &Loader) -> bool {
    let is_hooked = matches!(hooked.steering, HookState::Hooked(_));
    is_hooked && loader.knows_icd2 && hooked.platform.table().is_tagged()
}

/// Hooks the table that a loader has just built for a tagged platform. Warns and gives false if
/// there is none that we can use.
pub fn hook_loaders_table(hooked: &HookedPlatform) -> bool {
    let HookState::Hooked(number) = hooked.steering else { return true };
    let Some(table) = hooked.platform.loaders_table() else {
        warn_not_steered(hooked, "it is an ICD 2.0 driver, and the loader's table is out of reach");
        return false;
    };
    // SAFETY: the hooks are those for this platform's driver, and we are never unloaded. The
    // table is on the heap, so no page changes its protection.
    let written = unsafe { table.write(&hooks::numbered(number), false) };
    match &written {
        Ok(()) => debug!("{}: hooked in the loader's table", hooked.platform.reported().library),
        Err(error) => warn_not_steered(hooked, &error.to_string()),
    }
    written.is_ok()
}

/// Makes an ICD 2.0 loader pass over a tagged platform that it has yet to meet, as it does when
/// the second tag is missing.
pub fn withhold_from_loader(hooked: &HookedPlatform) {
    let second_tag = slot!(clUnloadCompiler).index();
    let mut refusal = table::stubs();
    refusal.retain(|slot| slot.index == second_tag);
    let platform = &hooked.platform;
    // SAFETY: the function only fails, and we are never unloaded. The lock keeps our other
    // threads from changing the page's protection meanwhile.
    let _ = REGISTRY
        .with(|_| unsafe { platform.table().write(&refusal, platform.table_is_beside_code) });
}
