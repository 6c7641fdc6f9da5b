use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use crate::bed::*;

pub const VENDORS: &str = "prefix/etc/OpenCL/vendors";
const BARE: [&str; 2] = ["gfx1100@15", "gfx1100@03"];
/// The fake driver cannot exempt the iGPU from the override, so it is hidden.
const STEERED: [&str; 1] = ["gfx1100@03"];

/// A prefix whose vendor files are a plain one, a relative link, and one for 32-bit programs.
pub fn machine_with_prefix() -> Bed {
    let mut machine = Machine::named("raphael-xtx-rocm61");
    machine.list("platform").push(
        Machine::named("clover-and-rocm").without("platform.0.device").list("platform").remove(0),
    );
    let bed = machine.bed();
    let vendors = bed.path(VENDORS);
    write(&vendors.join("amdocl64.icd"), &bed.drivers[0]);
    set_mode(&vendors.join("amdocl64.icd"), 0o664);
    write(&bed.path("prefix/share/mesa"), &bed.drivers[1]);
    symlink("../../../share/mesa", vendors.join("mesa.icd")).unwrap();
    crate::discovery::write_32_bit_library(&bed.path("lib/libamdocl32.so"));
    write(&vendors.join("amdocl32.icd"), bed.path("lib/libamdocl32.so").to_str().unwrap());
    bed.env("OCL_ICD_VENDORS", vendors.join(""))
}

/// Every path below a directory, with its mode and its bytes or its link's target.
pub fn tree(directory: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut found = BTreeMap::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let content = path
            .read_link()
            .map(|target| target.into_os_string().into_encoded_bytes())
            .or_else(|_| fs::read(&path));
        if content.is_err() {
            found.extend(tree(&path));
        }
        found.insert(
            path.clone(),
            (path.symlink_metadata().unwrap().mode(), content.unwrap_or_default()),
        );
    }
    found
}

#[track_caller]
pub fn assert_tree(bed: &Bed, directory: &str, expected: &BTreeMap<PathBuf, (u32, Vec<u8>)>) {
    let found = tree(&bed.path(directory));
    assert!(found == *expected, "{:#?} is not {:#?}", found.keys(), expected.keys());
}

fn see(bed: &Bed, steps: &str) -> serde_json::Value {
    bed.bare_command(built("examples/probe"))
        .arg(bed.loader.path())
        .args(steps.split(' '))
        .run()
        .expect(0)
        .quiet()
        .json()
}

#[test]
fn install_steers_twice_is_once_and_uninstall_restores_every_byte() {
    for flags in ["--prefix prefix", "--prefix prefix --exclusive"] {
        let bed = machine_with_prefix();
        let before = tree(&bed.path("prefix"));
        bed.clsteer(&format!("install {flags} --dry-run"))
            .expect(0)
            .says(&["would write", "clsteer.icd"]);
        assert_tree(&bed, "prefix", &before);
        check!(see(&bed, "devices"), BARE);

        bed.clsteer(&format!("install {flags}")).expect(0);
        check!(see(&bed, "platforms devices"), [[AMD], STEERED]);
        let installed = tree(&bed.path("prefix"));
        for again in [format!("install {flags}"), "install --prefix prefix".into()] {
            bed.clsteer(&again).expect(0).says(&["Nothing to do"]);
        }
        bed.clsteer("uninstall --prefix prefix --dry-run").expect(0).says(&["would remove"]);
        assert_tree(&bed, "prefix", &installed);

        bed.clsteer("uninstall --prefix prefix").expect(0);
        assert_tree(&bed, "prefix", &before);
        bed.clsteer("uninstall --prefix prefix").expect(0).says(&["Nothing to do"]);
    }
}

#[test]
fn exclusive_keeps_a_skipped_driver_from_loading_and_leaves_32_bit_files_alone() {
    let bed = machine_with_prefix().config("skip-drivers = 'clover'");
    let spec = bed.path("lib/libMesaOpenCL.so.1.toml");
    write(
        &spec,
        fs::read_to_string(&spec).unwrap() + "[platform.fake]\nfaults = ['aborts-on-load']\n",
    );
    bed.clsteer("install --prefix prefix --exclusive")
        .expect(0)
        .says(&["amdocl32.icd is not diverted"]);
    check!(see(&bed, "devices"), STEERED);
    assert!(
        bed.path(VENDORS).join("amdocl32.icd").exists()
            && !bed.path(VENDORS).join("amdocl64.icd").exists()
    );
    bed.clsteer("list").expect(0).quiet().says(&["gfx1036", "is skipped"]);
}

#[test]
fn root_stages_a_system_install_and_uninstall_keeps_the_config() {
    let bed = machine_with_prefix();
    let mut before = tree(&bed.path("prefix"));
    let mut sh = bed.bare_command("sh");
    sh.args(["-c", "umask 077; exec \"$0\" install --root prefix --exclusive"])
        .arg(built("clsteer"))
        .run()
        .expect(0);
    assert_eq!(
        fs::read_to_string(bed.path(VENDORS).join("clsteer.icd")).unwrap(),
        "/usr/local/lib/clsteer/libclsteer.so\n"
    );
    assert_eq!(
        fs::read_to_string(bed.path("prefix/etc/clsteer/vendors/mesa.icd")).unwrap(),
        bed.drivers[1]
    );
    assert!(
        tree(&bed.path("prefix"))
            .iter()
            .all(|(path, (mode, _))| before.contains_key(path) || mode & 0o004 != 0)
    );

    write(&bed.path("prefix/etc/clsteer/config.toml"), "hide = 'igpu'");
    let kept = tree(&bed.path("prefix"))
        .into_iter()
        .filter(|(path, _)| path.ends_with("etc/clsteer") || path.ends_with("config.toml"));
    before.extend(kept);
    bed.clsteer("uninstall --root prefix").expect(0);
    assert_tree(&bed, "prefix", &before);
}

#[test]
fn an_upgrade_does_not_touch_the_library_that_programs_have_mapped() {
    let bed = machine_with_prefix();
    bed.clsteer("install --prefix prefix").expect(0);
    let library = bed.path("prefix/lib/clsteer/libclsteer.so");
    let older = [fs::read(&library).unwrap(), b"older".into()].concat();
    write(&library, &older);
    let released = repository().join("tests/released/installation-1.toml");
    fs::copy(released, bed.path("prefix/etc/clsteer/installation.toml")).unwrap();
    fs::hard_link(&library, bed.path("mapped")).unwrap();
    bed.clsteer("install --prefix prefix --verbose").expect(0).says(&["write", "libclsteer.so"]);
    assert!(fs::read(bed.path("mapped")).unwrap() == older && fs::read(&library).unwrap() != older);
}

#[test]
fn a_file_that_an_upgrade_put_back_wins_and_the_old_one_is_kept() {
    for second in ["install --exclusive", "uninstall"] {
        let bed = machine_with_prefix();
        bed.clsteer("install --prefix prefix --exclusive").expect(0);
        let (file, newer) = (
            bed.path(VENDORS).join("amdocl64.icd"),
            bed.drivers[0].replace("/lib/", "/lib/../lib/"),
        );
        write(&file, &newer);
        check!(see(&bed, "devices"), STEERED);
        bed.clsteer("doctor")
            .expect(1)
            .says(&["amdocl64.icd is back", "clsteer install --exclusive"]);
        bed.clsteer(&format!("{second} --prefix prefix")).expect(0);
        bed.clsteer("uninstall --prefix prefix").expect(0);
        assert_eq!(fs::read_to_string(&file).unwrap(), newer);
        assert_eq!(
            fs::read_to_string(file.with_extension("icd.clsteer-old")).unwrap(),
            bed.drivers[0]
        );
    }
}

#[test]
fn an_installation_by_hand_and_the_users_own_vendor_files_survive() {
    let bed = machine_with_prefix();
    write(&bed.path(VENDORS).join("clsteer.icd"), "libclsteer.so\n");
    write(&bed.path("prefix/etc/clsteer/vendors/amdocl64.icd"), "libmine.so\n");
    let before = tree(&bed.path("prefix"));
    bed.clsteer("install --prefix prefix --exclusive").expect(0);
    check!(see(&bed, "devices"), STEERED);
    for _ in 0..2 {
        bed.clsteer("uninstall --prefix prefix").expect(0).says(&["by hand; delete it"]);
        assert_tree(&bed, "prefix", &before);
    }
}

#[test]
fn the_records_of_every_release_still_uninstall_and_a_later_one_is_refused() {
    let bed = machine_with_prefix();
    let before = tree(&bed.path("prefix"));
    bed.clsteer("install --prefix prefix --exclusive").expect(0);
    let record = bed.path("prefix/etc/clsteer/installation.toml");
    write(&record, "version = 2");
    bed.clsteer("uninstall --prefix prefix").expect(2).warns(&["version 2", "upgrade"]);
    fs::copy(repository().join("tests/released/installation-1.toml"), record).unwrap();
    bed.clsteer("uninstall --prefix prefix").expect(0);
    assert_tree(&bed, "prefix", &before);
}

#[test]
fn a_damaged_record_stops_neither_an_upgrade_nor_the_removal() {
    for damage in [&b"version = 1\nexclus"[..], b"version = 1\nfiles = 3", b"\xff\0\x01", b"# Wri"]
    {
        let bed = machine_with_prefix();
        let vendor_files = tree(&bed.path(VENDORS));
        bed.clsteer("install --prefix prefix --exclusive").expect(0);
        let record = bed.path("prefix/etc/clsteer/installation.toml");
        for (command, devices) in [("install", &STEERED[..]), ("uninstall", &BARE[..])] {
            write(&record, damage);
            bed.clsteer(&format!("{command} --prefix prefix")).expect(0);
            check!(see(&bed, "devices"), devices);
        }
        assert_tree(&bed, VENDORS, &vendor_files);
        assert!(!record.exists());
    }
}

#[test]
fn without_the_right_to_write_it_names_the_path_and_changes_nothing() {
    let bed = machine_with_prefix();
    set_mode(&bed.path("prefix/etc"), 0o555);
    bed.unprivileged(&bed.clsteer_line("install --prefix prefix"))
        .run()
        .expect(1)
        .warns(&["prefix/etc/clsteer", "Permission denied"]);
    set_mode(&bed.path("prefix/etc"), 0o755);
    check!(see(&bed, "devices"), BARE);
    bed.clsteer("install --prefix nowhere").expect(1).warns(&["nowhere is not a directory"]);
}

/// strace kills the command as it makes the nth call of each kind that changes a file.
#[test]
fn killed_at_any_step_opencl_works_and_a_second_run_completes() {
    let bed = machine_with_prefix();
    let (install, uninstall) = ("install --prefix prefix --exclusive", "uninstall --prefix prefix");
    let before = tree(&bed.path("prefix"));
    bed.clsteer(install).expect(0);
    let installed = tree(&bed.path("prefix"));
    let mut kills = 0;
    for (start, killed, second) in [
        (uninstall, install, install),
        (uninstall, install, uninstall),
        (install, uninstall, uninstall),
    ] {
        for calls in ["/^mkdir", "/^rename", "/^symlink", "/^unlink", "/^rmdir", "fsync"] {
            for nth in 1.. {
                bed.clsteer(start).expect(0);
                let mut strace = bed.bare_command("strace");
                strace.args(["-o/dev/null", &format!("-einject={calls}:signal=KILL:when={nth}")]);
                let output = strace.arg(built("clsteer")).args(killed.split(' ')).run();
                if output.code == 0 {
                    break;
                }
                output.expect(128 + 9);
                kills += 1;
                let devices = see(&bed, "devices");
                assert!(
                    devices == serde_json::json!(BARE) || devices == serde_json::json!(STEERED),
                    "{calls} {nth}: {devices}"
                );
                bed.clsteer(second).expect(0);
                if second == install {
                    check!(see(&bed, "devices"), STEERED);
                    assert!(tree(&bed.path("prefix")).keys().eq(installed.keys()), "{calls} {nth}");
                    bed.clsteer(uninstall).expect(0);
                }
                assert_tree(&bed, "prefix", &before);
            }
        }
    }
    assert!(kills > 40, "{kills}");
}

#[test]
fn diverted_files_are_found_and_linked_again_when_our_directory_or_record_is_lost() {
    for damage in ["rm -r prefix/etc/clsteer", "cd prefix/etc/clsteer; rm vendors/*; : >*.toml"] {
        let bed = machine_with_prefix().env("CLSTEER_APIS", "opencl");
        let vendor_files = tree(&bed.path(VENDORS));
        bed.clsteer("install --prefix prefix --exclusive").expect(0);
        let damage = damage.replace("*.toml", "installation.toml");
        bed.bare_command("sh").args(["-c", &damage]).run().expect(0);
        check!(see(&bed, "devices"), []);

        let findings = &bed.clsteer("doctor --json").expect(1).json()["findings"];
        check!(crate::names::each(findings, "id"), ["set-aside-driver", "set-aside-driver"]);
        bed.clsteer("doctor")
            .expect(1)
            .says(&["amdocl64.icd.clsteer-off", "clsteer install --prefix"]);
        bed.clsteer("install --prefix prefix --verbose")
            .expect(0)
            .says(&["link", "amdocl64.icd.clsteer-off"]);
        check!(see(&bed, "devices"), STEERED);
        bed.clsteer("uninstall --prefix prefix").expect(0);
        assert_tree(&bed, VENDORS, &vendor_files);
    }
}

#[test]
fn the_file_of_a_driver_that_was_purged_meanwhile_does_not_come_back() {
    let bed = machine_with_prefix();
    write(&bed.path(VENDORS).join("module.icd"), "libonly-on-a-modules-path.so\n");
    bed.clsteer("install --prefix prefix --exclusive").expect(0);
    fs::remove_file(bed.path("lib/libamdocl64.so")).unwrap();
    bed.clsteer("uninstall --prefix prefix").expect(0).warns(&["amdocl64.icd is not restored"]);
    let exists = |name| bed.path(VENDORS).join(name).exists();
    let names = ["amdocl64.icd", "amdocl64.icd.clsteer-old", "mesa.icd", "module.icd"];
    assert_eq!(names.map(exists), [false, true, true, true]);
}
