//! The Vulkan layer, under the real loader and beside Mesa's layer.

mod launching;
mod lists;
mod programs;
mod reach;

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::bed::*;

/// Three twins and an iGPU, as `tests/hosts/vulkan_driver.c` lists them.
const GPUS: &str = "164e@e3,744c@c3,744c@43,744c@63";
/// The loader's order, which Mesa's layer keeps.
const ALL: &str = "43 63 c3 e3";
const LOG_IN: &str = r#"eval "$(clsteer env --login)";"#;

fn machine() -> Machine {
    let mut machine = Machine::named("four-mi210");
    for bus in ["43", "63", "c3"] {
        machine = machine.with_chip(bus, "1002:744c", 110000);
    }
    machine.with_chip("e3", "1002:164e", 100306)
}

pub fn program() -> PathBuf {
    compiled("vulkan_program.c", "vulkan-program", &["-lvulkan"])
}

fn with_drivers(bed: Bed, libraries: &[PathBuf]) -> Bed {
    let register = |(nth, library): (usize, &PathBuf)| {
        let path = bed.path(&format!("driver-{nth}.json"));
        write(&path, driver_manifest(library));
        path
    };
    let files = std::env::join_paths(libraries.iter().enumerate().map(register)).unwrap();
    // Scripts find the command and the test programs here.
    let path = format!("{}:/usr/bin", program().with_file_name("").display());
    bed.env("VK_DRIVER_FILES", files).env("PATH", path).env("CLSTEER_LOCKS", "locks")
}

/// The text of a driver's manifest.
pub fn driver_manifest(library: &Path) -> String {
    let driver = json!({"library_path": library, "api_version": "1.3.0"});
    json!({"file_format_version": "1.0.0", "ICD": driver}).to_string()
}

pub fn fake_vulkan_driver() -> PathBuf {
    compiled("vulkan_driver.c", "vulkan-fake.so", &["-shared"])
}

fn with_fake_gpus(bed: Bed, gpus: &str) -> Bed {
    with_drivers(bed, &[fake_vulkan_driver()]).env("FAKE_GPUS", gpus)
}

/// Under this system's loader.
fn four_gpus() -> Bed {
    with_fake_gpus(machine().bed(), GPUS)
}

/// Under this system's loader, and under Debian 13's.
fn under_each_loader(gpus: &str) -> [Bed; 2] {
    [machine().bed(), machine().on(Runtime::Trixie)].map(|bed| with_fake_gpus(bed, gpus))
}

/// Registers the layer for the bed's user, as `install` does for a system.
fn with_manifest(bed: Bed, library: &Path) -> Bed {
    let text = std::fs::read_to_string(repository().join("icd/clsteer.json")).unwrap();
    let path = bed.path("home/.config/vulkan/implicit_layer.d/clsteer.json");
    write(&path, text.replace("/usr/local/lib/libclsteer.so", library.to_str().unwrap()));
    bed
}

fn shell(bed: &Bed, script: &str) -> Output {
    bed.command("sh").env_remove("CLSTEER_VENDORS").args(["-ec", script]).run()
}

/// The lines that a script prints, joined by bars. It must succeed, and warn of nothing.
#[track_caller]
fn seen(bed: &Bed, script: &str) -> String {
    shell(bed, script).expect(0).quiet().stdout.lines().collect::<Vec<_>>().join(" | ")
}

/// What `tests/hosts/vulkan_program.c` prints under `clsteer run`.
#[track_caller]
fn under(bed: &Bed, flags: &str, steps: &str) -> String {
    seen(bed, &format!("clsteer run {flags} -- vulkan-program {steps}"))
}
