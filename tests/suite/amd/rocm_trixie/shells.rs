//! A shell that has taken in the lines of `env`, on a system that fails it or changes under it.

use crate::amd::{IGPU, XTX, desktop};
use crate::bed::*;

#[test]
fn it_keeps_its_drivers_through_an_exclusive_install() {
    let script = r#"
        eval "$(clsteer env --hide integrated)"
        clsteer install --exclusive >&2
        probe platforms devices
        eval "$(clsteer env)"
        probe platforms devices
        clsteer run -- "$PROBE" libOpenCL.so.1 platforms devices
        clsteer list --json | grep -q gfx1100
        clsteer uninstall >&2
        probe platforms devices
    "#;
    let seen = desktop(Runtime::Trixie).with_own_system().in_shell(script).json();
    let each_time = [[AMD], [XTX]].repeat(4);
    check!(seen, each_time);
}

#[test]
fn a_misspelt_pin_closes_hip_too() {
    let script = r#"eval "$(clsteer env --only dicsrete)"; probe devices hip"#;
    check!(desktop(Runtime::Trixie).with_own_system().in_shell(script).json(), [[], []]);
}

#[test]
fn with_nowhere_to_put_the_library_only_a_pin_closes_it() {
    // These directories are the sandbox's own.
    let block = "mkdir -p /var/tmp /var/lib; touch /tmp/clsteer-0 /var/tmp/clsteer-0 \
                 /dev/shm/clsteer-0 /var/lib/clsteer";
    let bed = desktop(Runtime::Trixie).with_own_system().env("HOME", "/dev/null");
    let after = |line: &str| {
        let script = format!("{block}; eval \"$({line})\"; probe devices hip");
        bed.in_shell(&script).says(&["cannot extract the library"]).json()
    };
    check!(after("clsteer env --only discrete"), [[], []]);
    check!(after("clsteer env --apis opencl --only discrete"), [[], [IGPU, XTX]]);
    check!(after("clsteer env"), [[IGPU, XTX], [IGPU, XTX]]);
    let for_fish =
        "fish -c '$OWN env --only 0 --format fish | source; $PROBE libOpenCL.so.1 devices hip'";
    check!(bed.in_shell(&format!("{block}; {for_fish}")).json(), [[], []]);
}
