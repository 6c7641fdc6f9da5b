//! The files that a library's name can stand for, found with no child process and nothing loaded.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use clsteer::host::{Variables, file};
use clsteer::opencl::registration::Registration;

use super::linker_cache::SYSTEM_CACHE;

/// Where distributions' 32-bit dynamic linkers look for what their cache lacks.
const DEFAULTS_FOR_32_BITS: [&str; 4] =
    ["/usr/lib/i386-linux-gnu", "/usr/lib/arm-linux-gnueabihf", "/usr/lib32", "/usr/lib"];

static CACHE: LazyLock<Vec<u8>> =
    LazyLock::new(|| file::read(Path::new(SYSTEM_CACHE), 16 * 1024).unwrap_or_default());

/// The directories of the libraries in the dynamic linker's cache.
pub fn cached_directories() -> Vec<PathBuf> {
    let strings = CACHE.split(|&byte| byte == 0).filter(|text| text.starts_with(b"/"));
    let parents = strings.filter_map(|text| Some(&text[..memchr::memrchr(b'/', text)?]));
    let distinct: BTreeSet<&[u8]> = parents.filter(|parent| !parent.is_empty()).collect();
    distinct.into_iter().map(|parent| OsStr::from_bytes(parent).into()).collect()
}

/// Those of `LD_LIBRARY_PATH` and of the dynamic linker's cache, for any word size.
pub fn named(name: &Path, variables: &Variables) -> Vec<PathBuf> {
    let directories = variables.paths("LD_LIBRARY_PATH");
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
pub fn for_32_bits(library: &Path, variables: &Variables) -> Option<PathBuf> {
    let mut files = vec![library.to_owned()];
    if library.parent() == Some(Path::new("")) {
        files = named(library, variables);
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
    let read = file::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"\x7fELF\x01"
}
