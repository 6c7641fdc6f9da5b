use std::process::Stdio;

use insta::assert_snapshot;
use serde_json::Value;

use super::other_apis::mixed_machine;
use crate::bed::*;
use crate::names::each;

pub fn devices(bed: &Bed, flags: &str) -> Value {
    bed.clsteer(format!("list --json {flags}").trim()).expect(0).json()["devices"].take()
}

pub fn all_machines() -> Vec<String> {
    let files = repository().join("tests/machines").read_dir().unwrap();
    files
        .map(|file| file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned())
        .collect()
}

/// All that `list` prints for a machine file, which does not depend on this system: the file has its
/// own model names, and the rules are flags.
fn screen(machine: Machine, flags: &str) -> String {
    const MODELS: &str = r#"model = [
        { id = "1002:744c", revision = 0xc8, name = "AMD Radeon RX 7900 XTX" },
        { id = "10de:2330", name = "GH100 [H100 SXM5 80GB]" },
    ]"#;
    let Machine(mut file) = machine;
    file.extend(MODELS.parse::<toml::Table>().unwrap());
    let bed = Machine::default().bed();
    write(&bed.path("machine.toml"), file.to_string());
    let Output { code, stdout, stderr } =
        bed.clsteer(format!("list --machine machine.toml {flags}").trim());
    format!("{stdout}{stderr}exit {code}")
}

#[test]
fn the_table_says_what_each_device_is_and_which_rule_decided() {
    assert_snapshot!(screen(Machine::named("xtx-raphael"), "--override keep --hide igpu"));
}

#[test]
fn a_gpu_that_is_compiled_for_an_incompatible_isa_has_a_note() {
    assert_snapshot!(screen(Machine::named("xtx-raphael"), "--override keep"));
}

#[test]
fn a_machine_with_only_hip_or_cuda_is_no_failure() {
    let machine = mixed_machine(true).without("platform");
    assert_snapshot!(screen(machine.clone(), "--hide 41:00.0"));
    let output = machine.bed().config("hide = '41:00.0'").clsteer("list").expect(0);
    output.warns(&["no OpenCL driver is installed"]).says(&["CUDA has #1, #2"]);
}

#[test]
fn an_api_that_is_not_steered_shows_what_it_has() {
    let machine = Machine::named("raphael-xtx").without("environment");
    assert_snapshot!(screen(machine.clone(), "--apis opencl --hide integrated"));
    let bed = machine.bed().config("apis = 'opencl'\nhide = 'integrated'");
    assert!(!bed.clsteer("list").expect(0).stdout.contains("HIP has"));
}

#[test]
fn a_gpu_under_two_drivers_is_in_the_other_apis_once() {
    assert_snapshot!(screen(Machine::named("clover-and-rocm"), ""));
}

#[test]
fn identical_cards_with_no_address_show_their_candidates() {
    assert_snapshot!(screen(Machine::named("impossible-topology"), "--order cpu --hide 01:00.0"));
}

#[test]
fn a_pin_that_matches_nothing_still_shows_what_there_is() {
    assert_snapshot!(screen(Machine::named("two-xtx"), "--only gfx1201"));
}

#[test]
fn games_are_mentioned_only_if_they_would_pick_another_gpu() {
    let machine = Machine::named("xtx-raphael").without("environment").without("platform");
    let machine = machine.set("setup.other_apis", vec!["vulkan"]);
    assert_snapshot!("games_keep_their_card", screen(machine.clone(), "--hide integrated"));
    assert_snapshot!("games_would_differ", screen(machine, "--only integrated"));
}

#[test]
fn json_has_visible_devices_first_and_null_for_what_is_unknown() {
    let bed = bed("impossible-topology").config("order = 'cpu'\nhide = '01:00.0'");
    let list = bed.clsteer("list --json").expect(0).json();
    check!(list["version"], 1);
    let devices = &list["devices"];
    check!(each(devices, "index"), [4, 1, 2, 3, 0]);
    check!(each(devices, "position"), ["0.0", "0.1", "0.2", "0.3", null]);
    check!(each(devices, "visible"), [true, true, true, true, false]);
    check!(each(devices, "kind"), ["cpu", "discrete", "discrete", "discrete", "discrete"]);
    for unknown in ["pci", "uuid", "selector"] {
        assert_eq!(devices[2].get(unknown), Some(&Value::Null));
    }
    check!(devices[2]["pci_candidates"], ["0000:05:00.0", "0000:06:00.0"]);

    let igpu = &self::devices(&kept_bed("xtx-raphael"), "")[1];
    let fields = [
        "name",
        "reported_name",
        "isa",
        "driver",
        "pci",
        "uuid",
        "compute_units",
        "reported_compute_units",
        "selector",
    ];
    check!(
        Value::from_iter(fields.map(|field| igpu[field].clone())),
        [
            "gfx1036",
            "gfx1100",
            "gfx1036",
            "rocm",
            "0000:15:00.0",
            "00000000-1500-0000-0000-000000000000",
            2,
            1,
            "0000:15:00.0"
        ]
    );
}

#[test]
fn list_agrees_with_what_a_program_sees() {
    for machine in all_machines() {
        for config in [
            "",
            "hide = 'duplicate'\norder = 'igpu, cpu'\nnames = '{model} {index}'",
            "order = 'keep'\nskip-drivers = 'intel'",
        ] {
            let bed = bed(&machine).config(config);
            let seen = bed.probe("ids").json();
            let seen =
                seen.as_array().unwrap().iter().enumerate().flat_map(|(platform, labels)| {
                    let names = labels
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|label| label.as_str().unwrap().split('@').next());
                    names.enumerate().map(move |(nth, name)| {
                        serde_json::json!([format!("{platform}.{nth}"), name])
                    })
                });
            let listed = devices(&bed, "");
            let listed =
                listed.as_array().unwrap().iter().filter(|device| device["visible"] == true);
            assert!(
                seen.eq(
                    listed.map(|device| serde_json::json!([device["position"], device["name"]]))
                ),
                "{machine}: {config}"
            );
        }
    }
}

#[test]
fn a_scheduler_and_its_worker_agree_through_the_selector() {
    let with_real = || bed("cpu-before-gpu").with(RealDriver::Pocl3).with(RealDriver::Rusticl);
    let pairs = ["cpu-before-gpu", "clover-and-rocm", "mi300x-partitions", "intel-and-nvidia"].map(
        |name| {
            (
                bed(name),
                Machine::named(name).reversed("platform.0.device").reversed("platform").bed(),
            )
        },
    );
    for (scheduler, worker) in pairs.into_iter().chain([(with_real(), with_real())]) {
        let worker = worker.config("[[rename]]\ndevice = 'all'\nname = '{index}'");
        for device in devices(&scheduler, "").as_array().unwrap() {
            let seen = worker
                .probe_command("devices")
                .env("CLSTEER_ONLY", device["selector"].as_str().unwrap())
                .run()
                .expect(0)
                .json();
            assert_eq!(seen.as_array().unwrap().len(), 1, "{device}");
            assert!(
                seen[0].as_str().unwrap().starts_with(&device["index"].to_string()),
                "{device}"
            );
        }
    }
}

fn list_on_a_terminal(bed: &Bed) -> String {
    let mut python = bed.command("python3");
    python.args(["-c", "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"]);
    python.arg(built("clsteer")).arg("list").run().expect(0).stdout
}

#[test]
fn colour_is_only_for_a_terminal_without_no_color() {
    let bed = kept_bed("xtx-raphael").env("TERM", "xterm");
    assert!(list_on_a_terminal(&bed).contains('\x1b'));
    assert!(!bed.clsteer("list").expect(0).stdout.contains('\x1b'));
    let plain = list_on_a_terminal(&bed.env("NO_COLOR", "1"));
    assert!(plain.contains("gfx1036") && !plain.contains('\x1b'));
}

#[test]
fn the_table_fits_a_terminal_and_is_whole_in_a_pipe() {
    for machine in all_machines() {
        let table = list_on_a_terminal(&bed(&machine).env("NO_COLOR", "1"));
        assert!(table.lines().all(|line| line.chars().count() <= 80), "{table}");
    }
    bed("four-mi210")
        .clsteer("list")
        .expect(0)
        .says(&["AMD Instinct MI210 gfx90a:sramecc+:xnack-"]);
}

#[test]
fn list_says_if_the_loader_ignores_a_driver_that_it_shows() {
    let mut bed = bed("clover-and-rocm");
    let rocm = bed.drivers.remove(1);
    let bed = bed.env("OCL_ICD_FILENAMES", rocm.trim());
    check!(bed.see("platforms"), ["Clover"]);
    bed.clsteer("list").expect(0).warns(&["ignores OCL_ICD_FILENAMES", "libamdocl64.so"]);
}

#[test]
fn with_no_opencl_it_says_so_and_what_to_install() {
    let bed = Machine::default().bed().mode(Mode::Absent);
    bed.clsteer("list").expect(1).says(&["no OpenCL driver is installed", "pocl-opencl-icd"]);
    let listed = bed.clsteer("list --json").expect(1).json();
    check!(listed, {"version": 1, "devices": [], "gpus": [], "grant": null, "waiters": []});
}

#[test]
fn a_driver_that_crashes_hangs_or_chatters_does_not_spoil_the_list() {
    let with = |fault| Machine::named("clover-and-rocm").faulty(0, fault).bed();
    with("aborts-on-load")
        .clsteer("list")
        .expect(0)
        .warns(&["libMesaOpenCL.so.1", "crashes", "SIGABRT"])
        .says(&["gfx1010"]);
    with("hangs")
        .env("CLSTEER_PROBE_TIMEOUT", "3")
        .clsteer("list")
        .expect(0)
        .warns(&["libMesaOpenCL.so.1", "hangs"])
        .says(&["gfx1010"]);
    with("aborts-on-load")
        .clsteer("list --skip-drivers clover")
        .expect(0)
        .quiet()
        .says(&["is skipped by skip-drivers `clover`"]);
    check!(each(&devices(&with("chatters"), ""), "driver"), ["rocm", "clover"]);
}

#[test]
fn a_config_error_gets_the_librarys_message_and_exit_2_and_an_empty_pin_exit_1() {
    let broken = kept_bed("xtx-raphael").config("hid = 'igpu'");
    assert_eq!(
        broken.clsteer("list").expect(2).stderr,
        broken.probe("devices").stderr.replace("warning: ", "")
    );
    kept_bed("xtx-raphael")
        .clsteer("list --hide intergrated")
        .expect(2)
        .warns(&["--hide", "`integrated`"]);
    kept_bed("xtx-raphael")
        .clsteer("list --only gfx1201")
        .expect(1)
        .warns(&["matches no visible device"])
        .says(&["gfx1036"]);
}

#[test]
fn app_chooses_a_block() {
    let bed = kept_bed("xtx-raphael").config("[[app]]\nmatch = 'ff*'\nonly = 'igpu'");
    check!(each(&devices(&bed, "--app ffmpeg"), "position"), ["0.0", null]);
    check!(each(&devices(&bed, ""), "position"), ["0.0", "0.1"]);
}

#[test]
fn a_drivers_text_stays_text() {
    let name = format!("{}\x1b[2J\u{9b}\n", super::HOSTILE);
    let bed = Machine::named("hawaii")
        .set("platform.0.device.0.name", &*name)
        .set("platform.0.name", &*name)
        .bed();
    check!(devices(&bed, "--names keep")[0]["reported_name"], name);
    for line in ["list --names keep", "list --json", "report", "doctor"] {
        let output = bed.clsteer(line).expect(0);
        assert!(!output.stdout.is_empty() && !output.stdout.contains(['\x1b', '\u{9b}']), "{line}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let bed = kept_bed("xtx-raphael");
    let mut child =
        bed.clsteer_line("list").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_pin_on_a_driver_that_the_machine_lacks_fails() {
    let nvidia = || Machine::named("intel-and-nvidia").without("platform.0").without("pci.0").bed();
    for pin in ["gpu driver=rocm", "gpu driver=rocm, 99:00.0", "duplicate"] {
        let bed = nvidia().config(format!("only = '{pin}'"));
        bed.clsteer("list").expect(1).says(&["matches no visible device"]);
    }
    nvidia().config("only = 'gpu driver=nvidia'").clsteer("list").expect(0).quiet();
}

#[test]
fn apu_means_integrated() {
    let bed = kept_bed("xtx-raphael");
    bed.clsteer("hide apu").expect(0).says(&["integrated"]);
    check!(bed.see("devices"), ["gfx1100@03"]);
}

#[test]
fn the_debug_log_traces_a_machine_file() {
    let bed = Machine::default().bed();
    let mut list = bed.clsteer_line("list --machine");
    list.arg(repository().join("tests/machines/impossible-topology.toml"));
    let plain = list.run().expect(0).quiet();
    let logged = list.env("CLSTEER_LOG", "debug").run().expect(0);
    assert_eq!(logged.says(&["clsteer: ", "1 are left by compute units"]).stdout, plain.stdout);
}
