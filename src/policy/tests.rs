use std::path::Path;

use super::amd::choose_isa;
use super::job::{Allocation, JobLimits};
use super::select::{Candidate, RuntimeIndex, Selection, Verdict, decide};
use crate::config::{ConfigFile, Properties, Rules};
use crate::gpu::Kind;

/// Two cards, an iGPU and a CPU. One runtime lists the three GPUs, in reverse.
fn machine() -> Vec<Properties> {
    let gpu = |kind, address: &str| Properties {
        kind,
        address: address.parse().ok(),
        ..Properties::default()
    };
    vec![
        gpu(Kind::Discrete, "03:00.0"),
        gpu(Kind::Discrete, "c3:00.0"),
        gpu(Kind::Integrated, "15:00.0"),
        Properties { kind: Kind::Cpu, ..Properties::default() },
    ]
}

/// The rules of these files, highest first.
fn rules(files: &[&str]) -> Rules {
    let mut rules = Rules::default();
    for text in files {
        let file = ConfigFile::parse(Path::new("test"), text, &mut Vec::new());
        rules.lost_pin = rules.lost_pin.or(file.lost_pin);
        rules.add_lower(file.top);
    }
    rules
}

fn plan(files: &[&str], lease: Option<&str>, is_users_order: bool) -> Selection {
    let lease = lease.map(|list| rules(&[&format!("only = '{list}'")]).pinned().to_vec());
    let (machine, bound) = (machine(), JobLimits { lease, allocation: None });
    let candidate = |(number, properties)| {
        let slot =
            RuntimeIndex { list: usize::from(number == 3), position: 3 - number, is_users_order };
        Candidate::new(properties, slot, bound.status_of(properties))
    };
    let candidates: Vec<Candidate> = machine.iter().enumerate().map(candidate).collect();
    decide(&candidates, &rules(files))
}

fn visible(files: &[&str]) -> Vec<usize> {
    plan(files, None, false).visible
}

#[test]
fn with_no_rule_all_are_visible_in_the_default_order() {
    assert_eq!(visible(&[]), [0, 1, 2, 3]);
}

#[test]
fn a_pin_gives_its_own_order_and_order_breaks_its_ties() {
    assert_eq!(visible(&["only = 'cpu, dgpu'"]), [3, 0, 1]);
    assert_eq!(visible(&["only = 'cpu, dgpu'\norder = 'c3:00.0'"]), [3, 1, 0]);
    assert!(visible(&["only = []"]).is_empty());
}

#[test]
fn hide_wins_over_a_pin() {
    let plan = plan(&["only = 'gpu'", "hide = 'igpu'"], None, false);
    assert_eq!(plan.visible, [0, 1]);
    assert!(matches!(plan.decisions[2].verdict, Verdict::Hidden(_)));
    assert!(matches!(plan.decisions[3].verdict, Verdict::NotPinned(_)));
}

#[test]
fn show_lifts_only_a_hide_of_its_own_source_or_a_lower_one() {
    assert_eq!(visible(&["show = 'igpu'", "hide = 'gpu'"]), [2, 3]);
    assert_eq!(visible(&["hide = 'gpu'", "show = 'igpu'"]), [3]);
}

#[test]
fn no_rule_widens_a_bound() {
    let within = |text| plan(&[text], Some("c3:00.0, igpu"), false).visible;
    assert_eq!(within("show = 'all'\nonly = 'all'"), [1, 2]);
    assert_eq!(within("only = 'dgpu'"), [1]);
    assert!(within("only = '03:00.0'").is_empty());
}

#[test]
fn a_lost_pin_hides_all_whatever_another_source_says() {
    assert!(visible(&["show = 'all'\nonly = 'all'", "onyl = 'dgpu'"]).is_empty());
}

#[test]
fn a_runtimes_order_stands_if_it_is_asked_for_or_the_users_own() {
    assert_eq!(visible(&["order = 'keep'"]), [2, 1, 0, 3]);
    assert_eq!(plan(&["hide = 'c3:00.0'"], None, true).visible, [2, 0, 3]);
    assert_eq!(plan(&["order = 'cpu'"], None, true).visible, [3, 0, 1, 2]);
    assert_eq!(plan(&["only = 'gpu'"], None, true).visible, [0, 1, 2]);
}

#[test]
fn no_show_or_pin_brings_a_skipped_gpu_back() {
    assert_eq!(visible(&["show = 'all'\nonly = 'all'", "skip-gpus = 'not dgpu'"]), [0, 1, 3]);
}

#[test]
fn a_gpu_gets_the_first_rules_isa_or_else_is_spared_an_override_that_does_not_fit() {
    for (chip, asked, text, chosen) in [
        ("gfx1036", "gfx1100", "", Some("native")),
        ("gfx1101", "gfx1100", "", None),
        ("gfx1010", "gfx1030", "", None),
        ("gfx1036", "gfx1100", "override = 'keep'", None),
        ("gfx1036", "gfx1100", "override = 'gfx1031 as gfx1030'", Some("native")),
        ("gfx1036", "gfx1100", "override = 'gpu as 11.0.0'", None),
        ("gfx1036", "", "override = 'gfx103* as 10.3.0, all as native'", Some("gfx1030")),
        ("gfx1101", "gfx1100", "override = 'all as native'", Some("native")),
        ("gfx1100", "gfx1100", "override = 'all as native'", None),
    ] {
        let gpu = Properties {
            isa: chip.parse().ok(),
            asked_isa: asked.parse().ok(),
            ..Properties::default()
        };
        let target = choose_isa(&gpu, &rules(&[text])).map(|target| target.to_string());
        assert_eq!(target.as_deref(), chosen, "{chip} {asked} {text}");
    }
}

#[test]
fn a_grant_bounds_the_gpus_before_any_rule_and_gives_the_order() {
    let gpus = ["15:00.0", "03:00.0"].map(|address| address.parse().unwrap()).into();
    let allocation = Some(Allocation { gpus, env: Vec::new() });
    let (machine, bound) = (machine(), JobLimits { lease: None, allocation });
    let candidate = |(position, properties)| {
        Candidate::new(
            properties,
            RuntimeIndex { position, ..RuntimeIndex::default() },
            bound.status_of(properties),
        )
    };
    let candidates: Vec<Candidate> = machine.iter().enumerate().map(candidate).collect();
    let visible = |text| decide(&candidates, &rules(&[text])).visible;
    assert_eq!(visible("show = 'all'"), [2, 0, 3]);
    assert_eq!(visible("only = 'gpu'"), [0, 2]);
    assert!(visible("only = 'c3:00.0'").is_empty());
}
