//! clsteer as an ICD: the functions of `cl_khr_icd`, and the start-up that the first call runs.
//!
//! The loader is still initialising during these calls, so nothing here may call it back.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr::null_mut;

use log::{debug, info};

use super::ffi::sys::*;
use super::ffi::{
    DriverLibrary, DriverPlatform, InfoReply, ListReply, NotADriver, PlatformId, guard,
};
use super::loader::{self, Loader, LoaderId, is_loader_library};
use super::patch::{self, HookState, HookedPlatform};
use super::state::{self, REGISTRY};
use super::vendors::{self, LOADER_DIRECTORIES, Registration};
use super::{cache, hooks, ocl_icd, platforms, primary};
use crate::config::error::cite;
use crate::config::load;
use crate::rocr;
use crate::sys::Env;
use crate::sys::dl::{Library, LoadedObject};
use crate::sys::sync::unless_reentered;

/// `clIcdGetPlatformIDsKHR`. A loader's first call of it loads and hooks all drivers.
///
/// # Safety
/// As `clIcdGetPlatformIDsKHR`.
pub unsafe extern "C" fn get_platform_ids(
    num_entries: cl_uint,
    platforms: *mut cl_platform_id,
    num_platforms: *mut cl_uint,
) -> cl_int {
    // SAFETY: cl_khr_icd requires the list to have `num_entries` entries.
    let reply = unsafe { ListReply::from_raw(num_entries, platforms, num_platforms) };
    guard::status(|| {
        let reported = unless_reentered(reported_platforms).unwrap_or_default();
        platforms::send(&reported, reply)
    })
}

/// `clGetPlatformInfo`. For the platforms that we return, ocl-icd calls this and not their table.
///
/// # Safety
/// As `clGetPlatformInfo`.
pub unsafe extern "C" fn get_platform_info(
    platform: cl_platform_id,
    param_name: cl_uint,
    param_value_size: usize,
    param_value: *mut c_void,
    param_value_size_ret: *mut usize,
) -> cl_int {
    // SAFETY: OpenCL requires the buffer to have the size that is stated.
    let reply = unsafe { InfoReply::from_raw(param_value_size, param_value, param_value_size_ret) };
    guard::status(|| {
        // An ICD 2.0 driver's table may be empty, so prefer the function that we looked up.
        if let Some(hooked) = find_hooked(platform) {
            return hooked.platform.info(param_name, reply);
        }
        let id = PlatformId::new(platform).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: OpenCL requires the handle to be a platform.
        unsafe { DriverPlatform::info_through_table(id, param_name, reply) }
    })
}

/// `clGetExtensionFunctionAddress`: the functions of `cl_khr_icd`, and vendors' extensions.
///
/// # Safety
/// `func_name` is NULL or a C string.
pub unsafe extern "C" fn get_address(func_name: *const c_char) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    // SAFETY: the name is not NULL, so it is a C string.
    let name = unsafe { CStr::from_ptr(func_name) };
    loader::note_lookup(name);
    guard::address(|| match name.to_bytes() {
        b"clIcdGetPlatformIDsKHR" => get_platform_ids as GetPlatformIds as *mut c_void,
        b"clGetPlatformInfo" => get_platform_info as GetInfo as *mut c_void,
        b"clIcdGetFunctionAddressForPlatformKHR" => {
            get_function_address as GetAddressForPlatform as *mut c_void
        }
        b"clIcdSetPlatformDispatchDataKHR" => set_dispatch_data as SetDispatchData as *mut c_void,
        _ => hooks::vendor_function(name, &state::platforms()).unwrap_or(null_mut()),
    })
}

/// `clIcdGetFunctionAddressForPlatformKHR`, with which an ICD 2.0 loader builds its own table for a
/// tagged platform that we returned.
unsafe extern "C" fn get_function_address(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    // SAFETY: the name is not NULL, so it is a C string.
    let name = unsafe { CStr::from_ptr(func_name) };
    guard::address(|| match find_hooked(platform) {
        Some(hooked) => patch::function_for_loader(hooked, name),
        None => null_mut(),
    })
}

/// `clIcdSetPlatformDispatchDataKHR`, with which an ICD 2.0 loader hands that table to the driver.
unsafe extern "C" fn set_dispatch_data(
    platform: cl_platform_id,
    dispatch_data: *mut c_void,
) -> cl_int {
    guard::status(|| {
        let hooked = find_hooked(platform).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: only a loader calls this, with its own data for the platform.
        unsafe { hooked.platform.set_dispatch_data(dispatch_data) }
    })
}

/// Runs the start-up, once for each loader, and returns the platforms to report to that loader.
fn reported_platforms() -> Vec<PlatformId> {
    load::get();
    let object = loader::calling_object();
    let id = LoaderId::new(object.as_ref());
    let earlier = REGISTRY.with(|registry| {
        registry.reported.iter().find(|(loader, _)| *loader == id).map(|(_, list)| list.clone())
    });
    if let Some(reported) = earlier {
        return reported;
    }
    // The program may have changed its environment since an earlier loader started.
    let env = Env::current();
    let mut loader = Loader::recognise(object.as_ref(), &env);
    if loader.has_layers && !primary::is_found_by_soname() {
        debug!("our SONAME does not lead to this library, so it cannot become a layer");
        loader.has_layers = false;
    }
    let reported = IcdStartup {
        id,
        loader,
        loader_library: object.and_then(|object| object.keep_loaded()),
        env,
    }
    .run();
    REGISTRY.with(|registry| registry.reported.push((id, reported.clone())));
    reported
}

/// One loader's initialisation of clsteer as an ICD.
struct IcdStartup {
    id: LoaderId,
    loader: Loader,
    loader_library: Option<Library>,
    env: Env,
}

/// The drivers that the loader loads itself.
#[derive(Default)]
struct LoaderDrivers {
    libraries: Vec<Library>,
    platforms: Vec<PlatformId>,
    /// The platforms whose `.icd` file the loader reads after ours.
    after_us: Vec<PlatformId>,
}

impl IcdStartup {
    /// Hooks all drivers, and returns the platforms to report to the loader.
    fn run(self) -> Vec<PlatformId> {
        // The layer would hook these too. But the program can prevent the layer by changing its
        // environment just now, and a pin must hold even then.
        let direct = self.hook_loader_drivers();
        let exclusive = self.hook_exclusive_drivers(&direct.libraries);
        debug!(
            "mode: {}; the loader has {} platforms, and we load {} exclusively",
            if self.loader.has_layers { "as a layer" } else { "without a layer" },
            direct.platforms.len(),
            exclusive.len()
        );
        if self.loader.has_layers {
            // For a linked-in loader `has_layers` is a guess, and a pin must not depend on it.
            if !is_loader_library(&self.loader.path) && load::get().rules.is_pinned() {
                self.hook_tagged_platforms(&direct);
            }
            self.report_with_layer(exclusive, &direct)
        } else {
            self.hook_tagged_platforms(&direct);
            self.report_without_layer(&exclusive, &direct)
        }
    }

    /// Loads a driver as the loader would, whose `RUNPATH` may have directories that ours lacks.
    fn load_driver(&self, name: &Path) -> Result<Library, String> {
        // SAFETY: the user has registered the library as a driver.
        let load = |path: &Path| unsafe { Library::load(path) };
        let is_searched_for =
            name.parent() == Some(Path::new("")) && Library::loaded(name).is_none();
        let own = LoadedObject::own().and_then(LoadedObject::keep_loaded);
        if let (true, Some(loader), Some(own)) = (is_searched_for, self.loader_library, own) {
            for directory in loader.search_path_beyond(own) {
                if let Ok(library) = load(&directory.join(name)) {
                    return Ok(library);
                }
            }
        }
        load(name)
    }

    /// Initialises a driver, and returns those of its platforms that the loader would accept.
    fn accepted_platforms(&self, library: &DriverLibrary) -> Vec<DriverPlatform> {
        hook_amd_runtimes();
        let mut platforms = DriverPlatform::for_library(library);
        if self.loader.demands_icd_extension(&self.env) {
            platforms.retain(DriverPlatform::has_icd_extension);
        }
        platforms
    }

    /// Hooks the drivers that the loader loads itself, including those that it has not reached yet.
    fn hook_loader_drivers(&self) -> LoaderDrivers {
        let mut drivers = LoaderDrivers::default();
        let mut is_after_us = false;
        for name in self.loader.libraries(&self.env) {
            // ocl-icd opens all its libraries before it asks any; Khronos' goes one by one.
            let library = if self.loader.is_ocl_icd {
                Library::loaded(&name)
            } else {
                self.load_driver(&name).ok()
            };
            match library.map(DriverLibrary::new) {
                Some(Ok(driver)) => {
                    drivers.libraries.push(driver.library());
                    for platform in self.accepted_platforms(&driver) {
                        drivers.platforms.push(platform.id());
                        if is_after_us {
                            drivers.after_us.push(platform.id());
                        }
                        patch::hook_platform(platform, &self.loader);
                    }
                }
                Some(Err(NotADriver::Clsteer)) => is_after_us = true,
                Some(Err(why)) => debug!("{}: skipped: {why}", name.display()),
                None => debug!("{}: the loader does not load it", name.display()),
            }
        }
        drivers
    }

    /// The drivers that only we load: those of `CLSTEER_VENDORS`, or of its default directories.
    fn exclusive_registrations(&self) -> Vec<Registration> {
        let mut sources = self.env.paths("CLSTEER_VENDORS");
        if sources.is_empty() {
            let own_path = LoadedObject::own().map(|own| own.path().to_owned()).unwrap_or_default();
            sources = vendors::exclusive_defaults(&own_path);
        }
        let own = sources.iter().position(|source| source == Path::new(LOADER_DIRECTORIES));
        if let Some(position) = own {
            sources.remove(position);
        }
        let mut registrations = vendors::in_exclusive_sources(&sources);
        if own.is_some() {
            self.add_loader_directories(&mut registrations);
        }
        registrations.retain(|registration| !registration.names_clsteer());
        registrations
    }

    /// Adds the drivers of the loader's built-in directory, which `OCL_ICD_VENDORS` has replaced.
    /// Each displaces any other build of the same driver, as the two share a SONAME.
    fn add_loader_directories(&self, registrations: &mut Vec<Registration>) {
        let directories = vendors::loader_directories(&self.loader.built_in_vendors);
        let own = vendors::in_exclusive_sources(&directories);
        let names: Vec<String> = own.iter().filter_map(Registration::driver_name).collect();
        registrations.retain(|other| other.driver_name().is_none_or(|name| !names.contains(&name)));
        registrations.extend(own);
    }

    fn load_unless_skipped(&self, name: &Path) -> Result<DriverLibrary, String> {
        if let Some(skip) = load::get().rules.skips_library(&name.to_string_lossy()) {
            return Err(format!("skipped by {}", cite("skip-drivers", skip)));
        }
        DriverLibrary::new(self.load_driver(name)?).map_err(|why| why.to_string())
    }

    /// Loads and hooks the drivers that only we load, and returns their platforms.
    fn hook_exclusive_drivers(&self, loader_libraries: &[Library]) -> Vec<PlatformId> {
        let mut hooked = Vec::new();
        for name in self.exclusive_registrations().iter().filter_map(Registration::library) {
            let driver = match self.load_unless_skipped(name) {
                Ok(driver) if loader_libraries.contains(&driver.library()) => continue,
                Ok(driver) => driver,
                Err(why) => {
                    info!("{}: not loaded: {why}", name.display());
                    continue;
                }
            };
            for platform in self.accepted_platforms(&driver) {
                if !hooked.contains(&platform.id()) && !patch::is_skipped(&platform) {
                    hooked.push(platform.id());
                    patch::hook_platform(platform, &self.loader);
                }
            }
        }
        hooked
    }

    /// Asks the loader to start our layer, which will order the whole platform list.
    fn report_with_layer(
        &self,
        exclusive: Vec<PlatformId>,
        direct: &LoaderDrivers,
    ) -> Vec<PlatformId> {
        REGISTRY.with(|registry| registry.layer_requests.add(self.id));
        // With no platform ocl-icd starts no layer, and `OPENCL_LAYERS` would never be restored.
        if self.loader.is_ocl_icd && exclusive.is_empty() && direct.platforms.is_empty() {
            return vec![ocl_icd::placeholder_id()];
        }
        exclusive
    }

    /// Hooks the tables that an ICD 2.0 loader has built, for which we get no later call without a
    /// layer. For a driver that it reads after us it has built none yet.
    fn hook_tagged_platforms(&self, direct: &LoaderDrivers) {
        let is_tagged = |hooked: &&HookedPlatform| patch::needs_loader_table(hooked, &self.loader);
        for hooked in direct.platforms.iter().copied().filter_map(state::find).filter(is_tagged) {
            if !patch::hook_loader_table(hooked) && load::get().rules.is_pinned() {
                patch::withhold_from_loader(hooked);
            }
        }
    }

    /// Orders the exclusive platforms. Without a layer, the others are out of our control.
    fn report_without_layer(
        &self,
        exclusive: &[PlatformId],
        direct: &LoaderDrivers,
    ) -> Vec<PlatformId> {
        let mut reported = Vec::new();
        if !exclusive.is_empty() {
            let all = [exclusive, &direct.platforms].concat();
            reported = platforms::arrange(&all, self.loader.sorts_platforms(&self.env));
            reported.retain(|platform| exclusive.contains(platform));
        }
        if direct.platforms.is_empty() && reported.len() > 1 {
            self.rank_in_loader_sort(&reported);
        }

        // ocl-icd reads freed memory if an ICD with no platform comes before one that has some.
        if self.loader.is_ocl_icd && reported.is_empty() && !direct.after_us.is_empty() {
            if self.loader.sorts_platforms(&self.env) {
                reported.push(ocl_icd::placeholder_id());
            } else {
                // Unsorted, the placeholder would be first. Listing a platform twice does less harm.
                reported.push(direct.platforms[0]);
            }
            // Our extra platform makes ocl-icd sort, which would start the real one's devices.
            if direct.platforms.len() == 1 {
                self.rank_in_loader_sort(&direct.platforms);
            }
        }
        reported
    }

    /// Makes ocl-icd's sort of the platforms result in this order. See [`ocl_icd::PendingSort`].
    fn rank_in_loader_sort(&self, order: &[PlatformId]) {
        if !self.loader.sorts_platforms(&self.env) {
            return;
        }
        // The sort's calls reach us only for platforms that we have hooked.
        let mut hooked = order.to_vec();
        hooked.retain(|&platform| {
            matches!(
                state::find(platform),
                Some(HookedPlatform { hook_state: HookState::Hooked(_), .. })
            )
        });
        REGISTRY.with(|registry| {
            registry.sort.expect(&hooked);
            cache::invalidate_all();
        });
    }
}

fn find_hooked(platform: cl_platform_id) -> Option<&'static HookedPlatform> {
    state::find(PlatformId::new(platform)?)
}

/// Hooks any copy of ROCr that a driver has just brought in, before the driver initialises it.
fn hook_amd_runtimes() {
    if load::get().rules.is_disabled {
        return;
    }
    for (library, result) in rocr::hooks::install() {
        match result {
            Ok(()) => debug!("{}: its GOT is hooked", library.display()),
            Err(why) => info!("{}: left alone, as {why}", library.display()),
        }
    }
}
