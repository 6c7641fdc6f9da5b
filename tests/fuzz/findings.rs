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
