//! What libFuzzer calls.

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process, slice};

use super as fuzz;

use super::Target;

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| fuzz::named(&env::var("FUZZ_TARGET").unwrap()));

/// Writes the seeds into the corpus, which libFuzzer reads next. With no corpus it lists the targets.
#[unsafe(export_name = "LLVMFuzzerInitialize")]
extern "C" fn initialize(_count: usize, _arguments: usize) -> i32 {
    let Ok(corpus) = env::var("FUZZ_CORPUS") else {
        fuzz::all().for_each(|target| println!("{}", target.name));
        process::exit(0);
    };
    fs::create_dir_all(&corpus).unwrap();
    for (nth, seed) in CHOSEN.seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed{nth}")), seed).unwrap();
    }
    0
}

/// # Safety
/// `data` has `size` bytes.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn test_one_input(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer passes a buffer of `size` bytes that outlives this call.
    (CHOSEN.check)(unsafe { slice::from_raw_parts(data, size) });
    0
}
