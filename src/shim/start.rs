//! What happens when a loader starts us as an ICD: the three ways of finding drivers.

use std::path::{Path, PathBuf};

use log::info;

use super::registry::Registry;
use super::{caller, copies, hooks, placeholder};
use crate::cl::Handle;
use crate::driver::{DriverLibrary, Loader, Platform, Refusal, Registration, registration};
use crate::host::Variables;
use crate::host::image::Library;
use crate::rules::cite;

/// The platforms that we report to the calling loader. It must not be called back from here.
pub fn reported_platforms(registry: &mut Registry) -> Vec<Handle> {
    let image = caller::calling_image();
    let base = image.as_ref().map_or(0, |image| image.base);
    if let Some((_, platforms)) = registry.reported.iter().find(|entry| entry.0 == base) {
        return platforms.clone();
    }
    // The host may have changed them since an earlier loader started.
    let variables = Variables::of_process();
    let mut loader =
        image.map_or_else(Loader::default, |image| Loader::recognise(&image, &variables));
    loader.has_layers &= copies::is_found_by_soname();
    let platforms = Start { registry, loader, variables, base }.run();
    registry.reported.push((base, platforms.clone()));
    platforms
}

/// A library that the loader loads itself.
type Theirs = Result<DriverLibrary, Refusal>;

struct Start<'r> {
    registry: &'r mut Registry,
    loader: Loader,
    variables: Variables,
    base: usize,
}

impl Start<'_> {
    fn run(mut self) -> Vec<Handle> {
        let mut places = self.variables.paths("CLSTEER_VENDORS");
        if places.is_empty() {
            places = registration::exclusive_defaults(
                &copies::own_image().map(|image| image.path).unwrap_or_default(),
            );
        }
        let exclusive = registration::in_places(&places);
        let layer_does_it_all =
            self.loader.has_layers && !self.loader.is_ocl_icd && exclusive.is_empty();
        let loaders_own = if layer_does_it_all { Vec::new() } else { self.loaders_libraries() };
        let ours = self.adopt_exclusive(&exclusive, &loaders_own);
        if self.loader.has_layers {
            self.with_layer(ours, &loaders_own)
        } else {
            self.without_layer(&ours, &loaders_own)
        }
    }

    /// Loads a driver from where the loader would, whose run path may lead to more than ours.
    fn load(&self, name: &Path) -> Result<Library, String> {
        let own = copies::own_image().and_then(|own| own.library);
        let is_bare = name.parent() == Some(Path::new("")) && Library::loaded(name).is_none();
        let directories = self
            .loader
            .library
            .zip(own)
            .filter(|_| is_bare)
            .map(|(loader, own)| loader.search_path_beyond(own));
        // SAFETY: the user has registered the library as a driver.
        let load = |path: &Path| unsafe { Library::load(path) };
        directories
            .iter()
            .flatten()
            .find_map(|directory| load(&directory.join(name)).ok())
            .map_or_else(|| load(name), Ok)
    }

    fn loaders_libraries(&self) -> Vec<Theirs> {
        // ocl-icd opens all its libraries before it asks any; Khronos' goes one by one.
        let open = |name: PathBuf| {
            if self.loader.is_ocl_icd { Library::loaded(&name) } else { self.load(&name).ok() }
        };
        self.loader
            .libraries(&self.variables)
            .into_iter()
            .filter_map(open)
            .map(DriverLibrary::new)
            .collect()
    }

    /// Those of a library's platforms that the loader would list.
    fn platforms_of(&self, library: &DriverLibrary) -> Vec<Platform> {
        let mut platforms = library.platforms().unwrap_or_default();
        platforms.retain(|platform| {
            !self.loader.demands_icd_extension(&self.variables) || platform.has_icd_extension()
        });
        platforms
    }

    /// Loads and hooks the drivers that only we load.
    fn adopt_exclusive(
        &mut self,
        exclusive: &[Registration],
        loaders_own: &[Theirs],
    ) -> Vec<Handle> {
        let mut handles = Vec::new();
        for name in exclusive
            .iter()
            .filter(|entry| !entry.names_clsteer())
            .filter_map(Registration::library)
        {
            let shown = name.to_string_lossy();
            if let Some(skip) = self.registry.config.skips_library(&shown) {
                info!("{shown}: not loaded, by {}", cite("skip-drivers", skip));
                continue;
            }
            let library = self
                .load(name)
                .and_then(|library| DriverLibrary::new(library).map_err(|why| why.to_string()));
            let Ok(library) = library.inspect_err(|why| info!("{shown}: not loaded: {why}")) else {
                continue;
            };
            if loaders_own.iter().flatten().any(|theirs| theirs.library == library.library) {
                continue;
            }
            for platform in self.platforms_of(&library) {
                if !handles.contains(&platform.handle) && !self.registry.is_skipped(&platform) {
                    handles.push(platform.handle);
                    self.registry.adopt(platform);
                }
            }
        }
        handles
    }

    /// The layer will hook the loader's drivers and arrange the list.
    fn with_layer(&mut self, ours: Vec<Handle>, loaders_own: &[Theirs]) -> Vec<Handle> {
        self.registry.layer_requests.add(self.base);
        // With no platform at all ocl-icd starts no layer, and we could never restore the variable.
        let has_none = |library| self.platforms_of(library).is_empty();
        if self.loader.is_ocl_icd && ours.is_empty() && loaders_own.iter().flatten().all(has_none) {
            return vec![placeholder::handle()];
        }
        ours
    }

    /// We hook the loader's drivers ourselves, and can arrange only the platforms that we report.
    fn without_layer(&mut self, ours: &[Handle], loaders_own: &[Theirs]) -> Vec<Handle> {
        let mut theirs = Vec::new();
        let (mut passed_us, mut one_follows_us) = (false, false);
        for library in loaders_own {
            passed_us |= library.as_ref().is_err_and(|why| *why == Refusal::Clsteer);
            for platform in
                library.as_ref().map(|library| self.platforms_of(library)).unwrap_or_default()
            {
                one_follows_us |= passed_us;
                theirs.push(platform.handle);
                self.registry.adopt(platform);
            }
        }
        let sorts = self.loader.sorts_platforms(&self.variables);
        let mut reported = if ours.is_empty() {
            Vec::new()
        } else {
            self.registry.arrange(&[ours, &theirs].concat())
        };
        reported.retain(|platform| ours.contains(platform));
        let mut to_rank =
            if theirs.is_empty() && reported.len() > 1 { reported.clone() } else { Vec::new() };

        // ocl-icd reads freed memory if an ICD with no platform comes before one that has some.
        if self.loader.is_ocl_icd && reported.is_empty() && one_follows_us {
            // Unsorted, an empty platform would come first. A doubled one does less harm.
            reported.push(if sorts { placeholder::handle() } else { theirs[0] });
            if theirs.len() == 1 {
                to_rank = theirs;
            }
        }
        // Only a hook can see the sort come and go.
        to_rank.retain(|&platform| self.registry.is_hooked(platform));
        if sorts && !to_rank.is_empty() {
            self.registry.sort.expect(&to_rank);
            hooks::unpublish_all();
        }
        reported
    }
}
