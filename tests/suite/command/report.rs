use super::list::all_machines;
use crate::bed::*;
use crate::names::each;

#[test]
fn a_report_replays_as_the_machine_and_stages_as_a_test() {
    for machine in all_machines() {
        let bed = bed(&machine);
        let report = bed.clsteer("report --keep-ids").expect(0).quiet().stdout;
        let elsewhere = Machine::default().bed();
        write(&elsewhere.path("report.toml"), &report);
        for command in ["list --json", "doctor --json"] {
            let live = bed.clsteer(command);
            let has_problem = live.stdout.contains("\"severity\": \"problem\"");
            let replayed = elsewhere.clsteer(&format!("{command} --machine report.toml"));
            let [live, replayed] =
                [live, replayed].map(|run| run.expect(has_problem.into()).json());
            assert!(live["version"] == 1 && live == replayed, "{machine}: {live} {replayed}");
        }
        assert_eq!(
            Machine(report.parse().unwrap()).bed().probe("ids details").json(),
            bed.probe("ids details").json(),
            "{machine}"
        );
    }
}

#[test]
fn a_report_has_no_serial_number_or_uuid_and_replays_all_the_same() {
    let mut ids_seen = 0;
    for machine in all_machines() {
        let bed = bed(&machine);
        let report = bed.clsteer("report").expect(0).quiet().stdout;
        let with_ids = bed.clsteer("report --keep-ids").expect(0).stdout;
        for line in with_ids.lines() {
            let Some(("uuid" | "unique_id", id)) = line.split_once(" = ") else { continue };
            assert!(!report.contains(&id[1..9]), "{machine}: {id} is in {report}");
            ids_seen += 1;
        }
        write(&bed.path("report.toml"), &report);
        let [live, replayed] = ["list --json", "list --json --machine report.toml"]
            .map(|line| bed.clsteer(line).expect(0).json());
        for field in ["pci", "name", "visible"] {
            assert_eq!(each(&live["devices"], field), each(&replayed["devices"], field));
        }
    }
    assert!(ids_seen > 10, "{ids_seen}");
}

#[test]
fn a_variable_names_a_gpu_by_the_same_placeholder_as_the_rest_of_the_report() {
    let bed = bed("two-xtx").env("ROCR_VISIBLE_DEVICES", "GPU-3333cccc4444dddd,GPU-1111AA");
    let report = bed.clsteer("report").expect(0).stdout;
    assert!(!report.contains("3333cc") && !report.to_lowercase().contains("1111aa"), "{report}");
    let report: toml::Table = report.parse().unwrap();
    let id = |node: usize| report["kfd"][node]["unique_id"].as_str().unwrap();
    assert_ne!(id(1)[..6], id(2)[..6]);
    let expected = format!("GPU-{},GPU-{}", id(2), id(1)[..6].to_uppercase());
    assert_eq!(report["environment"]["ROCR_VISIBLE_DEVICES"].as_str().unwrap(), expected);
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
