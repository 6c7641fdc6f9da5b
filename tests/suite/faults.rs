//! Drivers that answer nonsense, and sysfs files that are not what they should be.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::bed::*;

#[test]
fn a_faulty_driver_never_costs_the_other_its_devices_or_breaks_a_pin() {
    let faults = "list-fails info-fails unterminated not-utf8 huge-sizes zero-sizes short-sizes count-grows count-shrinks list-has-junk no-platform";
    for (fault, mode) in faults.split(' ').flat_map(|fault| INSTALLED.map(|mode| (fault, mode))) {
        let bed = Machine::named("twins-and-raven2").faulty(0, fault).bed().mode(mode);
        check!(bed.see("devices")[0], "gfx1032@03");
        check!(bed.config("only = 'driver=rocm'").see("reachable"), ["gfx1032@03"]);
    }
}

#[test]
fn what_a_faulty_driver_does_tell_is_still_used() {
    let seen = |fault, steps| Machine::named("xtx-raphael").faulty(0, fault).kept_bed().see(steps);
    for fault in ["unterminated", "count-grows", "list-has-junk"] {
        check!(seen(fault, "devices"), ["gfx1100@03", "gfx1036@15"]);
    }
    check!(seen("count-shrinks", "devices"), ["gfx1100@03"]);
    check!(seen("not-utf8", "devices"), ["\u{fffd}gfx1100@03", "\u{fffd}gfx1100@15"]);
    check!(seen("list-fails", "ids"), [-5]);
    check!(seen("info-fails", "ids:gpu"), [["?", "?"]]);
}

/// Each file once: sysfs links lead to the same files again, and in circles.
fn files_under(directory: &Path) -> Vec<PathBuf> {
    let paths = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .filter(|path| !path.is_symlink())
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] })
        .collect()
}

#[test]
fn no_odd_sysfs_file_changes_a_name_or_an_order() {
    let spoilers: [fn(&Path); 8] = [
        |_| {},
        |path| write(path, ""),
        |path| write(path, b"\xff\xfe\0garbage"),
        |path| write(path, "simd_count 99999999999999999999\nlocation_id -1\n0x"),
        |path| {
            write(
                path,
                "simd_count 4\nsimd_per_cu 0\nlocation_id 70000\ngfx_target_version 4294967295\n",
            )
        },
        |path| fs::File::create(path).unwrap().set_len(1 << 36).unwrap(),
        // Unreadable for root too.
        |path| symlink(path, path).unwrap(),
        |path| drop(std::process::Command::new("mkfifo").arg(path).run().expect(0)),
    ];
    let bed = kept_bed("raphael-xtx-rocm61");
    let files = files_under(&bed.path("sys"));
    // Each file alone, and then all at once.
    for victims in files.chunks(1).chain([&files[..]]) {
        let saved: Vec<_> = victims.iter().map(|path| fs::read(path).unwrap()).collect();
        for spoil in spoilers {
            for path in victims {
                fs::remove_file(path).unwrap();
                spoil(path);
            }
            assert_eq!(
                bed.see("devices"),
                serde_json::json!(["gfx1100@03", "gfx1036@15"]),
                "{victims:?}"
            );
            for (path, content) in victims.iter().zip(&saved) {
                let _ = fs::remove_file(path);
                write(path, content);
            }
        }
    }
}

#[test]
fn a_card_whose_files_cannot_be_read_is_not_taken_for_its_twin() {
    let bed = Machine::named("two-xtx")
        .without("platform.0.device.1")
        .without("kfd")
        .bed()
        .config("hide = 'c3:00.0'");
    write(&bed.path("sys/bus/pci/devices/0000:c3:00.0/class"), "");
    check!(bed.see("reachable"), []);
}
