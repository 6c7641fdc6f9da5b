//! AMD's real runtime over the simulated kernel. Each start of it costs a few tenths of a second,
//! so these tests put many steps into one process.

mod bare;
mod command;
mod container_flags;
mod cure;
mod differential;
mod doctor;
mod execution;
mod false_names;
mod fits;
mod hip;
mod hip_trap;
mod hip_variables;
mod identity;
mod import_slots;
mod logins;
mod restarts;
mod rocm_trixie;
mod skipped_gpus;
mod steering;
mod unfit_gpus;

use crate::bed::*;
use crate::names::each;

const IGPU: &str = "gfx1036@15";
const XTX: &str = "gfx1100@03";

/// The ids of `doctor`'s findings, but for the note on HIP's order, which most machines get.
#[track_caller]
fn findings(bed: &Bed, code: i32) -> serde_json::Value {
    let mut ids = each(&bed.clsteer("doctor --json").expect(code).json()["findings"], "id");
    ids.as_array_mut().unwrap().retain(|id| id != "apis-disagree");
    ids
}

/// The iGPU is found before the card. No override is set, so both have their true names.
fn desktop(runtime: Runtime) -> Bed {
    amd(runtime, "raphael-xtx").unset("HSA_OVERRIDE_GFX_VERSION")
}
