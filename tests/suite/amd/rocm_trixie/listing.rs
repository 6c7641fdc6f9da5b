//! `list` against what programs that are started beside it get.

use crate::amd::{IGPU, XTX};
use crate::bed::*;

/// What `list` says below its table, and what OpenCL and HIP have in the same shell.
#[track_caller]
fn listed_and_seen(bed: &Bed, shell_flags: &str) -> (String, serde_json::Value) {
    let script = r#""$OWN" list >&2; "$PROBE" libOpenCL.so.1 targets; "$PROBE" libOpenCL.so.1 hip"#;
    let mut shell = bed.command("bash");
    shell.env("OWN", built("clsteer")).env("PROBE", built("examples/probe"));
    let output = shell.args([shell_flags, script]).run().expect(0);
    let below = output.stderr.split_once("\n\n").unwrap_or_default().1;
    (below.split_whitespace().collect::<Vec<_>>().join(" "), output.json())
}

#[test]
fn list_says_what_programs_get_until_they_get_its_table() {
    const INCOMPATIBLE: &str = "gfx1100@15";
    let bed = amd(Runtime::Trixie, "raphael-xtx").with_own_system();
    let (said, seen) = listed_and_seen(&bed, "-ec");
    let start = "Programs do not get this yet, as clsteer is not installed: OpenCL and HIP have #1 \
                 (compiled as gfx1100), #0. Run `sudo ";
    assert!(said.starts_with(start), "{said}");
    check!(seen, [[INCOMPATIBLE, XTX], [INCOMPATIBLE, XTX]]);

    bed.clsteer("install").expect(0);
    bed.clsteer("hide integrated").expect(0);
    let (said, _) = listed_and_seen(&bed, "-lec");
    assert!(said.contains("does not renumber") && !said.contains("Log in"), "{said}");

    bed.clsteer("hide --apis all integrated").expect(0);
    let (said, seen) = listed_and_seen(&bed, "-ec");
    let expected = "Programs started from this shell do not get this yet: HIP has #1 (compiled as \
                    gfx1100), #0; Vulkan has #0, #1. Log in again, or run: \
                    eval \"$(clsteer env --login)\"";
    assert_eq!(said, expected);
    check!(seen, [[XTX], [INCOMPATIBLE, XTX]]);

    let (said, seen) = listed_and_seen(&bed, "-lec");
    assert_eq!(said, "");
    check!(seen, [[XTX], [XTX]]);

    std::fs::remove_file(bed.path("system/etc/profile.d/zz-clsteer.sh")).unwrap();
    bed.clsteer("list")
        .expect(0)
        .says(&["as logins are not set up: HIP has #1 (compiled as gfx1100), #0"]);
    let in_run = bed.clsteer("run -- CLSTEER list").expect(0);
    assert!(!in_run.stdout.contains("\n\n"), "{in_run:?}");

    let bed = bed.user_config("").unset("HSA_OVERRIDE_GFX_VERSION");
    let (said, seen) = listed_and_seen(&bed, "-lec");
    assert!(said.starts_with("With no rule, only OpenCL is steered: HIP has #1, #0."), "{said}");
    check!(seen, [[XTX, IGPU], [IGPU, XTX]]);
}
