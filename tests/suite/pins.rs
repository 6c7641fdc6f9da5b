//! A pin gives the pinned GPU or none, whatever goes wrong around it.

use std::fs;
use std::os::unix::fs::symlink;

use crate::bed::*;

const PINNED: [&str; 1] = ["gfx1100@03"];
const BOTH: [&str; 2] = ["gfx1100@03", "gfx1036@15"];
const APP_PIN: &str = "[[app]]\nmatch = 'probe'\nonly = 'dgpu'";

fn desktop() -> Bed {
    kept_bed("raphael-xtx-rocm61")
}

#[test]
fn a_pin_that_we_could_not_take_in_gives_no_device_and_says_why() {
    for (text, line) in [
        ("onyl = 'dgpu'", 1),
        ("pin = 'dgpu'", 1),
        ("Only-Devices = ['dgpu']", 1),
        ("“only” = 'dgpu'", 1),
        ("'“only”' = 'dgpu'", 1),
        ("\u{200b}only = 'dgpu'", 1),
        ("on\u{200b}ly = 'dgpu'", 1),
        ("only ['dgpu']", 1),
        ("only", 1),
        ("only = 'dgpu'\nONLY = 'gpu'", 1),
        ("clsteer.only = 'dgpu'", 1),
        ("[clsteer]\nonly = 'dgpu'", 2),
        ("[[apps]]\nmatch = 'probe'\nonly = 'dgpu'", 3),
        ("[[rename]]\ndevice = 'gpu'\nname = 'x'\nonly = 'dgpu'", 4),
        ("[[app]]\nmtach = 'probe'\nonly = 'dgpu'", 3),
        ("[[app]]\nmatch = ''\nonly = 'dgpu'", 3),
        ("[[app]]\nmatch = 'probe'\nonyl = 'dgpu'", 3),
    ] {
        let output = desktop().user_config(text).probe("reachable");
        assert_eq!(output.json(), serde_json::json!([]), "{text}");
        output.says(&[&format!("the pin on line {line} is lost, so no device is shown")]);
    }
}

#[test]
fn a_mistake_beside_the_word_only_is_no_lost_pin() {
    for text in [
        "hid = 'cpu'\n# only = 'dgpu'",
        "hid = 'cpu' # only = 'dgpu'",
        "hid = 'cpu'\nhide = 'name=\"only = x\"'",
        "hid = 'cpu'\n[[app]]\nmatch = 'other'\nonly = 'dgpu'",
    ] {
        let output = desktop().user_config(text).probe("devices").warns(&["`hid`"]);
        assert_eq!(output.json(), serde_json::json!(BOTH), "{text}");
    }
}

#[test]
fn match_takes_commas_as_every_list_does() {
    let bed = desktop().config("[[app]]\nmatch = 'ffmpeg, probe'\nonly = 'dgpu'");
    check!(bed.see("devices"), PINNED);
    // A program whose name has a comma is still matched whole.
    let bed = bed.config("[[app]]\nmatch = 'a,b'\nonly = 'dgpu'").env("CLSTEER_APP", "a,b");
    check!(bed.see("devices"), PINNED);
}

#[test]
fn a_programs_pin_holds_without_proc() {
    let bed = desktop().config(APP_PIN);
    let mut sandbox = bed.command("bwrap");
    sandbox.args(["--unshare-user", "--dev-bind", "/", "/", "--tmpfs", "/proc"]);
    sandbox.arg(built("examples/probe")).args([&bed.loader.path(), "devices"]);
    check!(sandbox.run().expect(0).quiet().json(), PINNED);
}

#[test]
fn a_programs_pin_holds_when_it_is_started_through_the_dynamic_linker() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let linker = maps.split_whitespace().find(|word| word.contains("/ld-linux")).unwrap();
    let bed = desktop().config(APP_PIN);
    let mut command = bed.command(linker);
    command.arg(built("examples/probe")).args([&bed.loader.path(), "devices"]);
    check!(command.run().expect(0).quiet().json(), PINNED);
}

#[test]
fn a_programs_pin_holds_after_its_main_thread_has_exited() {
    check!(desktop().config(APP_PIN).see("outlive-main"), PINNED);
}

#[test]
fn an_edit_for_a_program_keeps_the_pin_of_the_block_that_it_shadows() {
    let bed = desktop().user_config("[[app]]\nmatch = 'pro*'\nonly = 'dgpu'\nnames = '{pci}'\n");
    bed.clsteer("hide --app probe cpu").expect(0);
    check!(bed.see("devices"), ["0000:03:00.0@03"]);
}

#[test]
fn a_new_pin_beats_an_earlier_block_with_a_path_glob() {
    let on_path = |bed: Bed| bed.env("PATH", built("examples"));
    for (glob, bed) in [
        ("*/examples/probe", desktop()),
        ("*/examples/probe", on_path(desktop())),
        ("*/examples/*", on_path(desktop())),
    ] {
        let bed = bed.user_config(&format!("[[app]]\nmatch = '{glob}'\norder = 'igpu'\n"));
        bed.clsteer("pin --app probe dgpu").expect(0);
        check!(bed.see("devices"), PINNED);
    }
    let unclear = desktop().user_config("[[app]]\nmatch = '*/examples/*'\norder = 'igpu'\n");
    unclear.clsteer("pin --app probe dgpu").expect(2).says(&["give --app its full path"]);
}

#[test]
fn a_valid_address_is_not_repaired_into_the_pinned_twins() {
    let machine = Machine::named("two-xtx").without("platform.0.device.0").without("kfd");
    let mut machine = machine.set("platform.0.device.0.topology", "03:00.0");
    machine.list("pci").retain(|card| card["address"].as_str() == Some("0000:c3:00.0"));
    check!(machine.bed().see("devices"), PINNED);
    let output = machine.bed().config("only = 'c3:00.0'").probe("reachable");
    check!(output.warns(&["matches no visible device"]).json(), []);
}

fn a_pin_holds_if_the_layer_is_lost(loader: Loader) {
    let machine = Machine::named("raphael-xtx-rocm61").faulty(0, "unsets-layers");
    check!(
        machine.kept_bed().under(loader, Mode::First).config("only = 'dgpu'").see("devices"),
        PINNED
    );
}

for_each_loader!(a_pin_holds_if_the_layer_is_lost);

/// ocl-icd is left out, as it hangs such a child by itself.
#[test]
#[ignore = "needs conda-forge"]
fn a_pin_holds_in_a_child_forked_during_the_first_call() {
    let machine = Machine::named("raphael-xtx-rocm61").faulty(0, "waits-at-start");
    for (loader, mode) in
        INSTALLED.into_iter().flat_map(|mode| [(Loader::Nvidia, mode), (Loader::Later, mode)])
    {
        let bed = machine.kept_bed().under(loader, mode).config("only = 'dgpu'");
        check!(bed.see("fork-during-start"), [PINNED, PINNED]);
    }
}

#[test]
fn a_config_that_cannot_be_reached_gets_a_warning_and_a_finding() {
    for (link, target, cause) in [
        ("config.toml", "gone.toml", "No such file"),
        ("config.toml", "config.toml", "levels of symbolic links"),
        ("", "gone", "No such file"),
    ] {
        let bed = desktop().user_config("").unset("HSA_OVERRIDE_GFX_VERSION");
        let directory = bed.user_config_path().with_file_name("");
        fs::remove_file(bed.user_config_path()).unwrap();
        if link.is_empty() {
            fs::remove_dir(&directory).unwrap();
        }
        symlink(target, directory.join(link).components().as_path()).unwrap();
        bed.probe("devices").warns(&["config.toml: cannot read it", cause]);
        bed.clsteer("doctor --json").expect(1).says(&["broken-config", cause]);
    }

    let bed = desktop().user_config("only = 'dgpu'");
    let mut doctor = bed.unprivileged(&bed.clsteer_line("doctor --json"));
    let directory = bed.user_config_path().with_file_name("");
    set_mode(&directory, 0);
    let output = doctor.run();
    set_mode(&directory, 0o755);
    output.expect(1).says(&["broken-config", "config.toml: cannot read it: Permission denied"]);
}

#[test]
fn without_home_the_users_file_is_found_through_the_password_file() {
    let bed = desktop().user_config("only = 'dgpu'").unset("HOME");
    write(&bed.path("passwd"), format!("user:x:77:77::{}:/bin/sh\n", bed.path("home").display()));
    let mut sandbox = bed.command("bwrap");
    sandbox.args(["--unshare-user", "--uid", "77", "--dev-bind", "/", "/"]);
    sandbox.arg("--ro-bind").arg(bed.path("passwd")).arg("/etc/passwd");
    sandbox.arg(built("examples/probe")).args([&bed.loader.path(), "devices"]);
    check!(sandbox.run().expect(0).quiet().json(), PINNED);
}
