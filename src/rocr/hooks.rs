//! Replaces `getenv` and `fopen` in ROCr's GOT.
//!
//! The hooks' `PER_NODE` says whether the runtime reads `HSA_OVERRIDE_GFX_VERSION_<n>`. If anything
//! goes wrong in a hook, the call goes on to the C library.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::panic::catch_unwind;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use super::startup;
use crate::policy::amd::{OVERRIDE, ROCR_VISIBLE_DEVICES};
use crate::sys::dl::LoadedObject;
use crate::sys::got::{self, Got, PointerWrite};
use crate::sys::sync::{Locked, protected};
use crate::sys::text::decimal;

/// Hooks every loaded copy of ROCr, and returns each one's path with the reason if it was left alone.
/// This reads no file, and may be repeated.
pub fn install() -> Vec<(PathBuf, Result<(), String>)> {
    // A Python wheel's copy has a name like libhsa-runtime64-3f2a9c1e.so.1.
    let runtimes = LoadedObject::all_named("hsa-runtime");
    runtimes.iter().map(|runtime| (runtime.path().to_owned(), hook(runtime))).collect()
}

/// Writes all of one runtime's hooks, or none.
fn hook(runtime: &LoadedObject) -> Result<(), String> {
    // The last write to each runtime, which shows whether it is still hooked: the program may unload
    // one, and load it again at the same address.
    static LAST_WRITES: Locked<Vec<PointerWrite>> = Locked::new(Vec::new());
    let still_holds = |write: &PointerWrite| runtime.data_word(write.at) == Some(write.value);
    if LAST_WRITES.with(|writes| writes.iter().any(still_holds)) {
        return Ok(());
    }
    let writes = plan_writes(runtime)?;
    LAST_WRITES.with(|last_writes| {
        // SAFETY: each address is a GOT entry for the function that its hook replaces. It is in
        // `runtime` or in a library that this needs, so it is mapped, and we are never unloaded. The
        // lock keeps our other threads from changing the pages' protection.
        let written = unsafe { got::write_pointers(&writes, false) };
        written.map_err(|error| format!("its GOT cannot be made writable: {error}"))?;
        last_writes.extend(writes.last());
        Ok(())
    })
}

/// Finds the GOT entries to replace. The error says how the library differs from the ROCr we know.
fn plan_writes(runtime: &LoadedObject) -> Result<Vec<PointerWrite>, String> {
    if runtime.own_symbol(c"hsa_init").is_none() {
        return Err("it is not an HSA runtime".into());
    }
    require_string(runtime, ROCR_VISIBLE_DEVICES)?;
    let separate_thunk = separate_thunk(runtime);
    let thunk = separate_thunk.as_ref().unwrap_or(runtime);
    require_string(thunk, "simd_count")?;
    require_string(thunk, OVERRIDE)?;

    let [getenv, fopen] =
        if reads_node_overrides(thunk) { replacements::<true>() } else { replacements::<false>() };
    // The runtime's own `getenv` triggers the plan, so hook it last.
    let mut wanted = vec![(thunk, &fopen), (thunk, &getenv)];
    if separate_thunk.is_some() {
        wanted.push((runtime, &getenv));
    }
    let mut writes = Vec::new();
    for (object, function) in wanted {
        let unfamiliar =
            || format!("it does not import {:?} from the C library", function.names[0]);
        writes.extend(writes_for(object, function).ok_or_else(unfamiliar)?);
    }
    Ok(writes)
}

/// Whether it reads `HSA_OVERRIDE_GFX_VERSION_<n>`.
pub fn has_node_overrides(runtime: &LoadedObject) -> bool {
    reads_node_overrides(separate_thunk(runtime).as_ref().unwrap_or(runtime))
}

fn reads_node_overrides(thunk: &LoadedObject) -> bool {
    thunk.string_containing("HSA_OVERRIDE_GFX_VERSION_%d").is_some()
}

/// Finds libhsakmt, the "thunk" that talks to the kernel. `None` if it is linked into the runtime.
fn separate_thunk(runtime: &LoadedObject) -> Option<LoadedObject> {
    let address = runtime.symbol(c"hsaKmtOpenKFD")?.addr().get();
    if runtime.contains(address) { None } else { LoadedObject::containing(address) }
}

fn require_string(object: &LoadedObject, text: &str) -> Result<(), String> {
    match object.string_containing(text) {
        Some(_) => Ok(()),
        None => Err(format!("it lacks the string {text}, unlike the known runtimes")),
    }
}

/// A function of the C library, and our hook for it.
struct Replacement {
    /// Its names, which are equivalent on a 64-bit system.
    names: &'static [&'static CStr],
    /// Its address, as the dynamic linker has resolved it for us.
    original: usize,
    hook: usize,
}

fn replacements<const PER_NODE: bool>() -> [Replacement; 2] {
    let replacement = |names, original: *const (), hook: *const ()| Replacement {
        names,
        original: original.addr(),
        hook: hook.expose_provenance(),
    };
    [
        replacement(&[c"getenv"], libc::getenv as _, getenv::<PER_NODE> as _),
        replacement(&[c"fopen", c"fopen64"], libc::fopen as _, fopen::<PER_NODE> as _),
    ]
}

/// The writes that hook one function. `None` if the object does not import it, or if someone else
/// has already replaced it.
fn writes_for(object: &LoadedObject, function: &Replacement) -> Option<Vec<PointerWrite>> {
    let got = Got::new(object)?;
    let (mut writes, mut is_imported) = (Vec::new(), false);
    for name in function.names {
        let in_c_library = object.symbol(name).map(|address| address.addr().get());
        for entry in got.entries_for(name.to_bytes())? {
            is_imported = true;
            let value = object.data_word(entry)?;
            // Until its first call, a lazily bound entry leads to a stub in the object itself.
            if value == function.original
                || Some(value) == in_c_library
                || object.has_code_at(value)
            {
                writes.push(PointerWrite { at: entry, value: function.hook });
            } else if value != function.hook {
                return None;
            }
        }
    }
    is_imported.then_some(writes)
}

thread_local! {
    /// The KFD node whose `properties` the runtime opened last on this thread. A runtime without
    /// per-node overrides reads the global one right after that, once for each GPU.
    static LAST_NODE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Answers for ROCr's visibility mask and ISA overrides from the plan.
///
/// # Safety
/// As `getenv`.
unsafe extern "C" fn getenv<const PER_NODE: bool>(name: *const c_char) -> *const c_char {
    // SAFETY: getenv takes only a C string.
    let bytes = unsafe { CStr::from_ptr(name) }.to_bytes();
    match catch_unwind(|| planned_value(bytes, PER_NODE)) {
        Ok(Some(value)) => value.map_or(null(), CStr::as_ptr),
        // SAFETY: this is the very call that the runtime meant to make.
        _ => unsafe { libc::getenv(name) },
    }
}

/// The value to return for an environment variable, as [`startup::StartupPlan::getenv`] does.
fn planned_value(name: &[u8], has_node_overrides: bool) -> Option<Option<&'static CStr>> {
    // The runtime reads this before it looks at any GPU. Planning only here keeps us out of an
    // initialisation that had already begun when we were loaded.
    if name == ROCR_VISIBLE_DEVICES.as_bytes() {
        startup::begin(has_node_overrides);
    }
    let plan = startup::current_plan(has_node_overrides)?;
    if !has_node_overrides && name == OVERRIDE.as_bytes() {
        return LAST_NODE.get().and_then(|node| plan.override_for(node)).or(plan.getenv(name));
    }
    plan.getenv(name)
}

/// Records which KFD node the runtime is reading, and reports a skipped GPU as having no SIMDs.
///
/// The runtime then does not treat the node as a GPU, but still opens its render node. It must: it
/// sets a memory policy on every GPU, Linux refuses that for an unopened one, and then no GPU works.
///
/// # Safety
/// As `fopen`.
unsafe extern "C" fn fopen<const PER_NODE: bool>(
    path: *const c_char,
    mode: *const c_char,
) -> *mut libc::FILE {
    // SAFETY: fopen takes only a C string.
    let name = unsafe { CStr::from_ptr(path) }.to_str().unwrap_or_default();
    if let Some(node) = node_from_path(name) {
        LAST_NODE.set(Some(node));
        if startup::current_plan(PER_NODE).is_some_and(|plan| plan.skips_node(node)) {
            if let Ok(Some(stream)) = catch_unwind(|| protected(|| open_without_simds(name))) {
                return stream;
            }
        }
    }
    // SAFETY: this is the very call that the runtime meant to make.
    unsafe { libc::fopen(path, mode) }
}

fn node_from_path(path: &str) -> Option<u32> {
    let (_, rest) = path.split_once("/topology/nodes/")?;
    decimal(rest.strip_suffix("/properties")?)
}

/// Opens a copy of a node's `properties` in which `simd_count` is 0.
fn open_without_simds(path: &str) -> Option<*mut libc::FILE> {
    let properties = std::fs::read_to_string(path).ok()?;
    let text: String = properties
        .split_inclusive('\n')
        .map(|line| if line.starts_with("simd_count ") { "simd_count 0\n" } else { line })
        .collect();
    // SAFETY: given no buffer, the stream allocates one and frees it in `fclose`. It is used only
    // while it is open, and `text` has the length that we state.
    unsafe {
        // The extra byte is for the NUL that the stream appends.
        let stream = libc::fmemopen(null_mut(), text.len() + 1, c"w+".as_ptr());
        if stream.is_null() {
            return None;
        }
        // A truncated copy would make the runtime fail on this node.
        if libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) != text.len() {
            libc::fclose(stream);
            return None;
        }
        libc::rewind(stream);
        Some(stream)
    }
}
