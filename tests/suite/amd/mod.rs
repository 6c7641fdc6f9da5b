//! AMD's real runtime over the simulated kernel. Each start of it costs a few tenths of a second,
//! so these tests put many steps into one process.

mod bare;
mod binaries;
mod command;
mod compatibility;
mod container_flags;
mod desktops;
mod differential;
mod doctor;
mod doctors_apis;
mod doctors_promise;
mod execution;
mod false_names;
mod got;
mod hip;
mod hip_trap;
mod hip_variables;
mod identity;
mod incompatible_gpus;
mod logins;
mod logins_variables;
mod native_isa;
mod never_worse;
mod restarts;
mod rocblas;
mod rocm_trixie;
mod skipped_gpus;
mod steering;
mod stub;
mod workers;

use std::process::Command;

use crate::bed::*;
use crate::names::each;

const IGPU: &str = "gfx1036@15";
const XTX: &str = "gfx1100@03";

/// The ids of `doctor`'s findings, and `code` as those alone would give it. Most beds have no
/// logins, so what they lack for HIP is left out, as is the fault of Debian unstable's compiler.
#[track_caller]
fn findings(bed: &Bed, code: i32) -> serde_json::Value {
    let output = bed.clsteer("doctor --json");
    let mut all = output.json()["findings"].as_array().unwrap().clone();
    let has_problem =
        |all: &[serde_json::Value]| all.iter().any(|found| found["severity"] == "problem");
    assert_eq!(output.code, i32::from(has_problem(&all)));
    all.retain(|found| {
        let is_sids =
            found["cause"].as_str().unwrap().contains("undeclared identifier 'write_imagef'");
        !is_sids
            && ["apis-disagree", "igpu-first", "mixed-isas"].iter().all(|id| found["id"] != *id)
    });
    assert_eq!(code, i32::from(has_problem(&all)), "{}", output.stdout);
    each(&all.into(), "id")
}

/// The lines of all that `doctor --fix` says it would change.
fn planned_changes(output: &Output) -> Vec<&str> {
    let plans = output.stdout.split("clsteer would:\n").skip(1);
    plans.flat_map(|plan| plan.lines().take_while(|line| line.starts_with("  "))).collect()
}

/// The iGPU is found before the card. No override is set, so both have their true names.
fn desktop(runtime: Runtime) -> Bed {
    amd(runtime, "raphael-xtx").unset("HSA_OVERRIDE_GFX_VERSION")
}

impl Bed {
    /// The script may call `clsteer`, and `probe` with its steps. `$PROBE` is that program, and
    /// `log_in` takes in what a login would.
    fn shell(&self, script: &str) -> Command {
        let functions = r#"
            clsteer() { "$OWN" "$@"; }
            probe() { "$PROBE" libOpenCL.so.1 "$@"; }
            log_in() { lines=$(clsteer env --login); eval "$lines"; }
        "#;
        let mut shell = self.command("sh");
        shell.env("OWN", built("clsteer")).env("PROBE", built("examples/probe"));
        shell.env_remove("CLSTEER_VENDORS").args(["-ec", &format!("{functions}\n{script}")]);
        shell
    }

    #[track_caller]
    fn in_shell(&self, script: &str) -> Output {
        self.shell(script).run().expect(0)
    }
}
