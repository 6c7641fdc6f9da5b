//! Finds the vendors' libraries, also where the dynamic linker does not look.

use std::path::{Path, PathBuf};

use clsteer::config::{Api, Apis};
use clsteer::host::text::{decode, shortened};
use clsteer::host::{Variables, file};

use super::sources::site_packages;
use crate::system::linker_cache;

const HIP: &str = "libamdhip64.so";
/// AMD's packages have had their libraries in each of these.
const BELOW_A_PREFIX: [&str; 4] = ["lib", "lib64", "lib/opencl", "opencl/lib"];
/// Below `site-packages`: PyTorch's own copy, and that of AMD's wheels.
const IN_WHEELS: [&str; 2] = ["torch/lib", "_rocm_sdk_core/lib"];

/// The library that a program of this API gets, if the system has one.
pub fn of_api(api: Api, variables: &Variables) -> Option<PathBuf> {
    let (name, further) = match api {
        Api::Hip => (HIP, rocm_prefixes(variables)),
        Api::Cuda => ("libcuda.so.1", Vec::new()),
        Api::Vulkan => ("libvulkan.so.1", Vec::new()),
        Api::OpenCl | Api::OpenGl => return None,
    };
    // By its bare name, the dynamic linker passes over a 32-bit build.
    let on_path = find_in(variables.paths("LD_LIBRARY_PATH"), name)
        .or(linker_cache::find(name).map(Into::into));
    let by_name = on_path.and_then(|path| path.file_name().map(PathBuf::from));
    by_name.or_else(|| find_in(further.iter().map(|prefix| prefix.join("lib")), name))
}

/// Python's programs use this one, whichever the system has.
pub fn hip_of_wheel(variables: &Variables) -> Option<PathBuf> {
    let in_wheels = |packages: PathBuf| IN_WHEELS.map(|below| packages.join(below));
    find_in(site_packages(None, variables).into_iter().flat_map(in_wheels), HIP)
}

/// The first file whose name starts so.
fn find_in(directories: impl IntoIterator<Item = PathBuf>, start: &str) -> Option<PathBuf> {
    let mut files = directories.into_iter().flat_map(|directory| file::sorted_entries(&directory));
    files.find(|path| path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(start)))
}

/// Those that are installed, of HIP, CUDA and Vulkan.
pub fn installed_apis(variables: &Variables) -> Apis {
    let of_system = Api::ALL.into_iter().filter(|&api| of_api(api, variables).is_some());
    of_system.chain(hip_of_wheel(variables).map(|_| Api::Hip)).collect()
}

/// The names that last through an upgrade come first, and then the newest.
fn rocm_prefixes(variables: &Variables) -> Vec<PathBuf> {
    let rocm = variables.path("ROCM_PATH").unwrap_or(Path::new("/opt/rocm"));
    let versioned = |directory: &Path, start: &str| {
        let mut found = file::sorted_entries(directory);
        found.retain(|path| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start))
        });
        found.sort_by_key(|path| std::cmp::Reverse(numbers_in(&path.to_string_lossy())));
        found
    };
    [
        vec![rocm.to_owned(), rocm.join("core")],
        versioned(rocm, "core-"),
        versioned(Path::new("/opt"), "rocm-"),
    ]
    .concat()
}

fn numbers_in(text: &str) -> Vec<u32> {
    text.split(|character: char| !character.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}

/// AMD's own packages have a file for it. A distribution's have it in the name of HIP's library.
pub fn rocm_version(variables: &Variables) -> Option<String> {
    let read = |prefix: &PathBuf| file::read(&prefix.join(".info/version"), 1).ok();
    if let Some(bytes) = rocm_prefixes(variables).iter().find_map(read) {
        return Some(shortened(decode(&bytes).split('-').next()?.trim(), 20));
    }
    let library = linker_cache::find(HIP)?.canonicalize().ok()?;
    let numbers = library.file_name()?.to_str()?.strip_prefix("libamdhip64.so.")?;
    Some(numbers.split('.').take(2).collect::<Vec<_>>().join("."))
}

/// The OpenCL driver of AMD's own packages, which need not register it.
pub fn amds_opencl(variables: &Variables) -> Option<PathBuf> {
    const NAME: &str = "libamdocl64.so";
    Some(first_directory_with(NAME, &rocm_prefixes(variables))?.join(NAME))
}

/// Looks where the vendors install.
pub fn directory_with(library: &str, variables: &Variables) -> Option<PathBuf> {
    let mut prefixes = rocm_prefixes(variables);
    prefixes.extend(file::sorted_entries(Path::new("/opt")).into_iter().rev());
    prefixes.extend(
        ["/usr/local", "/usr/local/cuda", "/opt/intel/oneapi/compiler/latest"].map(Into::into),
    );
    first_directory_with(library, &prefixes)
}

fn first_directory_with(library: &str, prefixes: &[PathBuf]) -> Option<PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let names = || BELOW_A_PREFIX.into_iter().chain([multiarch.as_str()]);
    let mut directories = prefixes.iter().flat_map(|prefix| names().map(|name| prefix.join(name)));
    directories.find(|directory| directory.join(library).exists())
}
