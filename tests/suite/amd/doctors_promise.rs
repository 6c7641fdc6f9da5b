//! "No problem found" is a promise, on random desktops. A failure names its seed.
//! `scripts/stress` tries more of them.

use fastrand::Rng;

use super::desktops::*;
use super::planned_changes;
use crate::bed::*;

for_each_runtime!(no_problem_means_that_programs_get_good_gpus_under_stress);

const CARDS: [Chip; 5] = [RX_7900, RX_7800, RX_6700, RX_580, MI210];
const IGPUS: [Chip; 5] = [RAPHAEL, RAPHAEL, RADEON_780M, RENOIR, UNKNOWN_IGPU];
const OVERRIDES: [&str; 6] = ["10.3.0", "10.3.0", "11.0.0", "11.0.0", "9.0.0", "gfx1100"];
const MASKS: [&str; 9] = [
    "ROCR_VISIBLE_DEVICES=0",
    "ROCR_VISIBLE_DEVICES=1,0",
    "HIP_VISIBLE_DEVICES=0",
    "HIP_VISIBLE_DEVICES=1",
    "HIP_VISIBLE_DEVICES=GPU-0303030303030303",
    "CUDA_VISIBLE_DEVICES=-1",
    "CUDA_VISIBLE_DEVICES=1,0",
    "GPU_DEVICE_ORDINAL=1",
    "HSA_OVERRIDE_GFX_VERSION_1=10.3.0",
];

/// Each with whether it hides a chip on a bus.
type Rule = (&'static str, fn(&Chip, &str) -> bool);
const RULES: [Rule; 9] = [
    ("hide = 'integrated'\napis = 'all'", |chip, _| chip.is_integrated),
    ("hide = 'integrated'", |chip, _| chip.is_integrated),
    ("hide = '03:00.0'", |_, bus| bus == "03"),
    ("only = 'discrete'", |chip, _| chip.is_integrated),
    ("only = '15:00.0'", |_, bus| bus != "15"),
    ("skip-gpus = 'integrated'", |chip, _| chip.is_integrated),
    ("order = 'discrete'", |_, _| false),
    ("override = 'gfx1031 as gfx1030'", |_, _| false),
    ("override = 'keep'", |_, _| false),
];
const FAILURES: [&str; 4] = ["A small OpenCL kernel", "may crash", "gets no GPU", "crashes as it"];
const INSTALLATIONS: [&str; 6] = [
    ":",
    ":",
    "clsteer install",
    "clsteer install",
    "clsteer install --exclusive",
    "clsteer install; rm /etc/profile.d/zz-clsteer.sh",
];

const ROCBLAS_PLACES: [&str; 2] =
    ["system/usr/local/lib/ollama/rocm", "home/.local/lib/python3/site-packages/torch/lib"];

#[derive(Debug)]
struct Case {
    chips: Vec<Chip>,
    site: String,
    bashrc: String,
    rule: Option<(Rule, &'static str)>,
    installation: &'static str,
    has_logged_in: bool,
    fix: &'static str,
    /// Where Debian's rocBLAS is, in the bed.
    rocblas: Option<&'static str>,
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let mut chips: Vec<Chip> =
            (0..rng.usize(0..=2)).map(|_| rng.choice(CARDS).unwrap()).collect();
        if chips.is_empty() || rng.u8(..4) > 0 {
            chips.insert(rng.usize(..=chips.len().min(1)), rng.choice(IGPUS).unwrap());
        }
        let of_override = format!("HSA_OVERRIDE_GFX_VERSION={}", rng.choice(OVERRIDES).unwrap());
        let mut files = [String::new(), String::new()];
        for (assignment, percent) in [(of_override.as_str(), 60), (rng.choice(MASKS).unwrap(), 30)]
        {
            if rng.u8(..100) < percent {
                files[rng.usize(..2)] += &format!("export {assignment}\n");
            }
        }
        let [site, bashrc] = files;
        let file =
            rng.choice(["home/.config/clsteer/config.toml", "system/etc/clsteer/config.toml"]);
        Self {
            chips,
            site,
            bashrc,
            rule: rng.choice(RULES).zip(file).filter(|_| rng.bool()),
            installation: rng.choice(INSTALLATIONS).unwrap(),
            has_logged_in: rng.bool(),
            fix: rng
                .choice(["sudo clsteer doctor --fix --yes", "clsteer doctor --fix --yes"])
                .unwrap(),
            rocblas: rng.choice(ROCBLAS_PLACES).filter(|_| rng.bool()),
        }
    }

    fn stage(&self, runtime: Runtime) -> Bed {
        let bed = desktop_of(&self.chips, runtime, &self.site, &self.bashrc);
        bed.in_old_session(self.installation).expect(0);
        if let Some(((text, _), file)) = self.rule {
            write(&bed.path(file), text);
        }
        self.rocblas.iter().for_each(|directory| bed.add_rocblas(directory));
        bed
    }

    fn chip_of(&self, label: &str) -> &Chip {
        &self.chips[BUSES.iter().position(|bus| label.ends_with(bus)).unwrap()]
    }

    /// Whether rocBLAS, if there is one, has code for each of HIP's cards.
    fn has_code(&self, labels: &[String]) -> bool {
        let is_served = |label: &String| {
            ROCBLAS_FILES.contains(&format!("lazy_{}.dat", label.split([':', '@']).next().unwrap()))
        };
        self.rocblas.is_none()
            || labels.iter().all(|label| self.chip_of(label).is_integrated || is_served(label))
    }

    /// Whether each of an API's GPUs can run its code and is not hidden.
    fn judge(&self, labels: &[String]) -> Vec<bool> {
        let is_good = |label: &String| {
            let (target, bus) = label.split_once('@').unwrap();
            let chip = self.chip_of(label);
            let is_hidden = self.rule.is_some_and(|((_, hides), _)| hides(chip, bus));
            is_compatible(target.split(':').next().unwrap(), chip.isa) && !is_hidden
        };
        labels.iter().map(is_good).collect()
    }
}

/// For the chips and overrides above. Of a chip with no ISA nothing can be said.
fn is_compatible(code: &str, chip: &str) -> bool {
    let is_in_series = |start| code.starts_with(start) && chip.starts_with(start);
    code == chip
        || chip == UNKNOWN_IGPU.isa
        || is_in_series("gfx103")
        || is_in_series("gfx110")
        || (code, chip) == ("gfx900", "gfx90c")
}

/// What `doctor` says, and then what a program of each API gets. One that aborts gets nothing.
fn look(shell: impl Fn(&str) -> Output) -> (Output, [Vec<String>; 2]) {
    let gpus = |step| {
        let labels = shell(&format!("probe {step}")).stdout;
        serde_json::from_str(&labels).unwrap_or_default()
    };
    (shell("clsteer doctor"), ["targets", "hip"].map(gpus))
}

fn check_seed(seed: u64, runtime: Runtime) {
    let case = Case::random(&mut Rng::with_seed(seed));
    let bed = case.stage(runtime);
    let at_first = |script: &str| match case.has_logged_in {
        true => bed.after_login(script),
        false => bed.in_old_session(script),
    };
    let before = look(at_first);
    let dry_run = at_first(&case.fix.replace("--yes", "--dry-run"));
    let fixing = at_first(case.fix);
    let after = look(|script| bed.after_login(script));
    let story = format!(
        "seed {seed}: {case:#?}\n{:?}\n{}\n{}{}\n{:?}\n{}",
        before.1, before.0.stdout, fixing.stdout, fixing.stderr, after.1, after.0.stdout
    );
    assert!(!fixing.stdout.contains("+ apis"), "{story}");
    assert_eq!(planned_changes(&dry_run), planned_changes(&fixing), "{story}");
    let advises_login = after.0.stdout.contains("Log in again");
    assert!(!advises_login, "a login is advised right after one, {story}");
    for (doctor, apis) in [&before, &after] {
        assert!(doctor.code <= 1 && fixing.code <= 1, "{story}");
        let has = |words: &&str| doctor.stdout.contains(words);
        let is_content = has(&"No problem found") && FAILURES.iter().any(has);
        // This root has Debian's package of ROCm's driver, which Mesa's would remove.
        let removes_driver = has(&"apt install mesa-opencl-icd") && !apis[0].is_empty();
        assert!(!is_content && !removes_driver, "a wrong verdict or advice, {story}");
        let is_well =
            |labels: &Vec<String>| !labels.is_empty() && !case.judge(labels).contains(&false);
        assert!(doctor.code == 1 || apis.iter().all(is_well), "a broken promise, {story}");
        assert!(doctor.code == 1 || case.has_code(&apis[1]), "rocBLAS lacks a card, {story}");
    }
    let has_failed_to_fix = fixing.code == 0 && !case.has_code(&after.1[1]);
    assert!(!has_failed_to_fix, "the fix left a card without code, {story}");
    for (then, now) in before.1.iter().zip(&after.1) {
        let has_good_gpu = |labels| case.judge(labels).contains(&true);
        assert!(has_good_gpu(now) || !has_good_gpu(then), "the last GPU is lost, {story}");
    }
}

fn no_problem_means_that_programs_get_good_gpus_under_stress(runtime: Runtime) {
    let rounds = std::env::var("CLSTEER_TEST_ROUNDS")
        .map_or(2, |rounds| rounds.parse::<u64>().unwrap() / 100);
    (0..rounds).for_each(|round| check_seed(3 * round + runtime as u64, runtime));
}
