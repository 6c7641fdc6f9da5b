//! Finds the installed copies of rocBLAS, and reads from their files' names which ISAs they have
//! code for. llama.cpp, ollama and PyTorch all need that library.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::gpu::{Compat, Isa};
use crate::sys::{Env, fs};
use serde::{Deserialize, Serialize};

use crate::cli::sys::fs::name_of;
use crate::cli::sys::libraries;

/// The start of the file that rocBLAS opens first for an ISA, and that ollama looks for.
const INDEX_FILE: &str = "TensileLibrary_lazy_";

/// One copy of rocBLAS. This is a `[[setup.rocblas]]` of a machine file, so a key may be added but
/// never renamed.
#[derive(Serialize, Deserialize)]
pub struct Rocblas {
    pub owner: Owner,
    /// Where its code is.
    pub directory: String,
    pub isas: BTreeSet<Isa>,
}

/// Whose programs use a copy.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    /// The distribution's or AMD's, which any program may use.
    System,
    Ollama,
    Wheel,
}

impl Rocblas {
    /// The copies that a program in this environment can get.
    pub fn find_all(env: &Env) -> Vec<Self> {
        let read = |owner, libraries: Vec<PathBuf>| {
            let directories = libraries.into_iter().flat_map(|path| code_directories(&path, env));
            Vec::from_iter(directories.filter_map(|directory| Self::read(owner, &directory)))
        };
        let first = |owner, libraries| read(owner, libraries).into_iter().next();
        let mut all = read(Owner::System, libraries::directories_of("librocblas.so", env));
        all.extend(first(Owner::System, libraries::rocm_directories(env)));
        all.extend(first(Owner::Ollama, ollama_directories(env)));
        all.extend(first(Owner::Wheel, wheel_directories(env)));
        let mut seen = BTreeSet::new();
        all.retain(|copy| seen.insert(Path::new(&copy.directory).canonicalize().ok()));
        all
    }

    /// The copy that this library file belongs to.
    pub fn for_library(library: &Path, env: &Env) -> Option<Self> {
        let directories = code_directories(library.parent()?, env);
        directories.iter().find_map(|directory| Self::read(Owner::System, directory))
    }

    fn read(owner: Owner, directory: &Path) -> Option<Self> {
        let names = Vec::from_iter(fs::entries(directory).map(|path| name_of(&path)));
        let isas = isas_in(&names)?;
        Some(Self { owner, directory: directory.display().to_string(), isas })
    }

    /// Whether it works on a GPU that the runtime presents with this ISA.
    pub fn serves(&self, isa: Isa) -> bool {
        // Debian patched this version, with its HIP, to take the code of a family's first chip.
        let has_fallbacks = self.directory.ends_with("/rocblas/2.47.0/library") && isa.major < 11;
        let fallback =
            isa.fallback().filter(|it| has_fallbacks && it.compat_with(isa) == Compat::Full);
        self.isas.contains(&isa) || fallback.is_some_and(|it| self.isas.contains(&it))
    }
}

/// The ISAs that files of these names have code for. `None` if the names do not tell, as with
/// generic code such as `gfx11-generic`.
fn isas_in(names: &[String]) -> Option<BTreeSet<Isa>> {
    let has_index = names.iter().any(|name| name.starts_with(INDEX_FILE));
    let counted = names.iter().filter(|name| !has_index || name.starts_with(INDEX_FILE));
    let words = counted.flat_map(|name| name.split(['_', '-', '.']));
    let isas: BTreeSet<Isa> = words.filter_map(Isa::from_name).collect();
    (!isas.is_empty() && !names.iter().any(|name| name.contains("-generic"))).then_some(isas)
}

/// Where a rocBLAS in this directory may have its code. Debian puts a version into the path.
fn code_directories(library_directory: &Path, env: &Env) -> Vec<PathBuf> {
    let base = library_directory.join("rocblas");
    if let Some(chosen) = env.path("ROCBLAS_TENSILE_LIBPATH").filter(|_| base.exists()) {
        return vec![chosen.to_owned()];
    }
    let versions = fs::sorted_entries(&base);
    [base].into_iter().chain(versions).map(|path| path.join("library")).collect()
}

/// ollama's `lib/ollama/rocm*`, the newest first. A service's ollama need not be on the `PATH`.
fn ollama_directories(env: &Env) -> Vec<PathBuf> {
    let program = which::which_in("ollama", env.raw("PATH"), "/").ok();
    let own = program.and_then(|path| Some(path.canonicalize().ok()?.parent()?.parent()?.into()));
    let prefixes = own.into_iter().chain(["/usr/local", "/usr"].map(PathBuf::from));
    prefixes.flat_map(|prefix| starting_with(&prefix.join("lib/ollama"), "rocm")).collect()
}

/// PyTorch's own libraries, and those of AMD's wheels.
fn wheel_directories(env: &Env) -> Vec<PathBuf> {
    let packages = libraries::site_packages(None, env).into_iter().flat_map(|site| {
        [vec![site.join("torch")], starting_with(&site, "_rocm_sdk_libraries")].concat()
    });
    packages.map(|package| package.join("lib")).collect()
}

fn starting_with(directory: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::sorted_entries(directory).into_iter().rev();
    entries.filter(|path| name_of(path).starts_with(start)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(directory: &str, listing: &str) -> Option<Rocblas> {
        let isas = isas_in(&Vec::from_iter(listing.lines().map(str::to_owned)))?;
        Some(Rocblas { owner: Owner::System, directory: directory.into(), isas })
    }

    #[test]
    fn only_debians_older_rocblas_serves_a_chip_that_it_has_no_files_for() {
        let old = include_str!("../../../tests/rocblas/debian-5.5.1.txt");
        let new = include_str!("../../../tests/rocblas/debian-6.4.4.txt");
        let old = copy("/usr/lib/rocblas/2.47.0/library", old).unwrap();
        let new = copy("/usr/lib/rocblas/4.4.1/library", new).unwrap();
        for (isa, by_old, by_new) in [
            ("gfx1030", true, true),
            ("gfx1010", true, true),
            ("gfx90a", true, true),
            ("gfx1031", true, false),
            ("gfx1103", false, false),
            ("gfx1151", false, false),
            ("gfx1201", false, false),
        ] {
            let isa = isa.parse().unwrap();
            assert_eq!((old.serves(isa), new.serves(isa)), (by_old, by_new), "{isa}");
        }
    }

    #[test]
    fn names_that_do_not_tell_give_no_verdict() {
        let generic = "TensileLibrary_lazy_gfx900.dat\nTensileLibrary_lazy_gfx11-generic.dat";
        assert!(copy("", generic).is_none() && copy("", "TensileLibrary.dat").is_none());
    }
}
