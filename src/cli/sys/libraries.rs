//! The files that a library's name can stand for, found with no child process and nothing loaded.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use clsteer::config::{Api, Apis};
use clsteer::opencl::vendors::Registration;
use clsteer::sys::text::{decode, shortened};
use clsteer::sys::{Env, fs};

use crate::install::layout::Layout;
use crate::probe::sources::site_packages;

/// Where distributions' 32-bit dynamic linkers look for what their cache lacks.
const DEFAULTS_FOR_32_BITS: [&str; 4] =
    ["/usr/lib/i386-linux-gnu", "/usr/lib/arm-linux-gnueabihf", "/usr/lib32", "/usr/lib"];

static CACHE: LazyLock<Vec<u8>> =
    LazyLock::new(|| fs::read(Path::new(SYSTEM_CACHE), 16 * 1024).unwrap_or_default());

/// The directories of the libraries in the dynamic linker's cache.
pub fn cached_directories() -> Vec<PathBuf> {
    let strings = CACHE.split(|&byte| byte == 0).filter(|text| text.starts_with(b"/"));
    let parents = strings.filter_map(|text| Some(&text[..memchr::memrchr(b'/', text)?]));
    let distinct: BTreeSet<&[u8]> = parents.filter(|parent| !parent.is_empty()).collect();
    distinct.into_iter().map(|parent| OsStr::from_bytes(parent).into()).collect()
}

/// Those of `LD_LIBRARY_PATH` and of the dynamic linker's cache, for any word size.
pub fn named(name: &Path, env: &Env) -> Vec<PathBuf> {
    let directories = env.paths("LD_LIBRARY_PATH");
    let mut files: Vec<PathBuf> = directories.iter().map(|path| path.join(name)).collect();
    // Every format of the cache holds its paths as C strings.
    let ending = [b"/", name.as_os_str().as_bytes(), b"\0"].concat();
    for position in memchr::memmem::find_iter(&CACHE, &ending) {
        let start = memchr::memrchr(0, &CACHE[..position]).map_or(0, |nul| nul + 1);
        files.push(OsStr::from_bytes(&CACHE[start..position + ending.len() - 1]).into());
    }
    files.retain(|file| file.is_file());
    files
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

// The libraries that the dynamic linker knows by name.

pub const SYSTEM_CACHE: &str = "/etc/ld.so.cache";

/// The file of the first library whose name starts so.
pub fn find(start: &str) -> Option<&'static Path> {
    static LIBRARIES: LazyLock<Vec<(String, PathBuf)>> =
        LazyLock::new(|| read(Path::new(SYSTEM_CACHE)));
    LIBRARIES.iter().find(|(name, _)| name.starts_with(start)).map(|(_, path)| path.as_path())
}

/// Each name and its file. A name can stand for both a 32-bit and a 64-bit library.
pub fn read(cache: &Path) -> Vec<(String, PathBuf)> {
    // An ordinary user's PATH lacks /sbin.
    let output = Command::new("/sbin/ldconfig").arg("-pC").arg(cache).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    // The lines are like `libz.so.1 (libc6) => /lib32/libz.so.1`.
    let parse = |line: &str| {
        let (description, path) = line.split_once(" => ")?;
        Some((description.split_whitespace().next()?.to_owned(), path.into()))
    };
    text.unwrap_or_default().lines().filter_map(parse).collect()
}

// Finds the files behind the name in an `.icd` file, without loading any.

pub struct Libraries<'a> {
    layout: &'a Layout,
    linker_cache: Vec<(String, PathBuf)>,
}

impl<'a> Libraries<'a> {
    pub fn of(layout: &'a Layout) -> Self {
        let cache = layout.as_we_see(Path::new(SYSTEM_CACHE));
        Self { layout, linker_cache: read(&cache) }
    }

    /// A bare name can stand for both a 32-bit and a 64-bit library.
    fn files_for(&self, library: &Path) -> Vec<PathBuf> {
        if library.is_absolute() {
            return vec![self.layout.as_we_see(library)];
        }
        let mut files = vec![self.layout.base.join("lib").join(library)];
        for (name, path) in &self.linker_cache {
            if Path::new(name) == library {
                files.push(self.layout.as_we_see(path));
            }
        }
        files
    }

    /// False also for one that only `LD_LIBRARY_PATH` leads to.
    pub fn has(&self, library: &Path) -> bool {
        self.files_for(library).iter().any(|file| file.exists())
    }

    pub fn has_32_bit_build(&self, library: &Path) -> bool {
        self.files_for(library).iter().any(|path| is_32_bit(path))
    }
}

// Finds the vendors' libraries, also where the dynamic linker does not look.

const HIP: &str = "libamdhip64.so";
/// AMD's packages have had their libraries in each of these.
const BELOW_A_PREFIX: [&str; 4] = ["lib", "lib64", "lib/opencl", "opencl/lib"];
/// Below `site-packages`: PyTorch's own copy, and that of AMD's wheels.
const IN_WHEELS: [&str; 2] = ["torch/lib", "_rocm_sdk_core/lib"];

/// The library that a program of this API gets, if the system has one.
pub fn of_api(api: Api, env: &Env) -> Option<PathBuf> {
    let (name, further) = match api {
        Api::Hip => (HIP, rocm_prefixes(env)),
        Api::Cuda => ("libcuda.so.1", Vec::new()),
        Api::Vulkan => ("libvulkan.so.1", Vec::new()),
        Api::OpenCl | Api::OpenGl => return None,
    };
    // By its bare name, the dynamic linker passes over a 32-bit build.
    let on_path = find_in(env.paths("LD_LIBRARY_PATH"), name).or(find(name).map(Into::into));
    let by_name = on_path.and_then(|path| path.file_name().map(PathBuf::from));
    by_name.or_else(|| find_in(further.iter().map(|prefix| prefix.join("lib")), name))
}

/// Python's programs use this one, whichever the system has.
pub fn hip_of_wheel(env: &Env) -> Option<PathBuf> {
    let in_wheels = |packages: PathBuf| IN_WHEELS.map(|below| packages.join(below));
    find_in(site_packages(None, env).into_iter().flat_map(in_wheels), HIP)
}

/// The first file whose name starts so.
fn find_in(directories: impl IntoIterator<Item = PathBuf>, start: &str) -> Option<PathBuf> {
    let mut files = directories.into_iter().flat_map(|directory| fs::sorted_entries(&directory));
    files.find(|path| path.file_name().is_some_and(|own| own.to_string_lossy().starts_with(start)))
}

/// Those that are installed, of HIP, CUDA and Vulkan.
pub fn installed_apis(env: &Env) -> Apis {
    let of_system = Api::ALL.into_iter().filter(|&api| of_api(api, env).is_some());
    of_system.chain(hip_of_wheel(env).map(|_| Api::Hip)).collect()
}

/// The names that last through an upgrade come first, and then the newest.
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

fn numbers_in(text: &str) -> Vec<u32> {
    text.split(|character: char| !character.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}

/// AMD's own packages have a file for it. A distribution's have it in the name of HIP's library.
pub fn rocm_version(env: &Env) -> Option<String> {
    let read = |prefix: &PathBuf| fs::read(&prefix.join(".info/version"), 1).ok();
    if let Some(bytes) = rocm_prefixes(env).iter().find_map(read) {
        return Some(shortened(decode(&bytes).split('-').next()?.trim(), 20));
    }
    let library = find(HIP)?.canonicalize().ok()?;
    let numbers = library.file_name()?.to_str()?.strip_prefix("libamdhip64.so.")?;
    Some(numbers.split('.').take(2).collect::<Vec<_>>().join("."))
}

/// The OpenCL driver of AMD's own packages, which need not register it.
pub fn amds_opencl(env: &Env) -> Option<PathBuf> {
    const NAME: &str = "libamdocl64.so";
    Some(first_directory_with(NAME, &rocm_prefixes(env))?.join(NAME))
}

/// Looks where the vendors install.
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
    let names = || BELOW_A_PREFIX.into_iter().chain([multiarch.as_str()]);
    let mut directories = prefixes.iter().flat_map(|prefix| names().map(|name| prefix.join(name)));
    directories.find(|directory| directory.join(library).exists())
}
