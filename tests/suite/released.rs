//! What earlier releases wrote, or users wrote for them. The files in `tests/released` never change.
//!
//! Those named `-1` are of version 0.1. The others were written by the version in their names, on
//! AMD's runtime over the simulator.

use std::fs;

use serde_json::Value;

use crate::bed::*;
use crate::names::each;

/// A bed whose directory has a copy of each sample.
fn with_samples(bed: Bed) -> Bed {
    let mut cp = bed.bare_command("cp");
    cp.arg("--recursive").arg(repository().join("tests/released/.")).arg(".").run().expect(0);
    bed
}

fn sample(bed: &Bed, name: &str) -> Value {
    serde_json::from_slice(&fs::read(bed.path(name)).unwrap()).unwrap()
}

#[test]
fn a_released_config_and_report_give_every_field_of_the_released_list() {
    let bed = with_samples(Machine::default().bed()).env("CLSTEER_CONFIG", "config-1.toml");
    let listed = bed.clsteer("list --json --machine machine-1.toml").expect(0).json();
    let released = sample(&bed, "list-1.json");
    assert_eq!(listed["version"], released["version"]);
    for field in released["devices"][0].as_object().unwrap().keys() {
        assert_eq!(each(&listed["devices"], field), each(&released["devices"], field), "{field}");
    }
    let for_app = bed.clsteer("list --json --app ffmpeg --machine machine-1.toml").expect(0).json();
    check!(each(&for_app["devices"], "name"), ["for one program", "for one program"]);
    check!(each(&for_app["devices"], "visible"), [true, false]);
}

#[test]
fn a_released_report_gives_the_released_findings() {
    let bed = with_samples(Machine::default().bed());
    let found = bed.clsteer("doctor --json --machine machine-1.toml").expect(1).json();
    let mut released = sample(&bed, "doctor-1.json");
    // The last was a note to install clsteer, which `--fix` does for the problem before it.
    released["findings"].as_array_mut().unwrap().pop();
    assert_eq!(found["version"], released["version"]);
    for field in ["id", "severity"] {
        assert_eq!(each(&found["findings"], field), each(&released["findings"], field));
    }
    assert!(
        found["findings"][0]["cause"].is_string() && found["findings"][0]["fix"][0].is_string()
    );
}

#[test]
fn a_later_releases_config_and_report_give_its_list_and_its_findings() {
    for (version, pin) in [("0.2", "GPU-1111aaaa2222bbbb"), ("0.3", "0000:03:00.0 1002:747e")] {
        let bed = with_samples(Machine::default().bed());
        let bed = bed.env("CLSTEER_CONFIG", format!("config-{version}.toml"));
        let replay =
            |line: &str| bed.clsteer(&format!("{line} --json --machine machine-{version}.toml"));
        let listed = replay("list").expect(0).quiet().json();
        let released = sample(&bed, &format!("list-{version}.json"));
        // A `reason` is free text, and this part of it was reworded.
        let released = released.to_string().replace(
            "spared the override: it gets code for",
            "exempt from the override: compiled as",
        );
        let released: serde_json::Value = serde_json::from_str(&released).unwrap();
        for part in ["devices", "gpus"] {
            for field in released[part][0].as_object().unwrap().keys() {
                assert_eq!(each(&listed[part], field), each(&released[part], field), "{field}");
            }
        }
        let of_app = |app: &str| replay(&format!("list --app {app}")).expect(0).quiet().json();
        check!(each(&of_app("ffmpeg")["devices"], "visible"), [true, true]);
        let reason = &of_app("hashcat")["devices"][0]["reason"];
        assert!(reason.as_str().unwrap().contains(&format!("only `{pin}`")), "{reason}");

        let found = replay("doctor").expect(1).json();
        let released = sample(&bed, &format!("doctor-{version}.json"));
        for field in ["id", "severity"] {
            assert_eq!(each(&found["findings"], field), each(&released["findings"], field));
        }
    }
}

/// The sample is what `install --apis all --exclusive` left, but for the binaries.
#[test]
fn an_installation_of_0_3_is_upgraded_and_removed_whole() {
    for commands in [&["uninstall"][..], &["install", "uninstall"]] {
        let bed = with_samples(Machine::default().bed());
        for command in commands {
            bed.clsteer(&format!("{command} --root installed-0.3")).expect(0).quiet();
        }
        let list = "cd installed-0.3; find . -not -type d | sort; cat etc/zsh/zprofile";
        let left = bed.bare_command("sh").args(["-c", list]).run().expect(0).stdout;
        assert_eq!(left, "./etc/OpenCL/vendors/amdocl64.icd\n./etc/zsh/zprofile\n# zsh\n");
    }
}

/// The sample is what `install --apis all --exclusive` left, but for one link and two binaries.
fn installed_by_0_2() -> Bed {
    let bed = with_samples(Machine::default().bed());
    let path = |inside: &str| bed.path("installed-0.2").join(inside);
    for binary in ["usr/local/bin/clsteer", "usr/local/lib/clsteer/libclsteer.so"] {
        write(&path(binary), "\x7fELF of version 0.2");
    }
    fs::create_dir(path("etc/clsteer/vendors")).unwrap();
    let diverted = "/etc/OpenCL/vendors/amdocl64.icd.clsteer-off";
    std::os::unix::fs::symlink(diverted, path("etc/clsteer/vendors/amdocl64.icd")).unwrap();
    bed
}

#[test]
fn an_installation_of_0_2_is_upgraded_and_removed_whole() {
    for is_upgraded in [false, true] {
        let bed = installed_by_0_2();
        if is_upgraded {
            bed.clsteer("install --root installed-0.2").expect(0).quiet();
            let installed =
                |inside: &str| fs::read(bed.path("installed-0.2").join(inside)).unwrap();
            assert!(installed("usr/local/bin/clsteer") == fs::read(built("clsteer")).unwrap());
            assert!(
                installed("usr/local/lib/clsteer/libclsteer.so")
                    == fs::read(env!("CLSTEER_LIBRARY")).unwrap()
            );
            assert!(!bed.path("installed-0.2/etc/OpenCL/vendors/amdocl64.icd").exists());
            let mut grep = bed.bare_command("grep");
            grep.args(["--recursive", "HSA_TOOLS_LIB", "installed-0.2/etc"]).run().expect(1);
            assert!(bed.path("installed-0.2/etc/profile.d/zz-clsteer.sh").exists());
            assert!(bed.path("installed-0.2/etc/clsteer/config.d/00-install.toml").exists());
        }
        bed.clsteer("uninstall --root installed-0.2").expect(0).quiet();
        let list = "cd installed-0.2; find . -not -type d -or -empty | sort";
        let left = bed.bare_command("sh").args(["-c", list]).run().expect(0).stdout;
        // The system had these directories before.
        let expected = [
            "./etc/OpenCL/vendors/amdocl64.icd",
            "./etc/profile.d",
            "./usr/local/bin",
            "./usr/local/lib",
        ];
        assert_eq!(left.lines().collect::<Vec<_>>(), expected);
    }
}

#[test]
fn the_login_files_of_0_2_stay_if_they_were_edited() {
    let bed = installed_by_0_2();
    let files = ["environment.d/50-clsteer.conf", "profile.d/clsteer.sh"]
        .map(|name| bed.path("installed-0.2/etc").join(name));
    let edited = files.each_ref().map(|file| fs::read_to_string(file).unwrap() + "MINE=1\n");
    files.iter().zip(&edited).for_each(|(file, text)| write(file, text));
    for command in ["install", "uninstall"] {
        bed.clsteer(&format!("{command} --root installed-0.2")).expect(0);
        assert_eq!(files.each_ref().map(|file| fs::read_to_string(file).unwrap()), edited);
    }
}
