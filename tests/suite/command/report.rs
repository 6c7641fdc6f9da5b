use super::list::all_machines;
use crate::bed::*;

#[test]
fn a_report_replays_as_the_machine_and_stages_as_a_test() {
    for machine in all_machines() {
        let bed = bed(&machine);
        let report = bed.clsteer("report").expect(0).quiet().stdout;
        let elsewhere = Machine::default().bed();
        write(&elsewhere.path("report.toml"), &report);
        for command in ["list --json", "doctor --json"] {
            assert_eq!(
                elsewhere.clsteer(&format!("{command} --machine report.toml")).json(),
                bed.clsteer(command).json(),
                "{machine}"
            );
        }
        assert_eq!(
            Machine(report.parse().unwrap()).bed().see("ids details"),
            bed.see("ids details"),
            "{machine}"
        );
    }
}

/// `tests/released` has what each release wrote. Those files must never be changed.
#[test]
fn the_reports_of_every_release_still_open() {
    let bed = Machine::default().bed();
    let report = repository().join("tests/released/machine-1.toml").display().to_string();
    let listed =
        bed.clsteer_command(&["list", "--json", "--machine", &report]).run().expect(0).json();
    check!(crate::names::each(&listed["devices"], "name"), ["gfx1100", "gfx1036"]);
    bed.clsteer_command(&["doctor", "--machine", &report])
        .run()
        .expect(1)
        .says(&["clsteer hide incompatible", "libgone.so"]);
}

#[test]
fn a_report_has_no_user_or_host_name() {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().to_owned();
    let mut bed = Machine::named("xtx-raphael")
        .set("platform.0.library", "jdoe/libamdocl64.so")
        .bed()
        .env("USER", "jdoe");
    let home = bed.path("home").display().to_string();
    bed.drivers.extend([
        format!("{home}/a.so"),
        "/home/other/b.so".into(),
        format!("/net/{host}/c.so"),
    ]);
    let report = bed
        .clsteer("report")
        .expect(0)
        .says(&["version = 1", "~/a.so", "/home/USER/b.so", "/net/HOST/c.so"])
        .stdout;
    assert!(
        !report.contains("jdoe") && !report.contains("/other") && !report.contains(&home),
        "{report}"
    );
}

#[test]
fn a_wrong_machine_file_gets_its_line_and_cause() {
    let bed = Machine::default().bed();
    for (text, cause) in [
        ("version = 2", "version 2"),
        ("[[platform]]", "missing field `version`"),
        ("version = 1\n[[pci]]\naddress = 'x'", "m.toml:3: expected a value like 0000:03:00.0"),
        ("version = 1\n\nx", "m.toml:3"),
    ] {
        write(&bed.path("m.toml"), text);
        bed.clsteer("list --machine m.toml").expect(2).warns(&[cause]);
    }
    bed.clsteer("doctor --machine home").expect(2).warns(&["not a regular file"]);
}
