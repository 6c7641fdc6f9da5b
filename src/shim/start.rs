//! What happens when a loader starts us as an ICD: the three ways of finding drivers.

use std::path::PathBuf;

use log::info;

use super::registry::Registry;
use super::{caller, copies, hooks, placeholder};
use crate::cl::Handle;
use crate::driver::registration;
use crate::driver::{DriverLibrary, Loader, Platform, Refusal, Registration};
use crate::host::Variables;
use crate::host::image::Library;
use crate::identity::Driver;
use crate::rules::cite;

/// The platforms that we report to the calling loader. It must not be called back from here.
pub fn reported_platforms(registry: &mut Registry) -> Vec<Handle> {
    let mut loader = caller::calling_loader(&registry.variables);
    if let Some((_, platforms)) = registry.reported.iter().find(|(base, _)| *base == loader.base) {
        return platforms.clone();
    }
    loader.has_layers &= copies::is_found_by_soname();
    let exclusive = registration::in_places(&exclusive_places(&registry.variables));
    let loaders_own = if loader.has_layers && !loader.is_ocl_icd && exclusive.is_empty() {
        Vec::new()
    } else {
        loaders_libraries(&loader, &registry.variables)
    };
    let ours = adopt_exclusive(registry, &exclusive, &loaders_own);
    let platforms = if loader.has_layers {
        with_layer(registry, &loader, ours, &loaders_own)
    } else {
        without_layer(registry, &loader, &ours, &loaders_own)
    };
    registry.reported.push((loader.base, platforms.clone()));
    platforms
}

fn exclusive_places(variables: &Variables) -> Vec<PathBuf> {
    let named = variables.paths("CLSTEER_VENDORS");
    if !named.is_empty() {
        return named;
    }
    registration::exclusive_defaults(
        &copies::own_image().map(|image| image.path).unwrap_or_default(),
    )
}

/// A library that the loader loads itself.
type Theirs = Result<DriverLibrary, Refusal>;

fn loaders_libraries(loader: &Loader, variables: &Variables) -> Vec<Theirs> {
    let open = |name: PathBuf| {
        // ocl-icd opens all its libraries before it asks any; Khronos' goes one by one.
        if loader.is_ocl_icd {
            Library::loaded(&name)
        } else {
            // SAFETY: the loader is about to load this very library.
            unsafe { Library::load(&name) }.ok()
        }
    };
    loader.libraries(variables).into_iter().filter_map(open).map(DriverLibrary::new).collect()
}

fn platforms_of(library: &Theirs) -> Vec<Platform> {
    library.as_ref().ok().and_then(|library| library.platforms().ok()).unwrap_or_default()
}

/// Loads and hooks the drivers that only we load.
fn adopt_exclusive(
    registry: &mut Registry,
    exclusive: &[Registration],
    loaders_own: &[Theirs],
) -> Vec<Handle> {
    let mut handles = Vec::new();
    for name in
        exclusive.iter().filter(|entry| !entry.names_clsteer()).filter_map(Registration::library)
    {
        let shown = name.to_string_lossy();
        if let Some(skip) = registry.config.skips(&Driver::of_library(&shown)) {
            info!("{shown}: not loaded, by {}", cite("skip-drivers", skip));
            continue;
        }
        // SAFETY: the user has registered the library as a driver.
        let library = unsafe { Library::load(name) }
            .and_then(|library| DriverLibrary::new(library).map_err(|why| why.to_string()));
        let Ok(library) = library.inspect_err(|why| info!("{shown}: not loaded: {why}")) else {
            continue;
        };
        if loaders_own.iter().flatten().any(|theirs| theirs.library == library.library) {
            continue;
        }
        for platform in library.platforms().unwrap_or_default() {
            if !handles.contains(&platform.handle) && !registry.is_skipped(&platform) {
                handles.push(platform.handle);
                registry.adopt(platform);
            }
        }
    }
    handles
}

/// The layer will hook the loader's drivers and arrange the list.
fn with_layer(
    registry: &mut Registry,
    loader: &Loader,
    ours: Vec<Handle>,
    loaders_own: &[Theirs],
) -> Vec<Handle> {
    registry.layer_requests.add(loader.base);
    // With no platform at all ocl-icd starts no layer, and we could never restore the variable.
    if loader.is_ocl_icd
        && ours.is_empty()
        && loaders_own.iter().all(|library| platforms_of(library).is_empty())
    {
        return vec![placeholder::handle()];
    }
    ours
}

/// We hook the loader's drivers ourselves, and can arrange only the platforms that we report.
fn without_layer(
    registry: &mut Registry,
    loader: &Loader,
    ours: &[Handle],
    loaders_own: &[Theirs],
) -> Vec<Handle> {
    let mut theirs = Vec::new();
    let (mut passed_us, mut one_follows_us) = (false, false);
    for library in loaders_own {
        passed_us |= library.as_ref().is_err_and(|why| *why == Refusal::Clsteer);
        for platform in platforms_of(library) {
            one_follows_us |= passed_us;
            theirs.push(platform.handle);
            registry.adopt(platform);
        }
    }
    let sorts = loader.sorts_platforms(&registry.variables);
    let mut reported =
        if ours.is_empty() { Vec::new() } else { registry.arrange(&[ours, &theirs].concat()) };
    reported.retain(|platform| ours.contains(platform));
    let mut to_rank =
        if theirs.is_empty() && reported.len() > 1 { reported.clone() } else { Vec::new() };

    // ocl-icd reads freed memory if an ICD with no platform comes before one that has some.
    if loader.is_ocl_icd && reported.is_empty() && one_follows_us {
        // Unsorted, an empty platform would come first. A doubled one does less harm.
        reported.push(if sorts { placeholder::handle() } else { theirs[0] });
        if theirs.len() == 1 {
            to_rank = theirs;
        }
    }
    // Only a hook can see the sort come and go.
    to_rank.retain(|&platform| registry.is_hooked(platform));
    if sorts && !to_rank.is_empty() {
        registry.sort.expect(&to_rank);
        hooks::unpublish_all();
    }
    reported
}
