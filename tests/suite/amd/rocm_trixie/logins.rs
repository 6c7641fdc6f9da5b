//! Real login shells and systemd's generator, on a system where `install` has run.

use std::collections::BTreeSet;
use std::fs;

use crate::amd::logins::installed;
use crate::amd::{IGPU, XTX, desktop};
use crate::bed::*;

const GENERATOR: &str = "/etc/systemd/user-environment-generators/90-clsteer";
/// Each stops at the first error or unset variable, if it can.
const SHELLS: [&[&str]; 4] =
    [&["bash", "-leu"], &["dash", "-le"], &["zsh", "-leu"], &["fish", "-l"]];

#[track_caller]
fn in_login(bed: &Bed, shell: &[&str], script: &str) -> Output {
    bed.command(shell[0]).args(&shell[1..]).args(["-c", script]).run().expect(0).quiet()
}

/// systemd gives a generator no argument, and only its own few variables.
#[track_caller]
fn generated(bed: &Bed) -> String {
    bed.command(GENERATOR).env_remove("HOME").run().expect(0).quiet().stdout
}

fn names(lines: &str) -> BTreeSet<String> {
    lines.lines().filter_map(|line| Some(line.split_once('=')?.0.to_owned())).collect()
}

/// The user is in the password file, as a generator needs that to find the user's rules.
fn with_account(bed: Bed) -> Bed {
    let passwd = bed.path("system/etc/passwd");
    let account = format!("user:x:1000:1000::{}:/bin/sh\n", bed.path("home").display());
    write(&passwd, fs::read_to_string(&passwd).unwrap() + &account);
    bed
}

#[test]
fn each_shell_and_the_generator_give_hip_only_the_card() {
    let bed = with_account(installed(Runtime::Trixie));
    let before = SHELLS.map(|shell| names(&in_login(&bed, shell, "env").stdout));
    assert_eq!(generated(&bed), "");

    bed.clsteer("hide --apis all integrated").expect(0);
    let ours =
        ["CLSTEER_EXPORTED", "CLSTEER_VULKAN", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
    for (shell, before) in SHELLS.into_iter().zip(before) {
        let after = names(&in_login(&bed, shell, "env").stdout);
        assert_eq!(Vec::from_iter(&after - &before), ours, "{shell:?}");
        check!(in_login(&bed, shell, "exec \"$PROBE\" libOpenCL.so.1 hip").json(), [XTX]);
    }
    assert_eq!(Vec::from_iter(names(&generated(&bed))), ours);

    // A later generator gets what systemd has made of our lines.
    let later = bed.path("system").join(&GENERATOR[1..]).with_file_name("99-later");
    let script = "\"$PROBE\" libOpenCL.so.1 hip; /usr/local/bin/clsteer reset >&2; /usr/local/bin/clsteer env --login >undone";
    write(&later, format!("#!/bin/sh\ncd \"$KFD_SIM_ROOT\"; {{ {script}; }} >seen"));
    set_mode(&later, 0o755);
    // This runs them with the manager's own code, and needs no cgroup.
    let mut systemd = bed.command("systemd-analyze");
    systemd
        .args(["--user", "--man=no", "verify", "default.target"])
        .env("XDG_RUNTIME_DIR", "/tmp")
        .run()
        .expect(0);
    let read = |name| fs::read_to_string(bed.path(name)).unwrap();
    assert!(read("seen").contains(XTX) && !read("seen").contains(IGPU), "{}", read("seen"));
    assert_eq!(read("undone"), ours.map(|name| format!("unset {name}\n")).concat());
}

#[test]
fn no_trouble_of_ours_fails_a_login_or_shows_in_it() {
    let bed = with_account(installed(Runtime::Trixie)).user_config("only = [\n");
    let logins_are_untouched = |trouble: &str| {
        for shell in SHELLS {
            let variables = in_login(&bed, shell, "env").says(&["PATH="]).stdout;
            assert!(!variables.contains("VISIBLE_DEVICES"), "{trouble}, {shell:?}: {variables}");
        }
        assert!(!generated(&bed).contains("VISIBLE_DEVICES"), "{trouble}");
    };
    logins_are_untouched("a broken config");

    write(&bed.user_config_path(), "hide = 'integrated'");
    write(&bed.path("system/etc/profile.d/site.sh"), "readonly HIP_VISIBLE_DEVICES");
    for shell in &SHELLS[..2] {
        in_login(&bed, shell, "echo in").says(&["in"]);
    }

    let command = bed.path("system/usr/local/bin/clsteer");
    for end in ["echo no >&2; exit 1", "kill -KILL $$"] {
        write(&command, format!("#!/bin/sh\necho export ROCR_VISIBLE_DEVICES=; {end}"));
        logins_are_untouched(end);
    }
    fs::remove_file(command).unwrap();
    logins_are_untouched("no command");
}

#[test]
fn doctor_says_whether_hip_obeys_and_fix_sets_logins_up() {
    let bed = desktop(Runtime::Trixie).with_own_system();
    bed.clsteer("install").expect(0);
    fs::remove_file(bed.path("system/etc/profile.d/zz-clsteer.sh")).unwrap();
    bed.clsteer("hide -a --system integrated").expect(0).says(&["install` sets up logins"]);
    bed.clsteer("doctor --fix --yes").expect(0).says(&[
        "OpenCL yes",
        "HIP by `clsteer run`",
        "In HIP, a program still gets",
        "(15:00.0), which the rules hide",
        "write /etc/profile.d/zz-clsteer.sh",
        "Left for you to do: # Log in again",
    ]);
    bed.clsteer("doctor").says(&["HIP by login", "Vulkan compute, by login"]);
    let findings = in_login(&bed, SHELLS[0], "clsteer doctor --json").json();
    check!(findings["findings"], []);
    // This shell still has only the card, whatever a later login will have.
    in_login(&bed, SHELLS[0], "clsteer reset --system; clsteer doctor")
        .says(&["No problem found."]);
}
