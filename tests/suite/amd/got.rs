//! We write into another library's GOT, in hosts that make that hard.

use std::fs;
use std::process::Command;

use super::native_isa::OVERRIDDEN_IGPU;
use super::{IGPU, XTX};
use crate::bed::*;

for_each_runtime!(
    pages_get_their_protections_back,
    a_refused_mprotect_leaves_the_runtime_as_it_was,
    racing_threads_and_a_forked_child_get_native_isas,
    two_copies_of_clsteer_act_as_one,
    a_renamed_copy_of_the_runtime_is_found,
);

fn pages_get_their_protections_back(runtime: Runtime) {
    let rights = |mode| amd(runtime, "raphael-xtx").mode(mode).see("devices rights:libhsa");
    let (bare, steered) = (rights(Mode::Absent), rights(Mode::First));
    assert!(bare[1]["r--p"].as_u64().unwrap() > 0);
    assert_eq!(steered[1], bare[1]);
}

fn a_refused_mprotect_leaves_the_runtime_as_it_was(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx").config("show = 'all'").env("CLSTEER_LOG", "info");
    let output = bed.probe("refuse-mprotect devices targets").says(&["cannot be made writable"]);
    check!(output.json(), [[XTX, IGPU], [XTX, OVERRIDDEN_IGPU]]);
}

fn racing_threads_and_a_forked_child_get_native_isas(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    check!(bed.see("race targets"), [[[XTX, IGPU]], [XTX, IGPU]]);
    let (driver, ours) = (bed.drivers[0].trim(), bed.library.display());
    check!(bed.see(&format!("load:{driver} load:{ours} fork targets")), [XTX, IGPU]);
}

fn two_copies_of_clsteer_act_as_one(runtime: Runtime) {
    for mode in [Mode::First, Mode::Last] {
        let mut bed = amd(runtime, "raphael-xtx").mode(mode);
        let copy = bed.path("another-copy.so");
        fs::copy(&bed.library, &copy).unwrap();
        bed.drivers.push(format!("{}\n", copy.display()));
        check!(bed.see("targets hip"), [[XTX, IGPU], [XTX]]);
    }
}

/// Loads this build of the runtime first, so that AMD's driver takes it for its own.
pub fn assert_is_hooked(bed: Bed, runtime_library: &std::path::Path) {
    let path = runtime_library.display();
    let output = bed.env("CLSTEER_LOG", "debug").probe(&format!("load:{path} targets hip"));
    let output = output.says(&[&format!("{path}: its GOT is hooked")]);
    check!(output.json(), [[XTX, IGPU], [XTX]]);
}

fn a_renamed_copy_of_the_runtime_is_found(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    let copy = bed.path("libhsa-runtime64-3f2a9c1e.so.1.14.0");
    let script = "cp /usr/lib/*/libhsa-runtime64.so.1 \"$0\"";
    bed.bare_command("sh").args(["-c", script]).arg(&copy).run().expect(0);
    // Wheels are made with patchelf, which moves the symbols' names into a writable segment.
    let mut patchelf = Command::new("patchelf");
    patchelf.args(["--set-rpath", "$ORIGIN/../package.libs"]).arg(&copy).run().expect(0);
    assert_is_hooked(bed, &copy);
}
