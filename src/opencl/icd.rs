//! The functions that a loader asks of an ICD.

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
use super::{hooks, platforms};
use crate::config::error::cite;
use crate::config::load;
use crate::rocr::hooks::{Outcome, install};
use crate::sys::Env;
use crate::sys::dl::{Library, LoadedObject};
use crate::sys::sync::unless_reentered;

fn hooked(platform: cl_platform_id) -> Option<&'static HookedPlatform> {
    state::find(PlatformId::of(platform)?)
}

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

/// ocl-icd asks us, not the table, about the platforms that we report.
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
        // The table of an ICD 2.0 driver may be empty, so the function that we know comes first.
        if let Some(hooked) = hooked(platform) {
            return hooked.platform.info(param_name, reply);
        }
        let id = PlatformId::of(platform).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: OpenCL requires the handle to be a platform.
        unsafe { DriverPlatform::info_through_table(id, param_name, reply) }
    })
}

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

/// ICD 2.0's look-up, from which the loader builds its table for a tagged platform that we report.
unsafe extern "C" fn get_function_address(
    platform: cl_platform_id,
    func_name: *const c_char,
) -> *mut c_void {
    if func_name.is_null() {
        return null_mut();
    }
    // SAFETY: the name is not NULL, so it is a C string.
    let name = unsafe { CStr::from_ptr(func_name) };
    guard::address(|| match hooked(platform) {
        Some(hooked) => patch::function_for_loader(hooked, name),
        None => null_mut(),
    })
}

unsafe extern "C" fn set_dispatch_data(
    platform: cl_platform_id,
    dispatch_data: *mut c_void,
) -> cl_int {
    guard::status(|| {
        let hooked = hooked(platform).ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: only a loader calls this, with its own data for the platform.
        unsafe { hooked.platform.set_dispatch_data(dispatch_data) }
    })
}

// What happens when a loader starts us as an ICD. The loader must not be called back from here.

/// The platforms that we report to the calling loader.
pub fn reported_platforms() -> Vec<PlatformId> {
    load::get();
    let image = loader::calling_image();
    let id = LoaderId::of(image.as_ref());
    let earlier = REGISTRY.with(|registry| {
        registry.reported.iter().find(|(loader, _)| *loader == id).map(|(_, list)| list.clone())
    });
    if let Some(reported) = earlier {
        return reported;
    }
    // The host may have changed the variables since an earlier loader started.
    let env = Env::current();
    let mut loader = Loader::recognise(image.as_ref(), &env);
    if loader.has_layers && !loader::is_found_by_soname() {
        debug!("our SONAME does not lead to this library, so it cannot become a layer");
        loader.has_layers = false;
    }
    let reported =
        StartUp { id, loader, loaders_library: image.and_then(|image| image.keep_loaded()), env }
            .run();
    REGISTRY.with(|registry| registry.reported.push((id, reported.clone())));
    reported
}

/// A driver that has just been loaded may have brought one, and is about to start it.
fn hook_amd_runtimes() {
    if load::get().rules.is_disabled {
        return;
    }
    for Outcome { library, refusal } in install() {
        match refusal {
            Some(why) => info!("{}: left alone, as {why}", library.display()),
            None => debug!("{}: its imports are hooked", library.display()),
        }
    }
}

struct StartUp {
    id: LoaderId,
    loader: Loader,
    loaders_library: Option<Library>,
    env: Env,
}

/// The drivers that the loader loads itself.
#[derive(Default)]
struct LoadersDrivers {
    libraries: Vec<Library>,
    platforms: Vec<PlatformId>,
    /// Those of the platforms whose `.icd` file the loader meets after ours.
    after_us: Vec<PlatformId>,
}

impl StartUp {
    fn run(self) -> Vec<PlatformId> {
        // A layer would hook these too. But the host can keep the loader from starting one, by
        // changing the environment just now, and a pin must hold even then.
        let loaders = self.adopt_loaders_drivers();
        let exclusive = self.adopt_exclusive_drivers(&loaders.libraries);
        debug!(
            "mode: {}; the loader has {} platforms, and we load {} exclusively",
            if self.loader.has_layers { "as a layer" } else { "without a layer" },
            loaders.platforms.len(),
            exclusive.len()
        );
        if self.loader.has_layers {
            // That a linked-in loader has layers is only likely.
            if !is_loader_library(&self.loader.path) && load::get().rules.is_pinned() {
                self.steer_tagged_platforms(&loaders);
            }
            self.report_with_layer(exclusive, &loaders)
        } else {
            self.steer_tagged_platforms(&loaders);
            self.report_without_layer(&exclusive, &loaders)
        }
    }

    /// Loads a driver from where the loader would, whose run path may lead to more than ours.
    fn load(&self, name: &Path) -> Result<Library, String> {
        // SAFETY: the user has registered the library as a driver.
        let load = |path: &Path| unsafe { Library::load(path) };
        let is_searched_for =
            name.parent() == Some(Path::new("")) && Library::loaded(name).is_none();
        let own = LoadedObject::own().and_then(LoadedObject::keep_loaded);
        if let (true, Some(loader), Some(own)) = (is_searched_for, self.loaders_library, own) {
            for directory in loader.search_path_beyond(own) {
                if let Ok(library) = load(&directory.join(name)) {
                    return Ok(library);
                }
            }
        }
        load(name)
    }

    /// Those of a library's platforms that the loader would list.
    fn platforms_of(&self, library: &DriverLibrary) -> Vec<DriverPlatform> {
        hook_amd_runtimes();
        let mut platforms = DriverPlatform::for_library(library);
        if self.loader.demands_icd_extension(&self.env) {
            platforms.retain(DriverPlatform::has_icd_extension);
        }
        platforms
    }

    fn adopt_loaders_drivers(&self) -> LoadersDrivers {
        let mut drivers = LoadersDrivers::default();
        let mut is_after_us = false;
        for name in self.loader.libraries(&self.env) {
            // ocl-icd opens all its libraries before it asks any; Khronos' goes one by one.
            let library =
                if self.loader.is_ocl_icd { Library::loaded(&name) } else { self.load(&name).ok() };
            match library.map(DriverLibrary::new) {
                Some(Ok(driver)) => {
                    drivers.libraries.push(driver.library());
                    for platform in self.platforms_of(&driver) {
                        drivers.platforms.push(platform.id());
                        if is_after_us {
                            drivers.after_us.push(platform.id());
                        }
                        patch::hook_platform(platform, &self.loader);
                    }
                }
                Some(Err(NotADriver::Clsteer)) => is_after_us = true,
                Some(Err(why)) => debug!("{}: passed over: {why}", name.display()),
                None => debug!("{}: the loader does not load it", name.display()),
            }
        }
        drivers
    }

    /// The drivers that only we load.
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
            self.add_loaders_own(&mut registrations);
        }
        registrations.retain(|registration| !registration.names_clsteer());
        registrations
    }

    /// Adds the drivers that a redirection keeps from the loader. Each replaces any other build of
    /// itself, as the two share a SONAME.
    fn add_loaders_own(&self, registrations: &mut Vec<Registration>) {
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
        DriverLibrary::new(self.load(name)?).map_err(|why| why.to_string())
    }

    fn adopt_exclusive_drivers(&self, loaders_libraries: &[Library]) -> Vec<PlatformId> {
        let mut hooked = Vec::new();
        for name in self.exclusive_registrations().iter().filter_map(Registration::library) {
            let driver = match self.load_unless_skipped(name) {
                Ok(driver) if loaders_libraries.contains(&driver.library()) => continue,
                Ok(driver) => driver,
                Err(why) => {
                    info!("{}: not loaded: {why}", name.display());
                    continue;
                }
            };
            for platform in self.platforms_of(&driver) {
                if !hooked.contains(&platform.id()) && !patch::is_skipped(&platform) {
                    hooked.push(platform.id());
                    patch::hook_platform(platform, &self.loader);
                }
            }
        }
        hooked
    }

    /// The layer will arrange the list.
    fn report_with_layer(
        &self,
        exclusive: Vec<PlatformId>,
        loaders: &LoadersDrivers,
    ) -> Vec<PlatformId> {
        REGISTRY.with(|registry| registry.layer_requests.add(self.id));
        // With no platform at all ocl-icd starts no layer, and we could never restore the variable.
        if self.loader.is_ocl_icd && exclusive.is_empty() && loaders.platforms.is_empty() {
            return vec![platforms::placeholder_id()];
        }
        exclusive
    }

    /// With no layer, this is our last chance at the tables that an ICD 2.0 loader builds. For a
    /// driver that comes after us it has built none yet.
    fn steer_tagged_platforms(&self, loaders: &LoadersDrivers) {
        let is_tagged = |hooked: &&HookedPlatform| patch::needs_loaders_table(hooked, &self.loader);
        for hooked in loaders.platforms.iter().copied().filter_map(state::find).filter(is_tagged) {
            if !patch::hook_loaders_table(hooked) && load::get().rules.is_pinned() {
                patch::withhold_from_loader(hooked);
            }
        }
    }

    /// We can arrange only the platforms that we report.
    fn report_without_layer(
        &self,
        exclusive: &[PlatformId],
        loaders: &LoadersDrivers,
    ) -> Vec<PlatformId> {
        let mut reported = Vec::new();
        if !exclusive.is_empty() {
            let all = [exclusive, &loaders.platforms].concat();
            reported = platforms::arrange(&all, self.loader.sorts_platforms(&self.env));
            reported.retain(|platform| exclusive.contains(platform));
        }
        if loaders.platforms.is_empty() && reported.len() > 1 {
            self.rank_in_loaders_sort(&reported);
        }

        // ocl-icd reads freed memory if an ICD with no platform comes before one that has some.
        if self.loader.is_ocl_icd && reported.is_empty() && !loaders.after_us.is_empty() {
            if self.loader.sorts_platforms(&self.env) {
                reported.push(platforms::placeholder_id());
            } else {
                // Unsorted, an empty platform would come first. A doubled one does less harm.
                reported.push(loaders.platforms[0]);
            }
            // It is our platform that makes the loader sort, and start the devices of the other.
            if loaders.platforms.len() == 1 {
                self.rank_in_loaders_sort(&loaders.platforms);
            }
        }
        reported
    }

    fn rank_in_loaders_sort(&self, order: &[PlatformId]) {
        if !self.loader.sorts_platforms(&self.env) {
            return;
        }
        // Only a hook can see the sort come and go.
        let mut hooked = order.to_vec();
        hooked.retain(|&platform| {
            matches!(
                state::find(platform),
                Some(HookedPlatform { steering: HookState::Hooked(_), .. })
            )
        });
        REGISTRY.with(|registry| {
            registry.sort.expect(&hooked);
            state::unpublish_all();
        });
    }
}
