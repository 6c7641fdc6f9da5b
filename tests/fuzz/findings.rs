//! What the fuzzer has found, and a short seeded run of every target.

use crate::targets;

#[test]
fn every_target_survives_its_seeds_and_mutations_of_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for target in &targets::ALL {
        for round in 0..400 {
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
    ] {
        (targets::named(target).check)(input);
    }
}
