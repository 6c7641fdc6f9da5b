//! Whether loaders meet clsteer before AMD's driver, in a directory of `.icd` files.
//!
//! Khronos' loader and its copies start each driver as they read its file, and AMD's runtime can be
//! steered only before it starts. They go by the file system's order.

use std::path::{Path, PathBuf};

use clsteer::config::Driver;
use clsteer::opencl::registration::{self, Registration};

use crate::system::library_files::is_64_bit_clsteer;

pub fn is_amd(library: &Path) -> bool {
    Driver::of_library(&library.to_string_lossy()).may_be_rocm()
}

/// A 64-bit program cannot load AMD's 32-bit driver, so that one's place does not matter.
fn starts_amds_runtime(found: &Registration) -> bool {
    found.library().is_some_and(|library| is_amd(library) && !library.ends_with("libamdocl32.so"))
}

pub fn amds_files(vendors: &Path) -> Vec<PathBuf> {
    let all = registration::in_directory(vendors, 0).into_iter();
    all.filter(starts_amds_runtime).filter_map(|found| found.file).collect()
}

/// AMD's files that come before all of ours.
pub fn ahead_of_us(vendors: &Path) -> Vec<PathBuf> {
    let all = registration::in_directory(vendors, 0).into_iter();
    let ahead = all.take_while(|found| !is_64_bit_clsteer(found));
    ahead.filter(starts_amds_runtime).filter_map(|found| found.file).collect()
}
