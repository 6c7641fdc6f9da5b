//! Order, hiding and pinning, by every route to a device.

use crate::bed::*;

#[test]
fn a_hidden_igpu_appears_by_no_route_and_is_never_put_in_a_context() {
    for (machine, igpu) in [("xtx-raphael", 1), ("raphael-xtx-rocm61", 0)] {
        let machine = Machine::named(machine)
            .set(&format!("platform.0.device.{igpu}.faults_in_context"), true);
        machine.kept_bed().mode(Mode::Absent).probe_command("context:gpu").run().expect(134);
        for mode in INSTALLED.into_iter().chain([Mode::LayerAlone]) {
            let bed = machine.kept_bed().mode(mode).config("hide = ['integrated']");
            check!(bed.see("reachable"), ["gfx1100@03"]);
            for types in ["gpu", "all", "default"] {
                // Each in a new process, as its very first call.
                check!(bed.see(&format!("null-context:{types}")), ["gfx1100@03"]);
                check!(
                    bed.see(&format!("context:{types} ids:{types}")),
                    [[["gfx1100@03"]], [["gfx1100@03"]]]
                );
            }
        }
    }
}

#[test]
fn a_gpu_that_gets_code_which_it_cannot_run_is_hidden_unless_wanted_or_the_last() {
    let (card, igpu) = ("gfx1100@03", "gfx1036@15");
    for (config, expected) in [
        ("", &[card][..]),
        ("order = 'igpu'\nshow = 'dgpu'", &[card]),
        ("show = 'igpu'", &[card, igpu]),
        ("only = 'gpu'", &[card, igpu]),
        ("override = 'keep'", &[card, igpu]),
        ("hide = 'dgpu'", &[igpu]),
    ] {
        let output = bed("xtx-raphael").config(config).probe("devices");
        check!(output.json(), expected);
        let is_warned_of = expected.contains(&igpu) && !config.starts_with("override");
        assert_eq!(output.stderr.contains("cannot run the code"), is_warned_of, "{config}");
    }
    for mode in INSTALLED {
        check!(bed("raphael-xtx-rocm61").mode(mode).see("reachable"), [card]);
    }
    // A CPU does not stand in for the last GPU.
    let beside_cpu = bed("xtx-raphael").with(RealDriver::Pocl3).config("hide = 'dgpu'");
    check!(beside_cpu.probe("devices").json()[0], igpu);
    let listed = bed("xtx-raphael").clsteer("list").expect(0);
    listed.says(&["0000:15:00.0 - rocm", "hidden: its ISA override is incompatible"]);
}

#[test]
fn twins_come_in_pci_order_however_they_are_found() {
    for machine in
        [Machine::named("two-xtx"), Machine::named("two-xtx").reversed("platform.0.device")]
    {
        let seen =
            machine.bed().see("devices null-context:gpu null-ids:default null-context:default");
        check!(
            seen,
            [
                ["gfx1100@03", "gfx1100@c3"],
                ["gfx1100@03", "gfx1100@c3"],
                ["gfx1100@03"],
                ["gfx1100@03"]
            ]
        );
    }
}

#[test]
fn order_moves_devices_forward_and_keep_leaves_them() {
    check!(
        kept_bed("xtx-raphael").config("order = ['igpu']").see("devices null-ids:default"),
        [["gfx1036@15", "gfx1100@03"], ["gfx1036@15"]]
    );
    check!(bed("two-xtx").config("order = 'keep'").see("devices"), ["gfx1100@c3", "gfx1100@03"]);
}

#[test]
fn a_pin_gives_its_own_order_and_hide_wins_over_it() {
    let bed = kept_bed("xtx-raphael").config("only = ['gfx1036', 'gfx1100']\norder = 'dgpu'");
    check!(bed.see("devices"), ["gfx1036@15", "gfx1100@03"]);
    check!(bed.env("CLSTEER_HIDE", "igpu").see("devices"), ["gfx1100@03"]);
}

#[test]
fn an_order_given_to_the_driver_stands_unless_we_are_given_one() {
    for variable in ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"] {
        let bed = bed("two-xtx").env(variable, "0,1");
        check!(bed.see("devices"), ["gfx1100@c3", "gfx1100@03"]);
        check!(bed.env("CLSTEER_ONLY", "gpu").see("devices"), ["gfx1100@03", "gfx1100@c3"]);
    }
    check!(
        bed("two-xtx").env("CUDA_VISIBLE_DEVICES", "0,1").see("devices"),
        ["gfx1100@03", "gfx1100@c3"]
    );
    let nvidia =
        bed("intel-and-nvidia").config("names = '{pci}'").env("CUDA_VISIBLE_DEVICES", "1,0");
    check!(nvidia.see("devices"), ["0000:81:00.0", "0000:01:00.0", "0000:00:02.0"]);
}

#[test]
fn a_device_stays_in_its_platform() {
    let bed = bed("intel-and-nvidia").config("names = '{pci}'\nonly = '81:00.0, igpu, 01:00.0'");
    check!(bed.see("ids"), [["0000:81:00.0", "0000:01:00.0"], ["0000:00:02.0"]]);
}

#[test]
fn a_pin_on_nothing_fails_closed() {
    let output =
        kept_bed("xtx-raphael").config("only = 'gfx1201'").probe("reachable ids null-context");
    check!(output.warns(&["config.toml:1", "matches no visible device"]).json(), [[], [-1], -1]);
    check!(kept_bed("xtx-raphael").env("CLSTEER_ONLY", "").see("reachable"), []);
    check!(kept_bed("xtx-raphael").config("only = []").see("reachable"), []);
}

#[test]
fn opengl_gets_no_substitute_for_a_hidden_device() {
    let bed = kept_bed("raphael-xtx-rocm61");
    let answers = |bed: &Bed| {
        bed.see("gl")
            .as_array()
            .unwrap()
            .chunks(2)
            .map(|pair| serde_json::json!(pair))
            .collect::<Vec<_>>()
    };
    assert_eq!(answers(&bed).len(), 3);
    answers(&bed)
        .into_iter()
        .for_each(|pair| check!(pair, [["gfx1036@15"], ["gfx1100@03", "gfx1036@15"]]));
    answers(&bed.config("hide = 'igpu'"))
        .into_iter()
        .for_each(|pair| check!(pair, [[], ["gfx1100@03"]]));
}

#[test]
fn peers_are_visible_devices_in_order() {
    let bed = bed("impossible-topology").config("hide = 'gfx600'\norder = 'cpu'");
    check!(bed.see("peers")[1], ["AMD Ryzen 5 1600 Six-Core Processor", "Ellesmere@09"]);
    check!(kept_bed("xtx-raphael").config("hide = 'igpu'").see("peers"), [[]]);
}

#[test]
fn a_custom_device_is_neither_in_all_nor_the_default_and_can_be_hidden() {
    let bed = Machine::named("two-xtx")
        .set("platform.0.device.0.type", "custom")
        .bed()
        .config("order = 'not gpu'");
    check!(
        bed.see("ids ids:default ids:custom"),
        [[["gfx1100@03"]], [["gfx1100@03"]], [["gfx1100@c3"]]]
    );
    check!(bed.config("only = 'gpu'").see("ids:custom"), [-1]);
}

#[test]
fn hooked_calls_keep_the_rules_for_sizes_nulls_and_errors() {
    // The ids give status, count and entries written; 7 is a count that was left alone.
    check!(kept_bed("raphael-xtx-rocm61").see("edges"), {
        "ids": {
            "no room": [-30, 7, 0], "nothing": [-30, 7, 0], "short": [0, 2, 1], "long": [0, 7, 3],
            "room but no list": [-30, 7, 0], "absent type": [-1, 0, 0], "bad type": [-1, 0, 0],
        },
        "name": {
            "size": [0, 8, ".........."], "short": [-30, 8, ".........."], "exact": [0, 8, "gfx1036\0.."],
            "neither": 0, "unknown": -30,
        },
        "context": {
            "good": [0, true, true], "absent type": [-1, false, false],
            "bad type": [-1, false, false], "data alone": [0, true, true],
        },
        "platforms": [-30, -30],
    });
}
