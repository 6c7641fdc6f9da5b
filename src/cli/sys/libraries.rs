//! Finds shared libraries without loading them or starting a process: where the dynamic linker
//! looks, in the vendors' prefixes, and in Python wheels.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::config::{Api, Apis};
use crate::opencl::vendors::Registration;
use crate::sys::text::{decode, shortened};
use crate::sys::{Env, fs};
use memchr::{memchr, memmem, memrchr};

/// Where distributions' 32-bit dynamic linkers look for what their cache lacks.
const DEFAULTS_FOR_32_BITS: [&str; 4] =
    ["/usr/lib/i386-linux-gnu", "/usr/lib/arm-linux-gnueabihf", "/usr/lib32", "/usr/lib"];
const HIP: &str = "libamdhip64.so";
/// Below a prefix. AMD's packages have had their libraries in each of these.
const LIBRARY_DIRECTORIES: [&str; 4] = ["lib", "lib64", "lib/opencl", "opencl/lib"];
/// Below `site-packages`: PyTorch's own copy of HIP, and that of AMD's wheels.
const WHEEL_DIRECTORIES: [&str; 2] = ["torch/lib", "_rocm_sdk_core/lib"];

static CACHE: LazyLock<LinkerCache> = LazyLock::new(|| LinkerCache::read(Path::new("/")));

/// The bytes of `/etc/ld.so.cache`. Each of its formats holds the paths as C strings, so we search
/// for those and parse nothing.
struct LinkerCache(Vec<u8>);

impl LinkerCache {
    fn read(root: &Path) -> Self {
        Self(fs::read(&fs::below(root, "/etc/ld.so.cache"), 16 * 1024).unwrap_or_default())
    }

    /// The paths that contain these bytes.
    fn search<'a>(&'a self, part: &[u8]) -> Vec<&'a Path> {
        let path_around = |position: usize| {
            let start = memrchr(0, &self.0[..position]).map_or(0, |nul| nul + 1);
            let end = position + memchr(0, &self.0[position..])?;
            Some(Path::new(OsStr::from_bytes(&self.0[start..end])))
        };
        memmem::find_iter(&self.0, part).filter_map(path_around).collect()
    }

    /// The files of this name. There can be both a 32-bit and a 64-bit one.
    fn named(&self, name: &Path) -> Vec<&Path> {
        self.search(&[b"/", name.as_os_str().as_bytes(), b"\0"].concat())
    }

    /// The file with the highest version among those whose name has this prefix.
    fn newest(&self, prefix: &str) -> Option<&Path> {
        let version =
            |path: &&Path| path.file_name().map(|name| numbers_in(&name.to_string_lossy()));
        self.search(format!("/{prefix}").as_bytes()).into_iter().max_by_key(version)
    }
}

/// The directories of the libraries in the dynamic linker's cache.
pub fn cached_directories() -> Vec<PathBuf> {
    let strings = CACHE.0.split(|&byte| byte == 0).filter(|text| text.starts_with(b"/"));
    let parents = strings.filter_map(|text| Some(&text[..memrchr(b'/', text)?]));
    let distinct: BTreeSet<&[u8]> = parents.filter(|parent| !parent.is_empty()).collect();
    distinct.into_iter().map(|parent| OsStr::from_bytes(parent).into()).collect()
}

/// The files of this name in `LD_LIBRARY_PATH` and in the dynamic linker's cache, of any ELF class.
pub fn named(name: &Path, env: &Env) -> Vec<PathBuf> {
    let directories = env.paths("LD_LIBRARY_PATH");
    let mut files: Vec<PathBuf> = directories.iter().map(|path| path.join(name)).collect();
    files.extend(CACHE.named(name).into_iter().map(Path::to_owned));
    files.retain(|file| file.is_file());
    files
}

/// The directories of `LD_LIBRARY_PATH` and of the cache with a library whose name has this prefix.
pub fn directories_of(start: &str, env: &Env) -> Vec<PathBuf> {
    let cached = CACHE.search(format!("/{start}").as_bytes()).into_iter().map(Path::to_owned);
    let files = find_in(env.paths("LD_LIBRARY_PATH"), start).into_iter().chain(cached);
    files.filter_map(|file| Some(file.parent()?.to_owned())).collect()
}

/// The file that a 32-bit program gets for this path or bare name.
pub fn for_32_bits(library: &Path, env: &Env) -> Option<PathBuf> {
    let mut files = vec![library.to_owned()];
    if library.parent() == Some(Path::new("")) {
        files = named(library, env);
        files.extend(DEFAULTS_FOR_32_BITS.map(|directory| Path::new(directory).join(library)));
    }
    std::path::absolute(files.iter().find(|file| is_32_bit(file))?).ok()
}

/// Whether this registers a build of clsteer that 64-bit programs can load.
pub fn is_64_bit_clsteer(found: &Registration) -> bool {
    found.names_clsteer() && !found.library().is_some_and(is_32_bit)
}

pub fn is_32_bit(path: &Path) -> bool {
    let mut start = [0; 5];
    let read = fs::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"\x7fELF\x01"
}

/// The libraries of a system or a prefix that is being installed into, which may be in another root.
pub struct Libraries<'a> {
    root: &'a Path,
    prefix: &'a Path,
    cache: LinkerCache,
}

impl<'a> Libraries<'a> {
    /// `prefix` already includes `root`.
    pub fn new(root: Option<&'a Path>, prefix: &'a Path) -> Self {
        let root = root.unwrap_or(Path::new("/"));
        Self { root, prefix, cache: LinkerCache::read(root) }
    }

    /// Whether this path or bare name leads to a file. `LD_LIBRARY_PATH` does not count.
    pub fn has(&self, library: &Path) -> bool {
        self.files_for(library).iter().any(|file| file.exists())
    }

    pub fn has_32_bit_build(&self, library: &Path) -> bool {
        self.files_for(library).iter().any(|path| is_32_bit(path))
    }

    fn files_for(&self, library: &Path) -> Vec<PathBuf> {
        if library.is_absolute() {
            return vec![fs::below(self.root, library)];
        }
        let cached = self.cache.named(library).into_iter().map(|path| fs::below(self.root, path));
        cached.chain([self.prefix.join("lib").join(library)]).collect()
    }
}

/// Where Python may import from: in this prefix, in an active environment, and in the user's home.
pub fn site_packages(prefix: Option<&Path>, env: &Env) -> Vec<PathBuf> {
    let users = env.path("HOME").map(|home| home.join(".local"));
    let prefixes =
        [prefix, env.path("VIRTUAL_ENV"), env.absolute_path("CONDA_PREFIX"), users.as_deref()];
    let in_prefix = |prefix: &Path| {
        let is_pythons = |name: &OsStr| name.as_bytes().starts_with(b"py");
        let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
        let pythons = entries.filter(|entry| is_pythons(&entry.file_name()));
        BTreeSet::from_iter(pythons.map(|entry| entry.path()).filter(|path| path.is_dir()))
    };
    let pythons = prefixes.into_iter().flatten().flat_map(in_prefix);
    pythons.map(|python| python.join("site-packages")).collect()
}

/// The system's library for HIP, CUDA or Vulkan, as a name or a path for `dlopen`.
pub fn for_api(api: Api, env: &Env) -> Option<PathBuf> {
    let (name, further) = match api {
        Api::Hip => (HIP, rocm_directories(env)),
        Api::Cuda => ("libcuda.so.1", Vec::new()),
        Api::Vulkan => ("libvulkan.so.1", Vec::new()),
        Api::OpenCl | Api::OpenGl => return None,
    };
    // Prefer the bare name, with which the dynamic linker skips a 32-bit build.
    let on_path =
        find_in(env.paths("LD_LIBRARY_PATH"), name).or(CACHE.newest(name).map(Into::into));
    let by_name = on_path.and_then(|path| path.file_name().map(PathBuf::from));
    by_name.or_else(|| find_in(further, name))
}

/// The HIP of a Python wheel. Python programs use that one, whichever the system has.
pub fn wheel_hip(env: &Env) -> Option<PathBuf> {
    let in_wheels = |packages: PathBuf| WHEEL_DIRECTORIES.map(|below| packages.join(below));
    find_in(site_packages(None, env).into_iter().flat_map(in_wheels), HIP)
}

/// The first file in these directories whose name has this prefix.
fn find_in(directories: impl IntoIterator<Item = PathBuf>, start: &str) -> Option<PathBuf> {
    let mut files = directories.into_iter().flat_map(|directory| fs::sorted_entries(&directory));
    files.find(|path| path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(start)))
}

/// Which of HIP, CUDA and Vulkan are installed.
pub fn installed_apis(env: &Env) -> Apis {
    let in_system = Api::ALL.into_iter().filter(|&api| for_api(api, env).is_some());
    in_system.chain(wheel_hip(env).map(|_| Api::Hip)).collect()
}

/// Where ROCm may be installed: first the unversioned paths, which survive an upgrade, and then the
/// versioned ones, newest first.
fn rocm_prefixes(env: &Env) -> Vec<PathBuf> {
    let rocm = env.path("ROCM_PATH").unwrap_or(Path::new("/opt/rocm"));
    let versioned = |directory: &Path, start: &str| {
        let mut found = fs::sorted_entries(directory);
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

/// Where AMD's own packages may have their libraries, the likeliest first.
pub fn rocm_directories(env: &Env) -> Vec<PathBuf> {
    rocm_prefixes(env).iter().map(|prefix| prefix.join("lib")).collect()
}

fn numbers_in(text: &str) -> Vec<u32> {
    text.split(|character: char| !character.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}

/// ROCm's version. AMD's own packages have a file for it, and a distribution's have it in the file
/// name of HIP's library.
pub fn rocm_version(env: &Env) -> Option<String> {
    let read = |prefix: &PathBuf| fs::read(&prefix.join(".info/version"), 1).ok();
    if let Some(bytes) = rocm_prefixes(env).iter().find_map(read) {
        return Some(shortened(decode(&bytes).split('-').next()?.trim(), 20));
    }
    let library = CACHE.newest(HIP)?.canonicalize().ok()?;
    let numbers = library.file_name()?.to_str()?.strip_prefix("libamdhip64.so.")?;
    Some(numbers.split('.').take(2).collect::<Vec<_>>().join("."))
}

/// The OpenCL driver of AMD's own packages, which need not register it.
pub fn amd_opencl_driver(env: &Env) -> Option<PathBuf> {
    const NAME: &str = "libamdocl64.so";
    Some(first_directory_with(NAME, &rocm_prefixes(env))?.join(NAME))
}

/// Looks for a library in the vendors' prefixes, which the dynamic linker does not search.
pub fn directory_with(library: &str, env: &Env) -> Option<PathBuf> {
    let mut prefixes = rocm_prefixes(env);
    prefixes.extend(fs::sorted_entries(Path::new("/opt")).into_iter().rev());
    prefixes.extend(
        ["/usr/local", "/usr/local/cuda", "/opt/intel/oneapi/compiler/latest"].map(Into::into),
    );
    first_directory_with(library, &prefixes)
}

fn first_directory_with(library: &str, prefixes: &[PathBuf]) -> Option<PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let names = || LIBRARY_DIRECTORIES.into_iter().chain([multiarch.as_str()]);
    let mut directories = prefixes.iter().flat_map(|prefix| names().map(|name| prefix.join(name)));
    directories.find(|directory| directory.join(library).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_gives_whole_names_and_the_highest_version() {
        let paths =
            ["header", "/lib32/libz.so.1", "/lib/libz.so.10", "/lib/libz.so.1", "/lib/libz.so", ""];
        let cache = LinkerCache(paths.join("\0").into());
        assert_eq!(
            cache.named("libz.so.1".as_ref()),
            ["/lib32/libz.so.1", "/lib/libz.so.1"].map(Path::new)
        );
        assert_eq!(cache.newest("libz.so"), Some(Path::new("/lib/libz.so.10")));
        assert_eq!(cache.newest("z.so"), None);
    }
}
