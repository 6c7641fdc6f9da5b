//! `install` and `uninstall` change only what they wrote.

use std::fs;
use std::os::unix::fs::symlink;

use super::install::{assert_tree, machine_with_prefix, tree};
use crate::bed::*;

const INSTALL: &str = "install --root prefix --apis all";
const UNINSTALL: &str = "uninstall --root prefix";
const LIBRARY: &str = "prefix/usr/local/lib/clsteer/libclsteer.so";
const THEIRS: &str = "# The administrator's own.\n";

/// Every file of an installation without which OpenCL is steered all the same.
const OPTIONAL_FILES: [&str; 6] = [
    "prefix/etc/clsteer/config.d/00-install.toml",
    "prefix/etc/fish/conf.d/zz-clsteer.fish",
    "prefix/etc/profile.d/zz-clsteer.sh",
    "prefix/etc/systemd/user-environment-generators/90-clsteer",
    "prefix/usr/local/bin/clsteer",
    "prefix/usr/local/lib/tmpfiles.d/clsteer.conf",
];

#[test]
fn an_administrators_files_and_links_at_our_paths_outlast_every_command() {
    for are_links in [false, true] {
        let bed = machine_with_prefix();
        write(&bed.path("prefix/theirs"), THEIRS);
        for path in OPTIONAL_FILES.map(|file| bed.path(file)) {
            write(&path, THEIRS);
            if are_links {
                fs::remove_file(&path).unwrap();
                symlink(bed.path("prefix/theirs"), &path).unwrap();
            }
        }
        let before = tree(&bed.path("prefix"));
        bed.clsteer(UNINSTALL).expect(0).says(&["Nothing to do"]);
        assert_tree(&bed, "prefix", &before);

        bed.clsteer(INSTALL).expect(0).says(&OPTIONAL_FILES).says(&["stays as it is"]);
        bed.clsteer("install --root prefix --apis opencl").expect(0);
        bed.clsteer(UNINSTALL).expect(0);
        assert_tree(&bed, "prefix", &before);
    }
}

#[test]
fn a_file_of_ours_that_was_edited_is_the_administrators_from_then_on() {
    let bed = machine_with_prefix();
    bed.clsteer(INSTALL).expect(0);
    OPTIONAL_FILES.iter().for_each(|file| write(&bed.path(file), THEIRS));
    for line in [INSTALL, UNINSTALL] {
        bed.clsteer(line).expect(0).says(&OPTIONAL_FILES).says(&["stays as it is"]);
        for file in OPTIONAL_FILES {
            assert_eq!(fs::read_to_string(bed.path(file)).unwrap(), THEIRS, "{line}");
        }
    }
    assert!(!bed.path(LIBRARY).exists());
}

#[test]
fn another_library_at_our_path_is_neither_replaced_nor_removed() {
    let bed = machine_with_prefix();
    write(&bed.path(LIBRARY), THEIRS);
    let before = tree(&bed.path("prefix"));
    bed.clsteer(INSTALL).expect(1).warns(&[LIBRARY, "is in the way"]);
    bed.clsteer(UNINSTALL).expect(0);
    assert_tree(&bed, "prefix", &before);
}

#[test]
fn a_changed_library_is_replaced_and_kept_beside_the_new_one() {
    let bed = machine_with_prefix();
    bed.clsteer(INSTALL).expect(0);
    let ours = fs::read(bed.path(LIBRARY)).unwrap();
    write(&bed.path(LIBRARY), THEIRS);
    bed.clsteer(INSTALL).expect(0).says(&["back up the changed"]);
    assert!(fs::read(bed.path(LIBRARY)).unwrap() == ours);
    bed.clsteer(UNINSTALL).expect(0);
    let backup = bed.path(&format!("{LIBRARY}.clsteer-old"));
    assert_eq!(fs::read_to_string(backup).unwrap(), THEIRS);
}

#[test]
fn a_file_that_version_0_1_diverted_is_restored_though_root_cannot_find_its_driver() {
    for is_upgraded in [false, true] {
        let bed = machine_with_prefix();
        write(&bed.path("prefix/etc/OpenCL/vendors/module.icd"), "libonly-on-a-modules-path.so\n");
        let before = tree(&bed.path("prefix"));
        bed.clsteer("install --prefix prefix --exclusive").expect(0);
        let released = repository().join("tests/released/installation-1.toml");
        fs::copy(released, bed.path("prefix/etc/clsteer/installation.toml")).unwrap();
        if is_upgraded {
            bed.clsteer("install --prefix prefix").expect(0);
        }
        bed.clsteer("uninstall --prefix prefix").expect(0).quiet();
        assert_tree(&bed, "prefix", &before);
    }
}
