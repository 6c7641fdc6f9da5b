//! Fuzz targets for every parser that we wrote. `scripts/fuzz` links this with libFuzzer.

#[path = "../../src/bin/clsteer/edit/document/mod.rs"]
mod document;
#[cfg(test)]
mod findings;
mod targets;

use std::path::Path;
use std::sync::LazyLock;

use targets::Target;

static CHOSEN: LazyLock<&Target> =
    LazyLock::new(|| targets::named(&std::env::var("FUZZ_TARGET").unwrap()));

/// Writes the seeds into the corpus, which libFuzzer reads next.
#[unsafe(export_name = "LLVMFuzzerInitialize")]
pub extern "C" fn initialize(_count: usize, _arguments: usize) -> i32 {
    let corpus = std::env::var("FUZZ_CORPUS").unwrap();
    std::fs::create_dir_all(&corpus).unwrap();
    for (nth, seed) in CHOSEN.seeds.iter().enumerate() {
        std::fs::write(Path::new(&corpus).join(format!("seed{nth}")), seed).unwrap();
    }
    0
}

/// # Safety
/// `data` has `size` bytes.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
pub unsafe extern "C" fn test_one_input(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer passes a buffer of `size` bytes that outlives this call.
    (CHOSEN.check)(unsafe { std::slice::from_raw_parts(data, size) });
    0
}
