//! What `install` writes for logins. `amd/rocm_trixie/logins.rs` has the shells that read it.

use std::fs;

use super::install::{assert_tree, tree};
use crate::bed::*;

const ZPROFILE: &str = "root/etc/zsh/zprofile";
const FILES: [&str; 3] = [
    "root/etc/profile.d/zz-clsteer.sh",
    "root/etc/fish/conf.d/zz-clsteer.fish",
    "root/etc/systemd/user-environment-generators/90-clsteer",
];

fn with_zprofile(text: impl AsRef<[u8]>) -> Bed {
    let bed = Machine::default().bed();
    write(&bed.path(ZPROFILE), text);
    bed
}

fn read(bed: &Bed, path: &str) -> String {
    fs::read_to_string(bed.path(path)).unwrap()
}

#[test]
fn apis_without_hip_and_cuda_leave_logins_out_until_a_plain_install() {
    let bed = with_zprofile("# Theirs.\n");
    let before = tree(&bed.path("root"));
    for (flags, has_logins) in [
        (" --apis opencl", false),
        (" --unattended", false),
        ("", true),
        (" --unattended", true),
        (" --apis opencl", false),
        (" --apis cuda", true),
    ] {
        bed.clsteer(&format!("install --root root{flags}")).expect(0).quiet();
        assert_eq!(FILES.map(|file| bed.path(file).exists()), [has_logins; 3], "{flags}");
        assert_eq!(read(&bed, ZPROFILE).matches("added by").count(), usize::from(has_logins));
        let default =
            std::fs::read_to_string(bed.path("root/etc/clsteer/config.d/00-install.toml"));
        assert_eq!(default.is_ok_and(|text| text.ends_with("apis = [\"opencl\"]\n")), !has_logins);
    }
    bed.clsteer("uninstall --root root").expect(0).quiet();
    assert_tree(&bed, "root", &before);
}

#[test]
fn zshs_profile_gets_one_line_and_is_restored_byte_for_byte() {
    for theirs in [&b""[..], b"no end", b"caf\xe9\r\n\n"] {
        let bed = with_zprofile(theirs);
        set_mode(&bed.path(ZPROFILE), 0o664);
        let before = tree(&bed.path("root"));
        bed.clsteer("install --root root --verbose").expect(0).says(&["add a line to"]);
        assert!(fs::read(bed.path(ZPROFILE)).unwrap().starts_with(&[theirs, b"\n[ "].concat()));
        bed.clsteer("uninstall --root root").expect(0).quiet();
        assert_tree(&bed, "root", &before);
    }
}

#[test]
fn later_edits_of_zshs_profile_stay_and_a_lost_record_loses_no_login_file() {
    let bed = with_zprofile("first");
    bed.clsteer("install --root root").expect(0);
    write(&bed.path(ZPROFILE), read(&bed, ZPROFILE) + "second\n");
    fs::remove_file(bed.path("root/etc/clsteer/installation.toml")).unwrap();
    bed.clsteer("uninstall --root root").expect(0);
    assert_eq!(read(&bed, ZPROFILE), "first\nsecond\n");
    assert_eq!(FILES.map(|file| bed.path(file).exists()), [false; 3]);
}

#[test]
fn zshs_profile_is_left_alone_if_it_needs_no_line_or_is_a_link() {
    let plan = |bed: &Bed| bed.clsteer("install --root root --dry-run").expect(0);
    for theirs in ["emulate sh -c 'source /etc/profile'", "# . /etc/profile.d/zz-clsteer.sh"] {
        assert!(!plan(&with_zprofile(theirs)).quiet().stdout.contains("zprofile"));
    }
    let bed = with_zprofile("");
    fs::rename(bed.path(ZPROFILE), bed.path("root/etc/zsh/managed")).unwrap();
    assert!(!plan(&bed).quiet().stdout.contains("zprofile"));
    std::os::unix::fs::symlink("managed", bed.path(ZPROFILE)).unwrap();
    assert!(!plan(&bed).warns(&["zprofile is a link"]).stdout.contains("zprofile"));
}

#[test]
fn x11_sessions_get_the_script_where_their_directory_exists() {
    let scripts =
        ["root/etc/X11/Xsession.d/90clsteer", "root/etc/X11/xinit/xinitrc.d/90-clsteer.sh"];
    for script in scripts {
        let bed = with_zprofile("");
        fs::create_dir_all(bed.path(script).parent().unwrap()).unwrap();
        let before = tree(&bed.path("root"));
        for (flags, has_logins) in [("", true), (" --apis opencl", false), ("", true)] {
            bed.clsteer(&format!("install --root root{flags}")).expect(0).quiet();
            let expected = scripts.map(|any| has_logins && any == script);
            assert_eq!(scripts.map(|any| bed.path(any).exists()), expected, "{flags}");
        }
        assert_eq!(read(&bed, script), read(&bed, FILES[0]));
        bed.clsteer("uninstall --root root").expect(0).quiet();
        assert_tree(&bed, "root", &before);

        bed.clsteer("install --root root").expect(0);
        fs::remove_file(bed.path("root/etc/clsteer/installation.toml")).unwrap();
        bed.clsteer("uninstall --root root").expect(0);
        assert!(!bed.path(script).exists());
    }
}
