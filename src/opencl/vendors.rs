//! Reads `.icd` files, and the *sources* that name drivers: directories, `.icd` files and libraries.

#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::Driver;
use crate::sys::fs;
use crate::sys::text::decode;

pub const SONAME: &str = "libclsteer.so";
/// Where loaders look by default.
pub const SYSTEM_VENDORS: &str = "/etc/OpenCL/vendors";
/// The default of `CLSTEER_VENDORS`.
pub const EXCLUSIVE_VENDORS: &str = "/etc/clsteer/vendors";
/// In `CLSTEER_VENDORS`, this stands for the [`loader_directories`] of the calling loader.
pub const LOADER_DIRECTORIES: &str = "@loader";
/// The extension that `install --exclusive` adds to an `.icd` file, so that the loader ignores it.
pub const DIVERTED: &str = "clsteer-off";
/// The directory in which pyopencl's wheel keeps its own loader, and the drivers bundled with that.
pub const WHEEL_VENDORS: &str = ".libs";

/// How well an `.icd` file matches the single line that loaders expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IcdForm {
    #[default]
    Clean,
    /// A clean first line and then more, which only ocl-icd accepts.
    ExtraLines,
    /// A CR, spaces, a comment or a byte-order mark, which no loader accepts.
    #[serde(rename = "untidy")]
    Malformed,
}

/// A parsed `.icd` file.
#[derive(Debug, PartialEq)]
pub struct IcdContent {
    /// The library that the file is meant to name, even if it is malformed.
    pub library: PathBuf,
    pub form: IcdForm,
}

/// A driver as one source names it.
#[derive(Debug)]
pub struct Registration {
    /// The `.icd` file, unless the library was named directly.
    pub file: Option<PathBuf>,
    pub content: io::Result<IcdContent>,
}

impl Registration {
    pub fn read(path: &Path) -> Self {
        let read = || {
            let bytes = fs::read(path, 64)?;
            let mut content = parse(&bytes).ok_or(io::Error::other("it names no library"))?;
            // A wheel's loader looks for the library beside the file.
            let directory = path.with_file_name("");
            if directory.ends_with(WHEEL_VENDORS) {
                content.library = directory.join(content.library);
            }
            Ok(content)
        };
        Self { file: Some(path.to_owned()), content: read() }
    }

    pub fn library(&self) -> Option<&Path> {
        Some(&self.content.as_ref().ok()?.library)
    }

    /// Whether the library has our file name. A renamed copy is recognised only once it is loaded.
    pub fn names_clsteer(&self) -> bool {
        self.library().and_then(Path::file_name).is_some_and(|name| name == SONAME)
    }

    /// The name that all builds of this driver share. `None` for clsteer itself.
    pub fn driver_name(&self) -> Option<String> {
        let library = self.library().filter(|_| !self.names_clsteer())?;
        Some(Driver::for_library(&library.to_string_lossy()).name())
    }
}

/// Parses an `.icd` file leniently. `None` if it names no library.
pub fn parse(bytes: &[u8]) -> Option<IcdContent> {
    let text = decode(bytes);
    let mut lines = text.lines().map(|line| line.split(" #").next().unwrap_or(line).trim());
    let name = lines.find(|line| !line.is_empty() && !line.starts_with('#'))?;
    if name.contains(char::is_control) {
        return None;
    }
    // Loaders take the bytes of the first line, which need not be UTF-8.
    let first_line = bytes.split(|&byte| byte == b'\n').next()?;
    let has_byte_order_mark = encoding_rs::Encoding::for_bom(bytes).is_some();
    if has_byte_order_mark || String::from_utf8_lossy(first_line) != name {
        return Some(IcdContent { library: name.into(), form: IcdForm::Malformed });
    }
    let form =
        if bytes.len() > first_line.len() + 1 { IcdForm::ExtraLines } else { IcdForm::Clean };
    Some(IcdContent { library: OsStr::from_bytes(first_line).into(), form })
}

/// The contents of an `.icd` file that names this library.
pub fn icd_file_text(library: &Path) -> Vec<u8> {
    [library.as_os_str().as_bytes(), b"\n"].concat()
}

fn is_icd_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "icd")
}

/// The `.icd` files of a directory and of `depth` levels below it, in `readdir` order like a loader.
pub fn in_directory(directory: &Path, depth: u8) -> Vec<Registration> {
    let mut found = Vec::new();
    for path in fs::entries(directory) {
        if is_icd_file(&path) {
            found.push(Registration::read(&path));
        } else if depth > 0 {
            found.extend(in_directory(&path, depth - 1));
        }
    }
    found
}

/// The drivers that a directory, an `.icd` file or a library's name stands for.
pub fn in_source(source: &Path, depth: u8) -> Vec<Registration> {
    if source.is_dir() {
        in_directory(source, depth)
    } else if is_icd_file(source) {
        vec![Registration::read(source)]
    } else {
        let content = IcdContent { library: source.to_owned(), form: IcdForm::Clean };
        vec![Registration { file: None, content: Ok(content) }]
    }
}

/// The drivers of all these sources, each source's sorted by file name.
pub fn in_sources(sources: &[PathBuf]) -> Vec<Registration> {
    let sorted = |source: &PathBuf| {
        let mut found = in_source(source, 0);
        found.sort_by(|a, b| a.file.cmp(&b.file));
        found
    };
    sources.iter().flat_map(sorted).collect()
}

/// Like [`in_sources`], for the drivers that clsteer loads itself. A shell's `CLSTEER_VENDORS` may
/// be older than an `install --exclusive` that diverted its files, so diverted files count too.
pub fn in_exclusive_sources(sources: &[PathBuf]) -> Vec<Registration> {
    let mut found = in_sources(sources);
    let files = |source: &PathBuf| match is_icd_file(source) {
        true => vec![source.with_extension(format!("icd.{DIVERTED}"))],
        false => fs::sorted_entries(source),
    };
    for path in sources.iter().flat_map(files) {
        let original = path.with_extension("");
        if path.extension().is_none_or(|extension| extension != DIVERTED) || original.exists() {
            continue;
        }
        let diverted = Registration::read(&path);
        let Some(library) = diverted.library() else { continue };
        found.retain(|other| other.file.as_ref() != Some(&original));
        if found.iter().all(|other| other.library() != Some(library)) {
            found.push(diverted);
        }
    }
    found
}

/// The directories that a loader with this built-in one reads, and the system's loader does not.
/// conda's loader reads subdirectories too, one of which may be a link to the system's directory.
pub fn loader_directories(built_in: &Path) -> Vec<PathBuf> {
    if built_in == Path::new(SYSTEM_VENDORS) {
        return Vec::new();
    }
    let system = Path::new(SYSTEM_VENDORS).canonicalize().ok();
    let mut directories = [vec![built_in.to_owned()], fs::sorted_entries(built_in)].concat();
    directories.retain(|path| path.is_dir() && path.canonicalize().ok() != system);
    directories
}

/// The default of `CLSTEER_VENDORS` for a copy of clsteer at this path.
pub fn exclusive_defaults(library: &Path) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    // `clsteer install --prefix` puts the library into PREFIX/lib/clsteer.
    if library.is_absolute() && library.with_file_name("").ends_with("lib/clsteer") {
        let prefix = library.ancestors().nth(3);
        directories.extend(prefix.map(|prefix| fs::below(prefix, EXCLUSIVE_VENDORS)));
    }
    directories.push(EXCLUSIVE_VENDORS.into());
    directories.retain(|directory| directory.is_dir());
    directories
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_the_library_name_and_classifies_the_form() {
        for (text, form) in [
            ("libx.so", IcdForm::Clean),
            ("libx.so\n", IcdForm::Clean),
            ("libx.so\n\n", IcdForm::ExtraLines),
            ("libx.so\r\n", IcdForm::Malformed),
            ("\u{feff}libx.so \n", IcdForm::Malformed),
            ("# AMD\n\nlibx.so # new\n", IcdForm::Malformed),
        ] {
            let content = IcdContent { library: "libx.so".into(), form };
            assert_eq!(parse(text.as_bytes()), Some(content), "{text:?}");
        }
        assert_eq!(parse(b" \n# none\n"), None);
        assert_eq!(parse(b"\x7fELF\x02\0"), None);
    }
}
