//! Puts our hooks into the import slots of AMD's runtime: into all of them, or into none.

use std::ffi::CStr;
use std::path::PathBuf;

use super::hooks;
use crate::host::image::Image;
use crate::host::imports::Imports;
use crate::host::lock::Locked;
use crate::host::memory::{self, PointerWrite};
use crate::plan::rocr::{OVERRIDE, VISIBLE_DEVICES};

/// What came of one copy of the runtime.
pub struct Outcome {
    pub library: PathBuf,
    /// Why it was left alone.
    pub refusal: Option<String>,
}

/// One of the C library's functions, and ours for it.
struct Replacement {
    /// Each does the same on a 64-bit system.
    names: &'static [&'static CStr],
    /// As the dynamic linker has resolved it for us.
    original: usize,
    hook: usize,
}

/// Hooks every copy of the runtime that is mapped. It reads no file, and may be repeated.
pub fn install() -> Vec<Outcome> {
    // A Python wheel's copy has a name like libhsa-runtime64-3f2a9c1e.so.1.
    let runtimes = Image::all_named("hsa-runtime");
    let outcome = |runtime: Image| Outcome {
        refusal: hook(&runtime).err(),
        library: runtime.path().to_owned(),
    };
    runtimes.into_iter().map(outcome).collect()
}

fn hook(runtime: &Image) -> Result<(), String> {
    // The last write to each runtime. The host may unload one, and load it again at the same address.
    static LAST_WRITES: Locked<Vec<PointerWrite>> = Locked::new(Vec::new());
    let still_holds = |write: &PointerWrite| runtime.data_word(write.at) == Some(write.value);
    if LAST_WRITES.with(|writes| writes.iter().any(still_holds)) {
        return Ok(());
    }
    let writes = plan(runtime)?;
    LAST_WRITES.with(|last_writes| {
        // SAFETY: each address is an import slot that holds the function which its hook stands in
        // for. It is in `runtime` or in a library that this needs, so it is mapped, and we are never
        // unloaded. The lock keeps our other threads off the pages.
        let written = unsafe { memory::write_pointers(&writes, false) };
        written.map_err(|error| format!("its import slots cannot be made writable: {error}"))?;
        last_writes.extend(writes.last());
        Ok(())
    })
}

/// An error says what looks unfamiliar.
fn plan(runtime: &Image) -> Result<Vec<PointerWrite>, String> {
    if runtime.own_symbol(c"hsa_init").is_none() {
        return Err("it is not an HSA runtime".into());
    }
    require_string(runtime, VISIBLE_DEVICES)?;
    let separate_thunk = separate_thunk_of(runtime);
    let thunk = separate_thunk.as_ref().unwrap_or(runtime);
    require_string(thunk, "simd_count")?;
    require_string(thunk, OVERRIDE)?;

    let [getenv, fopen] =
        if reads_node_overrides(thunk) { replacements::<true>() } else { replacements::<false>() };
    // The runtime's own `getenv` sets everything off, so it comes last.
    let mut wanted = vec![(thunk, &fopen), (thunk, &getenv)];
    if separate_thunk.is_some() {
        wanted.push((runtime, &getenv));
    }
    let mut writes = Vec::new();
    for (image, function) in wanted {
        let unfamiliar = || format!("it does not get {:?} from the C library", function.names[0]);
        writes.extend(writes_for(image, function).ok_or_else(unfamiliar)?);
    }
    Ok(writes)
}

/// Whether it reads `HSA_OVERRIDE_GFX_VERSION_<n>`.
pub fn has_node_overrides(runtime: &Image) -> bool {
    reads_node_overrides(separate_thunk_of(runtime).as_ref().unwrap_or(runtime))
}

fn reads_node_overrides(thunk: &Image) -> bool {
    thunk.string_containing("HSA_OVERRIDE_GFX_VERSION_%d").is_some()
}

/// The thunk is the part that talks to the kernel. It is linked in, or else is libhsakmt.
fn separate_thunk_of(runtime: &Image) -> Option<Image> {
    let address = runtime.symbol(c"hsaKmtOpenKFD")?.addr().get();
    if runtime.contains(address) { None } else { Image::containing(address) }
}

fn require_string(image: &Image, text: &str) -> Result<(), String> {
    match image.string_containing(text) {
        Some(_) => Ok(()),
        None => Err(format!("it does not use {text} as the runtimes that we know")),
    }
}

fn replacements<const PER_NODE: bool>() -> [Replacement; 2] {
    let replacement = |names, original: *const (), hook: *const ()| Replacement {
        names,
        original: original.addr(),
        hook: hook.expose_provenance(),
    };
    [
        replacement(&[c"getenv"], libc::getenv as _, hooks::getenv::<PER_NODE> as _),
        replacement(&[c"fopen", c"fopen64"], libc::fopen as _, hooks::fopen::<PER_NODE> as _),
    ]
}

/// `None` if the image does not import the function, or if someone else has replaced it.
fn writes_for(image: &Image, function: &Replacement) -> Option<Vec<PointerWrite>> {
    let imports = Imports::of(image)?;
    let (mut writes, mut is_imported) = (Vec::new(), false);
    for name in function.names {
        let in_c_library = image.symbol(name).map(|address| address.addr().get());
        for slot in imports.slots_for(name.to_bytes())? {
            is_imported = true;
            let value = image.data_word(slot)?;
            // Until its first call, a lazily bound slot leads to a stub in the image itself.
            if value == function.original || Some(value) == in_c_library || image.has_code_at(value)
            {
                writes.push(PointerWrite { at: slot, value: function.hook });
            } else if value != function.hook {
                return None;
            }
        }
    }
    is_imported.then_some(writes)
}
