//! The system's rules, where a user cannot read them.

use crate::amd::{XTX, desktop, findings};
use crate::bed::*;

const PIN: &str = "only = 'discrete'";

/// Where the pin stands below `/etc/clsteer`, what is closed, and its mode under umask 027.
const CLOSED: [(&str, &str, u32); 4] = [
    ("config.toml", "/etc/clsteer/config.toml", 0o640),
    ("config.d/pin.toml", "/etc/clsteer/config.d/pin.toml", 0o640),
    ("config.d/pin.toml", "/etc/clsteer/config.d", 0o750),
    ("config.toml", "/etc/clsteer", 0o750),
];

fn installed() -> Bed {
    let bed = desktop(Runtime::Trixie).with_own_system();
    bed.clsteer("install").expect(0);
    bed
}

/// The sandbox has one user. So that one gives up root's powers, and the owner's rights are taken
/// from the file for as long as the program runs.
fn without_rights_to(closed: &str, bed: &Bed, program: &str, arguments: &str) -> Output {
    let on_host = bed.path(&format!("system{closed}"));
    let before = on_host.metadata().unwrap().permissions();
    set_mode(&on_host, 0);
    let mut setpriv = bed.command("setpriv");
    setpriv.args(["--securebits=+noroot", "--inh-caps=-all", "--ambient-caps=-all"]);
    let output = setpriv.arg(built(program)).args(arguments.split(' ')).run();
    std::fs::set_permissions(on_host, before).unwrap();
    output
}

#[test]
fn a_user_who_cannot_read_them_gets_no_device_and_the_cause() {
    for (file, closed, _) in CLOSED {
        let bed = installed().with_daemons();
        write(&bed.path(&format!("system/etc/clsteer/{file}")), PIN);
        check!(bed.see("reachable"), [XTX]);
        let cause = [closed, "Permission denied", "no device is shown"];
        let probe = without_rights_to(closed, &bed, "examples/probe", "libOpenCL.so.1 reachable");
        check!(probe.expect(0).says(&cause).json(), []);
        without_rights_to(closed, &bed, "clsteer", "run -- true").expect(2).says(&cause);
        without_rights_to(closed, &bed, "clsteer", "doctor").expect(1).says(&cause);
    }
}

#[test]
fn root_is_told_what_other_users_cannot_read() {
    for (file, closed, mode) in CLOSED {
        let bed = installed();
        write(&bed.path(&format!("system/etc/clsteer/{file}")), PIN);
        set_mode(&bed.path(&format!("system{closed}")), mode);
        let fix = format!("chmod a+rX {closed}");
        bed.clsteer("doctor").expect(1).says(&["other users cannot read it", &fix]);
        bed.clsteer("pin --system 03:00.0").says(&["other users cannot read it", &fix]);
        bed.bare_command("sh").args(["-c", &fix]).run().expect(0);
        check!(findings(&bed, 0), []);
    }
}

#[test]
fn what_we_write_ourselves_is_open_to_all_under_any_umask() {
    let bed = desktop(Runtime::Trixie).with_own_system();
    let script = "umask 077; \"$0\" pin --system discrete; \"$0\" install --apis all";
    bed.command("sh").args(["-ec", script]).arg(built("clsteer")).run().expect(0);
    check!(findings(&bed, 0), []);
}

#[test]
fn a_lease_keeps_to_the_systems_pin_and_hide_whatever_the_users_own_rules() {
    let bed = amd(Runtime::Trixie, "four-mi210").with_own_system().env("CLSTEER_LOCKS", "locks");
    write(&bed.path("own.toml"), "");
    for (rules, cause) in [
        ("only = '63:00.0, e3:00.0'", "the system's pin"),
        ("hide = '43:00.0, c3:00.0 name=MI210, driver=rusticl'", "the system's hide"),
    ] {
        write(&bed.path("system/etc/clsteer/config.toml"), rules);
        for config in ["", "own.toml"] {
            let lease = |count| {
                let line = "--only discrete --show all printenv CLSTEER_LEASE";
                let mut command = bed.clsteer_line(&format!("run --lease={count} {line}"));
                command.env("CLSTEER_CONFIG", config).run()
            };
            assert_eq!(lease(2).expect(0).stdout, "0000:63:00.0,0000:e3:00.0\n");
            lease(3).expect(1).says(&[cause]);
        }
    }
    write(&bed.path("system/etc/clsteer/config.toml"), "only = [");
    bed.env("CLSTEER_CONFIG", "own.toml").clsteer("run --lease true").expect(2);
}

#[test]
fn under_sudo_the_edits_are_for_all_users() {
    const FILE: &str = "/etc/clsteer/config.toml";
    let bed = installed();
    let (users, home) = (bed.path("system/etc/passwd"), bed.path("ada"));
    let ada = format!("ada:x:1234:1234::{}:/bin/sh\n", home.display());
    write(&users, std::fs::read_to_string(&users).unwrap() + &ada);
    let sudo = |line: &str| bed.clsteer_line(line).env("SUDO_USER", "ada").run().expect(0);
    let saved = || std::fs::read_to_string(bed.path(&format!("system{FILE}"))).unwrap();

    for line in ["hide integrated", "pin discrete", "show cpu"] {
        sudo(line).says(&[&format!("Changed {FILE}")]);
    }
    assert_eq!(saved(), "hide = [\"integrated\"]\nonly = [\"discrete\"]\nshow = [\"cpu\"]\n");
    assert!(!bed.user_config_path().exists());
    // Root who has logged in as such has a file of their own.
    bed.clsteer("reset")
        .expect(0)
        .says(&["Nothing to change", "still applies; `sudo clsteer reset"]);

    write(&home.join(".config/clsteer/config.toml"), "only = 'gpu'");
    sudo("reset").says(&[&format!("Changed {FILE}"), "your own only `gpu`", "without sudo"]);
    assert_eq!(saved(), "");

    let mut named = bed.clsteer_line("hide integrated");
    named.env("SUDO_USER", "ada").env("CLSTEER_CONFIG", "config.toml");
    named.run().expect(0).says(&["Changed config.toml"]);
    assert_eq!(saved(), "");
}

#[test]
fn doctor_reads_a_drop_in_no_more_often_for_more_of_them() {
    let bed = installed();
    let readings = [30, 300].map(|count| {
        for nth in 0..count {
            let block = format!("[[app]]\nmatch = 'program{nth}*'\n{PIN}");
            write(&bed.path(&format!("system/etc/clsteer/config.d/{nth}.toml")), block);
        }
        let mut strace = bed.command("strace");
        strace.args(["-ocalls", "-etrace=%file"]).arg(built("clsteer")).arg("doctor").run();
        std::fs::read_to_string(bed.path("calls")).unwrap().matches("config.d/0.toml").count()
    });
    assert!(readings[0] > 0 && readings[0] == readings[1], "{readings:?}");
}
