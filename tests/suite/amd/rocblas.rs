//! `doctor` finds the ISA that rocBLAS has code for, and HIP gets the card among GPUs whose ISAs do
//! not go together.

use super::desktops::*;
use crate::bed::*;

for_each_runtime!(
    a_card_that_rocblas_lacks_gets_a_compatible_isa_until_that_is_needless,
    each_copy_is_found_and_one_without_compatible_code_is_named,
    hip_gets_the_card_under_an_override_that_suits_only_the_igpu,
    an_igpu_behind_the_card_is_hidden_where_it_fails_the_cards_launches,
    an_override_that_names_the_cards_own_isa_is_to_be_removed,
);

const FIX: &str = "sudo clsteer doctor --fix --yes";

fn a_card_that_rocblas_lacks_gets_a_compatible_isa_until_that_is_needless(runtime: Runtime) {
    let bed = desktop_of(&[RX_6700, RAPHAEL], runtime, "export ROCM_PATH=/usr/local/rocm", "");
    let copies = ["system/usr/local/rocm/lib", "system/usr/local/lib/ollama/rocm_v7"];
    copies.iter().for_each(|directory| bed.add_rocblas(directory));
    let said = ["as a gfx1031", "/usr/local/rocm/lib/rocblas", "clsteer override gfx1031 gfx1030"];
    bed.in_old_session("clsteer doctor").expect(1).says(&said);
    let replay = "clsteer report >report; clsteer doctor --machine report";
    bed.in_old_session(replay).expect(1).says(&said);

    let said = ["+ override = [\"gfx1031 as gfx1030\"]", "Only a new login is still needed"];
    bed.in_old_session(FIX).expect(0).says(&said);
    check!(bed.after_login("probe hip").json()[0], "gfx1030@15");
    assert_eq!(bed.after_login("echo $HSA_OVERRIDE_GFX_VERSION").stdout, "10.3.0\n");
    let healthy = bed.after_login("clsteer doctor").expect(0).stdout;
    assert!(!healthy.contains("rocBLAS"), "{healthy}");

    for directory in copies {
        write(&bed.path(directory).join("rocblas/library/TensileLibrary_lazy_gfx1031.dat"), "");
    }
    bed.after_login("clsteer doctor").expect(0).says(&["override gfx1031 native"]);
    bed.after_login("sudo clsteer override gfx1031 native").expect(0);
    check!(bed.after_login("probe hip").json()[0], "gfx1031@15");
}

fn each_copy_is_found_and_one_without_compatible_code_is_named(runtime: Runtime) {
    let bed =
        desktop_of(&[RX_6700], runtime, "", "export VIRTUAL_ENV=~/venv LD_LIBRARY_PATH=~/lib");
    let torch = "home/venv/lib/python3.13/site-packages/torch/lib";
    for directory in [&format!("{torch}/rocblas"), "home/lib/rocblas/4.4.1"] {
        write(&bed.path(directory).join("library/TensileLibrary_lazy_gfx1100.dat"), "");
    }
    write(&bed.path("home/lib/librocblas.so.4"), "");
    let said = [torch, "lib/rocblas/4.4.1/library", "no override helps", "Nothing of clsteer's"];
    bed.in_old_session("clsteer doctor --fix --yes").expect(1).says(&said);
}

fn hip_gets_the_card_under_an_override_that_suits_only_the_igpu(runtime: Runtime) {
    for (chips, card) in [([RAPHAEL, RX_7900], "gfx1100@03"), ([RX_7900, RAPHAEL], "gfx1100@15")] {
        let bed = desktop_of(&chips, runtime, "", "export HSA_OVERRIDE_GFX_VERSION=10.3.0");
        check!(bed.in_old_session("clsteer run -- probe hip").json(), [card]);
        let beside_opencl = bed.in_old_session("clsteer install >&2; probe devices hip").json();
        check!(beside_opencl[1], [card]);
    }
}

fn an_igpu_behind_the_card_is_hidden_where_it_fails_the_cards_launches(runtime: Runtime) {
    let bed = desktop_of(&[RX_7900, RAPHAEL], runtime, "", "");
    let fails = bed.in_old_session("probe launch:15").json() == 98;
    assert_eq!(fails, runtime.version() < (6, 0));
    let fixing = bed.in_old_session(FIX).expect(0);
    assert_eq!(fixing.stdout.contains("error 98"), fails, "{fixing:?}");
    check!(bed.after_login("probe launch:15").json(), 0);
}

fn an_override_that_names_the_cards_own_isa_is_to_be_removed(runtime: Runtime) {
    let bed =
        desktop_of(&[RX_7900, RAPHAEL], runtime, "", "export HSA_OVERRIDE_GFX_VERSION=11.0.0");
    bed.in_old_session("clsteer doctor").expect(1).says(&[
        "clsteer hide integrated",
        "The override does nothing for",
        "Remove HSA_OVERRIDE_GFX_VERSION in",
        ".bashrc:1",
    ]);
}
