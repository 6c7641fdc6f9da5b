//! Every loader against every driver: dropped in, in both file orders, and exclusive.

use crate::bed::*;

fn real_driver(loader: Loader, driver: RealDriver) {
    let bare = real(driver).under(loader, Mode::Absent).see("platforms devices");
    let (platform, devices) = (&bare[0][0], bare[1].as_array().unwrap());
    let is_pocl = matches!(driver, RealDriver::Pocl3 | RealDriver::Pocl7);
    assert_eq!(devices.len(), if is_pocl { 2 } else { 1 }, "{bare}");
    // The last, so that with two the pin must differ from what the driver would do.
    let last = format!("name=\"{}\"", devices.last().unwrap().as_str().unwrap());

    for mode in INSTALLED {
        let bed = real(driver).under(loader, mode);
        let seen = bed.see("platforms devices");
        assert_eq!(seen[1], bare[1], "{mode:?}");
        check_platforms(&seen[0], platform.as_str().unwrap(), loader, mode);

        let bed =
            bed.config(format!("only = '{last}'\n[[rename]]\ndevice = '{last}'\nname = 'pinned'"));
        check!(bed.see("null-context:default reachable"), [["pinned"], ["pinned"]]);
        check!(bed.see("compute"), ["pinned", true]);
        check!(bed.config("hide = 'all'").see("reachable"), []);
    }
}

fn check_platforms(seen: &serde_json::Value, platform: &str, loader: Loader, mode: Mode) {
    if loader == Loader::OclIcd22 && mode == Mode::First {
        check!(*seen, [platform, "clsteer (no devices)"]);
    } else {
        check!(*seen, [platform]);
    }
}

fn pocl_3(loader: Loader) {
    real_driver(loader, RealDriver::Pocl3);
}

fn rusticl(loader: Loader) {
    real_driver(loader, RealDriver::Rusticl);
}

fn clover(loader: Loader) {
    real_driver(loader, RealDriver::Clover);
}

fn fake_amd(loader: Loader) {
    for mode in INSTALLED {
        let bed = kept_bed("raphael-xtx-rocm61").under(loader, mode);
        check_platforms(&bed.see("platforms"), AMD, loader, mode);
        check!(
            bed.see("devices vendor-function:clFakeAMD"),
            [["gfx1100@03", "gfx1036@15"], "libamdocl64.so"]
        );
        check!(bed.config("hide = 'integrated'").see("reachable"), ["gfx1100@03"]);
    }
}

for_each_loader!(pocl_3, rusticl, clover, fake_amd);

/// The driver is conda-forge's, so each of these needs it.
mod pocl_7 {
    use crate::bed::{Loader, RealDriver};

    macro_rules! under {
        ($($name:ident: $loader:ident),*) => {$(
            #[test]
            #[ignore = "needs conda-forge"]
            fn $name() {
                super::real_driver(Loader::$loader, RealDriver::Pocl7);
            }
        )*};
    }
    under!(debian: Debian, wheel: Wheel, ocl_icd_2_2: OclIcd22, ocl_icd_2_3_4: OclIcd234, nvidia: Nvidia);
}
