//! Finds where OpenCL's drivers are registered: the vendor directories that a loader reads, the
//! `.icd` files that an exclusive installation diverted, and the order in which they are read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::config::Driver;
use crate::opencl::loader::Loader;
use crate::opencl::vendors::{
    self, DIVERTED, EXCLUSIVE_VENDORS, LOADER_DIRECTORIES, Registration, SONAME, SYSTEM_VENDORS,
    WHEEL_VENDORS,
};
use crate::sys::{Env, fs};

use crate::cli::sys::fs::is_there;
use crate::cli::sys::libraries::{is_64_bit_clsteer, site_packages};

/// The places that register drivers. Each is a directory, an `.icd` file or a library.
#[derive(Default)]
pub struct Sources {
    /// What a loader reads.
    pub loaders: Vec<PathBuf>,
    /// What only clsteer reads.
    pub exclusive: Vec<PathBuf>,
    /// clsteer is named as a layer, and so needs no `.icd` file.
    pub has_layer: bool,
}

impl Sources {
    /// The sources of a steered program with this environment, whichever loader it has.
    pub fn for_programs(env: &Env) -> Self {
        let named = Loader::any().named_source(env);
        let conda = conda_prefix(env);
        let mut sources = Self {
            loaders: Loader::any().named_libraries(env),
            exclusive: env.paths("CLSTEER_VENDORS"),
            has_layer: env.paths("OPENCL_LAYERS").iter().any(|layer| layer.ends_with(SONAME)),
        };
        sources.resolve_loaders_own(conda);
        match &named {
            Some(source) => sources.loaders.push(source.clone()),
            None => sources.loaders.extend(built_in_directories(conda)),
        }

        let mut shims = vendors::in_sources(&sources.loaders);
        shims.retain(Registration::names_clsteer);
        if !env.paths("CLSTEER_VENDORS").is_empty() {
            if shims.is_empty() && !sources.has_layer {
                // Only `run` could steer a program here, and it takes `CLSTEER_VENDORS` alone.
                sources.loaders.clear();
            }
            return sources;
        }
        let libraries = shims.iter().filter_map(Registration::library);
        let mut exclusive: Vec<PathBuf> = libraries.flat_map(vendors::exclusive_defaults).collect();
        if named.is_none() {
            exclusive.extend(conda.map(|prefix| fs::below(prefix, EXCLUSIVE_VENDORS)));
            exclusive.push(EXCLUSIVE_VENDORS.into());
        }
        sources.exclusive = distinct(exclusive);
        if let (None, Some(prefix)) = (named, conda) {
            sources.prefer_drivers_in(prefix);
        }
        sources
    }

    /// The sources that `run` passes to the shim, which then loads the drivers itself.
    pub fn for_run(env: &Env) -> Self {
        let Self { loaders, exclusive: mut sources, .. } = Self::for_programs(env);
        if env.paths("CLSTEER_VENDORS").is_empty() {
            sources.splice(0..0, loaders);
        }
        // The program may change its directory. A bare name is the dynamic linker's to find.
        for source in sources.iter_mut().filter(|source| source.exists()) {
            *source = std::path::absolute(&source).unwrap_or(source.clone());
        }
        Self { exclusive: sources, ..Self::default() }
    }

    /// Adds the drivers bundled with any pyopencl wheel that `program` may import.
    pub fn with_wheels(mut self, program: &Path, env: &Env) -> Self {
        let packages = site_packages(program.ancestors().nth(2), env).into_iter();
        let bundles = packages.map(|packages| packages.join("pyopencl").join(WHEEL_VENDORS));
        self.loaders.extend(distinct(bundles));
        self
    }

    /// The `.icd` files that an exclusive installation diverted, and to which no link leads any
    /// more. Nothing loads their drivers.
    pub fn orphans(&self) -> Vec<String> {
        let exclusive = vendors::in_sources(&self.exclusive);
        let linked: Vec<PathBuf> =
            exclusive.iter().filter_map(|found| found.file.as_ref()?.canonicalize().ok()).collect();
        let mut files: Vec<PathBuf> =
            self.loaders.iter().flat_map(|source| diverted_in(source)).collect();
        files.retain(|file| {
            let is_back = file.with_extension("").exists();
            !is_back && file.canonicalize().is_ok_and(|real| !linked.contains(&real))
        });
        files.iter().map(|file| file.display().to_string()).collect()
    }

    /// Replaces the placeholder for the loader's own directory in `CLSTEER_VENDORS`. Only conda's loader
    /// is known to have another directory than the system's.
    fn resolve_loaders_own(&mut self, conda: Option<&Path>) {
        let marker = Path::new(LOADER_DIRECTORIES);
        let Some(position) = self.exclusive.iter().position(|source| source == marker) else {
            return;
        };
        self.exclusive.remove(position);
        if let Some(prefix) = conda {
            let mut own = vendors::loader_directories(&fs::below(prefix, SYSTEM_VENDORS));
            own.retain(|directory| !self.exclusive.contains(directory));
            self.exclusive.extend(own);
            self.prefer_drivers_in(prefix);
        }
    }

    /// Leaves out the system's build of a driver that a conda environment has too. The two share a
    /// SONAME: of two builds of PoCL in one process, one loses its devices or crashes.
    fn prefer_drivers_in(&mut self, prefix: &Path) {
        let is_inside =
            |found: &Registration| found.file.as_ref().is_some_and(|file| file.starts_with(prefix));
        let all = vendors::in_sources(&[&self.loaders[..], &self.exclusive].concat());
        let in_prefix: Vec<String> = all
            .iter()
            .filter(|found| is_inside(found))
            .filter_map(Registration::driver_name)
            .collect();
        let is_replaced = |found: &Registration| {
            !is_inside(found) && found.driver_name().is_some_and(|name| in_prefix.contains(&name))
        };
        for list in [&mut self.loaders, &mut self.exclusive] {
            for source in std::mem::take(list) {
                let mut found = vendors::in_sources(std::slice::from_ref(&source));
                if found.iter().any(is_replaced) {
                    found.retain(|found| !is_replaced(found));
                    list.extend(found.into_iter().filter_map(|found| found.file));
                } else {
                    list.push(source);
                }
            }
        }
    }
}

pub fn conda_prefix(env: &Env) -> Option<&Path> {
    env.absolute_path("CONDA_PREFIX")
}

/// `x.icd` becomes `x.icd.SUFFIX`.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{suffix}"));
    name.into()
}

/// The name to which an exclusive installation renames an `.icd` file, so that no loader reads it.
pub fn diverted_name(icd_file: &Path) -> PathBuf {
    with_suffix(icd_file, DIVERTED)
}

/// A free name under which to keep a file that must make way.
pub fn backup_name(path: &Path) -> PathBuf {
    let mut backup = with_suffix(path, "clsteer-old");
    while is_there(&backup) {
        backup = with_suffix(&backup, "old");
    }
    backup
}

pub fn is_diverted(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == DIVERTED)
}

/// Whether this is a link to a diverted file that does not exist. That is normal in a container
/// that has the host's `/etc/clsteer`.
pub fn is_dangling_diversion(path: &Path) -> bool {
    path.read_link().is_ok_and(|target| is_diverted(&target)) && !path.exists()
}

pub fn diverted_in(vendors: &Path) -> Vec<PathBuf> {
    fs::sorted_entries(vendors).into_iter().filter(|path| is_diverted(path)).collect()
}

/// Whether this may be AMD's ROCm driver, by its name.
pub fn is_amd(library: &Path) -> bool {
    Driver::for_library(&library.to_string_lossy()).may_be_rocm()
}

/// The `.icd` files of AMD's ROCm driver in a vendor directory.
pub fn amd_icd_files(vendors: &Path) -> Vec<PathBuf> {
    let all = vendors::in_directory(vendors, 0).into_iter();
    all.filter(starts_rocr).filter_map(|found| found.file).collect()
}

/// AMD's `.icd` files that come before all of ours in the file system's order. Khronos' loader and
/// its copies start each driver as they read its file, and ROCr can be hooked only before it
/// initialises.
pub fn amd_files_before_clsteer(vendors: &Path) -> Vec<PathBuf> {
    let all = vendors::in_directory(vendors, 0).into_iter();
    let ahead = all.take_while(|found| !is_64_bit_clsteer(found));
    ahead.filter(starts_rocr).filter_map(|found| found.file).collect()
}

/// Whether this driver initialises ROCr in a 64-bit program, which cannot load AMD's 32-bit driver.
fn starts_rocr(found: &Registration) -> bool {
    found.library().is_some_and(|library| is_amd(library) && !library.ends_with("libamdocl32.so"))
}

/// The vendor directories of the system's loader and of conda's, which reads subdirectories too.
fn built_in_directories(conda: Option<&Path>) -> Vec<PathBuf> {
    let mut directories = vec![PathBuf::from(SYSTEM_VENDORS)];
    if let Some(prefix) = conda {
        directories.extend(vendors::loader_directories(&fs::below(prefix, SYSTEM_VENDORS)));
    }
    distinct(directories)
}

/// The directories that exist, each once however many links lead to it.
fn distinct(directories: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = BTreeSet::new();
    let is_new = |directory: &PathBuf| directory.canonicalize().is_ok_and(|real| seen.insert(real));
    directories.into_iter().filter(is_new).collect()
}
