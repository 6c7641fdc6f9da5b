//! What the fuzzer has found, and a short seeded run of every target.

use super as fuzz;

#[test]
fn every_target_survives_its_seeds_and_mutations_of_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for target in fuzz::all() {
        for round in 0..100 {
            let mut input = target.seeds[round % target.seeds.len()].as_bytes().to_vec();
            for _ in 0..round % 4 {
                let (from, to) = (rng.usize(..input.len()), rng.usize(..input.len()));
                input[to] = if rng.bool() { input[from] } else { rng.u8(..) };
            }
            (target.check)(&input);
        }
    }
}

#[test]
fn what_the_fuzzer_found_stays_fixed() {
    for (target, input) in [
        // A byte-order mark in the middle became part of the library's name.
        ("icd", "\u{feff}# a\r\n\u{feff}b/x.so # b\r\n".as_bytes()),
        // Broken UTF-16 passed for a clean line, as both decode to replacement characters.
        ("icd", b"\xfe\xff\xda\n\xda\xff\xda\n\xda"),
        // The lines of a quoted value passed for assignments.
        ("env-file", b"1\nLD_PRELOAD=x\n"),
        // The command that `doctor` gave named the unit `a.service`.
        ("unit-name", b"a.service.service"),
        // Taking our entry back granted the apps the user's home.
        ("flatpak", b"[Context]\nfilesystems=home\nfilesystems=\n"),
        // A backslash made two of the user's lines one.
        ("flatpak", b"[Context]\nfilesystems=a\\\ndevices=all\n"),
        // The second id stood in for a first that could not be read.
        ("proc", b"Uid:\tx\t0\nGid:\t1\n"),
        // A value with a NUL was to be restored.
        (
            "exported",
            br#"CLSTEER_EXPORTED={"changes":[{"name":"DRI_PRIME","from":"\u0000","by":"job"}]}"#,
        ),
    ] {
        (fuzz::named(target).check)(input);
    }
}
