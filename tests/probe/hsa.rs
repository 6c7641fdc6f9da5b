//! AMD's runtime by itself, as a tool uses it that only counts the GPUs.

use libloading::Library;
use serde_json::{Value, json};

use crate::api::call_at;
use crate::host;

/// Opens the runtime, loads `other` for good if there is one, starts the runtime, shuts it down
/// and closes it. Gives the status of the start and of the shutdown.
pub fn cycle(other: &str) -> Value {
    // SAFETY: the runtime's constructors need nothing of the program.
    let runtime = unsafe { Library::new("libhsa-runtime64.so.1") }.unwrap();
    if !other.is_empty() {
        host::load(other);
    }
    let status_of = |name: &str| {
        // SAFETY: only the address is taken.
        let function = *unsafe { runtime.get::<usize>(name.as_bytes()) }.unwrap();
        call_at!(function, 0) as i32
    };
    json!([status_of("hsa_init"), status_of("hsa_shut_down")])
}
