//! Which ISA is compatible with which chip: the table against AMD's assembler, and what programs get.

use clsteer::gpu::{Compat, Isa};

use super::execution::{RX_6700_XT, beside_an_rx_6700_xt, goes_wrong};
use super::{XTX, findings};
use crate::bed::*;

for_each_runtime!(
    the_assembler_takes_all_code_that_is_said_to_fit,
    a_card_is_exempt_from_the_code_of_a_newer_apu,
    gfx1013_is_exempt_from_the_override_that_its_relatives_keep,
    a_chip_with_fewer_registers_keeps_the_override_with_a_note,
);

const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

/// Pairs of an ISA and a chip that lacks some of its instructions. They show that the check can fail.
fn known_incompatible(runtime: Runtime) -> Vec<[Isa; 2]> {
    let mut pairs = vec![
        ["gfx906", "gfx900"],
        ["gfx90a", "gfx906"],
        ["gfx940", "gfx90a"],
        ["gfx950", "gfx942"],
    ];
    // ROCm 5's compiler does not yet use the scalar float instructions of these chips.
    if runtime.version() >= (6, 0) {
        pairs.extend([["gfx1150", "gfx1102"], ["gfx1151", "gfx1100"]]);
    }
    pairs.into_iter().map(|pair| pair.map(|name| name.parse().unwrap())).collect()
}

/// The assembler sees only missing instructions. So it can refute compatibility, and never prove it.
fn the_assembler_takes_all_code_that_is_said_to_fit(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    write(&bed.path("kernels.cl"), include_str!("../../hosts/ordinary_kernels.cl"));
    let program = compiled("cross_assembler.c", "cross_assembler", &[]);
    let lines = |arguments: &[String]| -> Vec<String> {
        let output = bed.bare_command(&program).args(arguments).run().expect(0);
        output.stdout.lines().map(String::from).collect()
    };
    // The table starts at gfx9. Generic targets are no chips, and do not parse.
    let known = lines(&[]).into_iter().filter_map(|name| name.parse::<Isa>().ok());
    let known: Vec<Isa> = known.filter(|isa| isa.major >= 9).collect();
    let incompatible = known_incompatible(runtime);
    let pairs = known.iter().flat_map(|&code| known.iter().map(move |&chip| [code, chip]));
    let is_wanted = |pair @ [code, chip]: [Isa; 2]| {
        code != chip && (code.compat_with(chip) != Compat::None || incompatible.contains(&pair))
    };
    let pairs: Vec<[Isa; 2]> = pairs.filter(|&pair| is_wanted(pair)).collect();
    assert!(pairs.len() > 80, "{known:?}");

    let mut arguments = vec!["kernels.cl".to_owned()];
    arguments.extend(pairs.iter().flatten().map(Isa::to_string));
    let verdicts = lines(&arguments);
    assert_eq!(verdicts.len(), pairs.len());
    let disagreements: Vec<_> = (pairs.iter().zip(verdicts))
        .filter(|([code, chip], verdict)| {
            (code.compat_with(*chip) == Compat::None) == (verdict == "accepted")
        })
        .map(|([code, chip], verdict)| format!("{code} on {chip}: {verdict}"))
        .collect();
    assert!(disagreements.is_empty(), "{disagreements:#?}");
}

fn a_card_is_exempt_from_the_code_of_a_newer_apu(runtime: Runtime) {
    const STRIX_HALO: &str = "gfx1151@15";
    let machine = Machine::named("raphael-xtx").with_chip("15", "1002:7fff", 110501);
    let bed = machine.on(runtime).env(OVERRIDE, "11.5.1").executing().mode(Mode::Absent);
    let bed = if runtime.version() >= (6, 3) {
        goes_wrong(&bed, "saxpy:03", XTX);
        bed.clsteer("doctor").expect(1).says(&["is a gfx1100", "compile for gfx1151"]);
        let bed = bed.mode(Mode::First);
        check!(bed.see("targets"), [XTX, STRIX_HALO]);
        bed
    } else {
        // This runtime aborts if any GPU gets gfx1151, so the APU itself needs a rule.
        let bed = bed.mode(Mode::First).config("override = 'gfx1151 as gfx1100'");
        check!(bed.see("targets"), [XTX, "gfx1100@15"]);
        bed
    };
    check!(bed.probe("saxpy saxpy:15").json(), [ALL_RIGHT, ALL_RIGHT]);
    assert_eq!(bed.take_saxpy_gpus(), [XTX, STRIX_HALO]);
}

/// The interpreter cannot show the hang that is reported, so the proof is the code object.
fn gfx1013_is_exempt_from_the_override_that_its_relatives_keep(runtime: Runtime) {
    let bed = beside_an_rx_6700_xt(runtime, "1002:7fff", 100103).executing().mode(Mode::Absent);
    check!(bed.see("targets"), ["gfx1030@15", "gfx1030@03"]);
    check!(findings(&bed, 1), ["incompatible-override"]);

    let bed = bed.mode(Mode::First);
    check!(bed.see("targets"), ["gfx1030@03", "gfx1013:xnack-@15"]);
    bed.clsteer("doctor").expect(1).says(&["makes HIP compile for gfx1030"]);
    check!(bed.probe("saxpy saxpy:15").json(), [ALL_RIGHT, ALL_RIGHT]);
    assert_eq!(bed.take_saxpy_gpus(), [RX_6700_XT, "gfx1013@15"]);
}

fn a_chip_with_fewer_registers_keeps_the_override_with_a_note(runtime: Runtime) {
    let machine = Machine::named("raphael-xtx").with_chip("15", "1002:7fff", 110003);
    let bed = machine.on(runtime).executing();
    check!(bed.see("targets"), [XTX, "gfx1100@15"]);
    check!(findings(&bed, 0), ["borrowed-isa"]);
    let advice = "clsteer run --override 'gfx1103 as gfx1102' -- PROGRAM";
    bed.clsteer("doctor").says(&["fewer registers", advice]);
    let bed = bed.env("CLSTEER_OVERRIDE", "gfx1103 as gfx1102");
    check!(bed.see("targets"), [XTX, "gfx1102@15"]);
    check!(bed.probe("saxpy:15").json(), ALL_RIGHT);
    assert_eq!(bed.take_saxpy_gpus(), ["gfx1103@15"]);
    check!(findings(&bed, 0), []);
}
