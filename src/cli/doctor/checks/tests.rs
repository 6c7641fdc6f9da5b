//! The checks on small machines that are written by hand.

use std::path::Path;

use crate::config::{ConfigFile, Key, Rules};

use super::*;
use crate::cli::doctor::fix::ConfigEdit;
use crate::cli::doctor::scan::FullScan;

const IGPU: &str = "0000:15:00.0";
const CARD: &str = "0000:03:00.0";

/// The kernel's view of a card and an iGPU, with clsteer and a loader installed.
const DESKTOP: &str = "
version = 1
kfd = [
    { node = 1, address = '0000:03:00.0', id = '1002:744c', gfx_target_version = 110000 },
    { node = 2, address = '0000:15:00.0', id = '1002:164e', gfx_target_version = 100306 },
]
pci = [
    { address = '0000:03:00.0', id = '1002:744c', integrated = false },
    { address = '0000:15:00.0', id = '1002:164e', integrated = true },
]
[setup]
installed = true
installation.logins = true
[setup.loader]
path = 'libOpenCL.so.1'
has_layers = true
is_ocl_icd = true
knows_icd2 = true
stops_at_opencl_3_0 = true
reads_filenames = false
reads_default_platform = true
built_in_vendors = '/etc/OpenCL/vendors'
[[setup.icd]]
file = '/etc/OpenCL/vendors/clsteer.icd'
library = 'libclsteer.so'
state = 'clsteer'
";

/// AMD's OpenCL driver, which shows the first `count` of the card and the iGPU.
fn rocm(count: usize) -> String {
    let mut text = format!(
        "[[setup.icd]]\nlibrary = 'libamdocl64.so'\nresolved = '1'\ndevices = {count}
         [[platform]]\nlibrary = 'libamdocl64.so'\nname = 'AMD Accelerated Parallel Processing'
         version = 'OpenCL 2.1 AMD-APP (3649.0)'\n"
    );
    for (name, place) in &[("gfx1100", "03:00.0"), ("gfx1036", "15:00.0")][..count] {
        text += &format!(
            "[[platform.device]]\nname = '{name}'\ntype = 'gpu'\nvendor_id = 0x1002\ntopology = '{place}'\n"
        );
    }
    text
}

/// A HIP that gives these GPUs, where the rules would give the card and then the iGPU.
fn hip(gpus: &[&str]) -> String {
    let devices = gpus.iter().map(|gpu| format!("{{ is_gpu = true, address = '{gpu}' }}"));
    format!(
        "[[setup.api]]\napi = 'hip'\nlibrary = 'libamdhip64.so'\nplanned = ['{CARD}', '{IGPU}']
         now.device = [{}]\n",
        Vec::from_iter(devices).join(", ")
    )
}

fn env(assignment: &str) -> String {
    format!("[environment]\n{assignment}\n")
}

fn retry(devices: usize, workaround: &str) -> String {
    format!(
        "[[setup.trial]]\nlibrary = 'libamdocl64.so'\ndevices = {devices}\ntweaks = [{{ {workaround} }}]\n"
    )
}

fn desktop(parts: &[String], config: &str) -> Subject {
    subject_of(&(DESKTOP.to_owned() + &parts.concat()), config)
}

/// The subject for the text of a machine file and that of a config file.
fn subject_of(machine: &str, config: &str) -> Subject {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, machine).unwrap();
    let mut rules = Rules::default();
    rules.add_lower(ConfigFile::parse(Path::new("config.toml"), config, &mut Vec::new()).top);
    Subject::new(FullScan::read(file.path()).unwrap(), &rules)
}

fn uninstalled(mut subject: Subject) -> Subject {
    subject.setup.as_mut().unwrap().drivers.installed = false;
    subject
}

fn ids(findings: impl IntoIterator<Item = Finding>) -> Vec<Id> {
    findings.into_iter().map(|finding| finding.id).collect()
}

#[test]
fn a_healthy_desktop_has_no_finding() {
    assert_eq!(ids(run(&desktop(&[rocm(2), hip(&[CARD, IGPU])], ""))), []);
}

#[test]
fn a_missing_card_is_a_problem_and_an_igpu_beside_a_working_card_is_a_note() {
    let severities = |count| {
        let findings = gpus::missing_gpus(&desktop(&[rocm(count)], ""));
        Vec::from_iter(findings.iter().map(|finding| finding.severity))
    };
    assert_eq!(severities(0), [Severity::Problem; 2]);
    assert_eq!(severities(1), [Severity::Note]);
}

#[test]
fn one_cause_explains_the_findings_of_several_checks() {
    let subject = desktop(&[rocm(0), hip(&[]), env("HSA_OVERRIDE_GFX_VERSION = 'gfx1100'")], "");
    assert_eq!(ids(gpus::missing_gpus(&subject)), [Id::GpuWithoutDriver; 2]);
    assert_eq!(ids(gpus::no_device(&subject)), [Id::NoDevice]);
    assert_eq!(ids(apis::other_apis(&subject)), [Id::ApiFails]);

    let findings = run(&subject);
    assert_eq!(findings[0].advice, ["export HSA_OVERRIDE_GFX_VERSION=11.0.0"]);
    assert_eq!(ids(findings), [Id::MalformedOverride]);
}

#[test]
fn a_retry_does_not_repeat_a_variable_that_another_check_names() {
    let with_override = |value| {
        let set = env(&format!("HSA_OVERRIDE_GFX_VERSION = '{value}'"));
        ids(run(&desktop(&[rocm(0), set, retry(2, "unset = 'HSA_OVERRIDE_GFX_VERSION'")], "")))
    };
    assert_eq!(with_override("11.0.9"), [Id::VariableHidesGpus]);
    assert_eq!(with_override("11"), [Id::MalformedOverride]);
}

#[test]
fn a_gpu_that_breaks_the_driver_is_skipped_by_its_address_and_id() {
    let findings = run(&desktop(&[rocm(0), retry(1, &format!("skip = '{IGPU}'"))], ""));
    let edit = ConfigEdit::add(Key::SkipGpus, [format!("{IGPU} 1002:164e")]);
    assert!(findings[0].fix.edit == Some(edit));
    assert_eq!(ids(findings), [Id::GpuBreaksDriver]);
}

#[test]
fn an_api_mask_counts_within_rocrs() {
    let masks = |both| ids(masks::bad_masks(&desktop(&[rocm(0), env(both)], "")));
    assert_eq!(
        masks("ROCR_VISIBLE_DEVICES = '1'\nHIP_VISIBLE_DEVICES = '1'"),
        [Id::ClashingFilters]
    );
    assert_eq!(masks("ROCR_VISIBLE_DEVICES = '1'\nHIP_VISIBLE_DEVICES = '0'"), []);
    assert_eq!(masks("HIP_VISIBLE_DEVICES = '2'"), [Id::VariableHidesGpus]);
}

#[test]
fn a_pin_on_a_card_without_a_driver_is_not_at_fault() {
    let subject = desktop(&[rocm(0)], "only = '03:00.0'");
    assert_eq!(ids(rules::unmatched_rules(&subject)), [Id::RuleMatchesNothing]);
    assert_eq!(ids(run(&subject)), [Id::GpuWithoutDriver; 2]);
}

#[test]
fn a_fix_that_installs_clsteer_replaces_the_finding_that_it_is_not_installed() {
    let findings = run(&uninstalled(desktop(&[rocm(2), hip(&[IGPU, CARD])], "")));
    assert!(findings[0].fix.edit == Some(ConfigEdit::add(Key::Hide, ["integrated"])));
    assert!(findings[0].fix.install.is_some());
    assert_eq!(ids(findings), [Id::IgpuFirst]);
}

#[test]
fn clsteer_is_installed_only_for_rules_that_leave_a_gpu() {
    let installs = |config| {
        let findings = run(&uninstalled(desktop(&[rocm(2)], config)));
        !findings.into_iter().find(|it| it.id == Id::NotInstalled).unwrap().fix.is_empty()
    };
    assert!(installs("hide = 'integrated'"));
    assert!(!installs("hide = 'gpu'"));
    assert!(!installs(""));
}

#[test]
fn a_user_of_hip_alone_gets_one_note_about_opencl() {
    let mut subject = desktop(&[hip(&[CARD, IGPU])], "");
    subject.setup.as_mut().unwrap().drivers.loader = None;
    let findings = run(&subject);
    assert_eq!(findings[0].severity, Severity::Note);
    assert_eq!(findings[0].advice[0], "sudo apt install ocl-icd-libopencl1");
    assert_eq!(ids(findings), [Id::NoDriver]);
}

#[test]
fn a_user_of_vulkan_alone_gets_one_note_about_opencl() {
    let vulkan = hip(&[CARD, IGPU]).replace("'hip'", "'vulkan'");
    let findings = run(&desktop(&[vulkan], ""));
    assert_eq!(findings[0].severity, Severity::Note);
    assert_eq!(ids(findings), [Id::NoDriver]);
}
