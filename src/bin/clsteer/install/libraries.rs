//! Finds the files behind the name in an `.icd` file, without loading any.

use std::path::{Path, PathBuf};

use super::layout::Layout;
use crate::system::{library_files, linker_cache};

pub struct Libraries<'a> {
    layout: &'a Layout,
    linker_cache: Vec<(String, PathBuf)>,
}

impl<'a> Libraries<'a> {
    pub fn of(layout: &'a Layout) -> Self {
        let cache = layout.as_we_see(Path::new(linker_cache::SYSTEM_CACHE));
        Self { layout, linker_cache: linker_cache::read(&cache) }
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
        self.files_for(library).iter().any(|path| library_files::is_32_bit(path))
    }
}
