//! Seeded property tests. A failure names its seed.

use std::collections::BTreeSet;

use clsteer::config::Selector;
use fastrand::Rng;
use serde_json::Value;

use crate::bed::*;

/// Those whose devices can all be told apart by what the drivers claim.
const MACHINES: [&str; 8] = [
    "xtx-raphael",
    "raphael-xtx-rocm61",
    "mi210-6700xt",
    "two-xtx",
    "mi300x-partitions",
    "cpu-before-gpu",
    "clover-and-rocm",
    "intel-and-nvidia",
];
/// Their twins look alike in any order.
const MACHINES_WITH_TWINS: [&str; 2] = ["impossible-topology", "twins-and-raven2"];

const TERMS: &str = "all gpu cpu accelerator dgpu integrated 03:00.0 pci-0000_c3_00_0 0000:05:00.1 1002:744c gfx1036 \
                     gfx10* GPU-1111 00000000-0300-0000-0000-000000000000 name=radeon vendor=amd vendor=nvidia \
                     driver=rocm driver=lib*Open* cu>=38 max-cu=36 min-memory=12G memory<1.5G overridden incompatible duplicate \
                     renderD128 numa=0";

fn selector(rng: &mut Rng) -> String {
    let terms: Vec<&str> = TERMS.split(' ').collect();
    let count = rng.usize(1..=2);
    let mut term =
        || format!("{}{}", if rng.u8(..4) == 0 { "not " } else { "" }, rng.choice(&terms).unwrap());
    (0..count).map(|_| term()).collect::<Vec<_>>().join(" ")
}

fn machine(seed: u64) -> Machine {
    Machine::named([&MACHINES[..], &MACHINES_WITH_TWINS].concat()[seed as usize % 10])
}

fn shuffled_bed(mut machine: Machine, rng: &mut Rng) -> Bed {
    rng.shuffle(machine.list("platform"));
    for platform in 0..machine.list("platform").len() {
        rng.shuffle(machine.list(&format!("platform.{platform}.device")));
    }
    machine
        .kept_bed()
        .mode(rng.choice([Mode::First, Mode::Last, Mode::Exclusive, Mode::LayerAlone]).unwrap())
}

#[test]
fn any_permutation_of_drivers_files_and_devices_gives_one_view() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let [hide, order, only] = [(); 3].map(|()| selector(&mut rng));
        let config = format!(
            "hide = '{hide}'\norder = '{order}'\nonly = ['{only}', 'all']\nnames = '{{name}} {{cu}}'"
        );
        let views = [(); 3].map(|()| {
            shuffled_bed(machine(seed), &mut rng)
                .config(&config)
                .probe("platforms ids details")
                .json()
        });
        assert!(views[0] == views[1] && views[0] == views[2], "seed {seed}, {config}: {views:#?}");
    }
}

#[test]
fn a_hidden_device_appears_by_no_route() {
    let indices = |labels: Value| -> BTreeSet<String> {
        labels
            .as_array()
            .unwrap()
            .iter()
            .map(|label| label.as_str().unwrap()[..1].to_owned())
            .collect()
    };
    let mut partly_hidden = 0;
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let bed = shuffled_bed(machine(seed), &mut rng)
            .config("[[rename]]\ndevice = 'all'\nname = '{index}'");
        let rule = selector(&mut rng);
        let with = |variable, steps| {
            indices(bed.probe_command(steps).env(variable, &rule).run().expect(0).json())
        };
        let (matching, reachable) =
            (with("CLSTEER_ONLY", "devices"), with("CLSTEER_HIDE", "reachable"));
        assert_eq!(reachable, &indices(bed.see("devices")) - &matching, "seed {seed}: {rule}");
        assert_eq!(with("CLSTEER_ONLY", "reachable"), matching, "seed {seed}: {rule}");
        partly_hidden += usize::from(!matching.is_empty() && !reachable.is_empty());
    }
    assert!(partly_hidden >= 5, "the rules are too blunt to show anything");
}

#[test]
fn a_selector_survives_printing_and_parsing() {
    let odd = ["a", "É", " ", ",", "\"", "'", "=", ">", "*", "not", "\\", "\t", "7", "İ", "."];
    let mut parsed = 0;
    for seed in 0..5000 {
        let mut rng = Rng::with_seed(seed);
        let value: String = (0..rng.usize(1..6)).map(|_| rng.choice(odd).unwrap()).collect();
        let (key, quote) = (
            rng.choice(["name", "vendor", "driver"]).unwrap(),
            rng.choice(["", "'", "\""]).unwrap(),
        );
        let text = format!(
            "{} {key}={quote}{value}{quote} {} memory>{}",
            selector(&mut rng),
            rng.u16(..),
            rng.u64(1 << 20..1 << 45)
        );
        let Ok(selector) = text.parse::<Selector>() else { continue };
        let printed = selector.to_string();
        assert_eq!(
            clsteer::config::selector::split_list(&printed).collect::<Vec<_>>(),
            [&printed],
            "seed {seed}: {text}"
        );
        assert_eq!(printed.parse(), Ok(selector), "seed {seed}: {text}");
        parsed += 1;
    }
    assert!(parsed > 2500);
}
