//! HIP after a login, with no wrapper and no flag.

use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(hip_obeys_a_stored_rule_after_a_login);

/// The desktop after `install`, as a user finds it.
pub fn installed(runtime: Runtime) -> Bed {
    with_clsteer(desktop(runtime))
}

fn with_clsteer(bed: Bed) -> Bed {
    let bed = bed.with_own_system();
    bed.clsteer("install").expect(0).quiet();
    bed.for_ordinary_user().env("PROBE", built("examples/probe"))
}

fn hip_obeys_a_stored_rule_after_a_login(runtime: Runtime) {
    // OpenCL follows a loosened rule at once, although the login's list is still there.
    let script = r#"
        test "$(id -u)" = 1000
        hip() { "$PROBE" libOpenCL.so.1 hip; }
        hip
        clsteer reset >&2
        "$PROBE" libOpenCL.so.1 devices
        eval "$(clsteer env --login)"
        hip
    "#;
    let bed = with_clsteer(amd(runtime, "xtx-raphael").unset("HSA_OVERRIDE_GFX_VERSION"));
    bed.clsteer("hide integrated").expect(0).quiet().says(&["applies from your next login"]);
    check!(
        bed.command("bash").args(["-lec", script]).run().expect(0).json(),
        [[XTX], [XTX, IGPU], [XTX, IGPU]]
    );

    let bed = bed.user_config("only = 'discrete'\noverride = 'gfx1100 as gfx1101'");
    let hip = bed.command("bash").args(["-lec", "\"$PROBE\" libOpenCL.so.1 hip"]).run();
    check!(hip.expect(0).json(), ["gfx1101@03"]);
}
