//! The rule behind all of clsteer, on random machines: whatever got an allowed GPU without it gets
//! that GPU after an installation, a change of the rules and a login. Whatever got none gets none.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::desktops::*;
use super::workers::SERVER;
use crate::bed::*;

for_each_runtime!(stress_never_worse_than_without_clsteer);

const CARDS: [Chip; 4] = [RX_7900, RX_7800, RX_6700, MI210];
const IGPUS: [Chip; 2] = [RAPHAEL, RADEON_780M];

/// Ray raises if ROCR's mask is set without HIP's.
const RAY: &str =
    r#"[ "${ROCR_VISIBLE_DEVICES+set}" != set ] || [ "${HIP_VISIBLE_DEVICES+set}" ] && probe hip"#;
/// vLLM raises if HIP's and CUDA's masks differ, and neither is empty.
const VLLM: &str = r#"[ -z "$HIP_VISIBLE_DEVICES" ] || [ "${CUDA_VISIBLE_DEVICES:-$HIP_VISIBLE_DEVICES}" = "$HIP_VISIBLE_DEVICES" ] && probe hip"#;
/// The GPUs of ollama's workers.
const OLLAMA: &str = "PROBE=$REAL_PROBE VALIDATES=1 sh server | tail -n +2";

struct Case {
    chips: Vec<Chip>,
    /// A line of the user's `~/.bashrc`.
    own_setting: String,
    /// What the user does after `clsteer install`.
    change: String,
    can_submit_jobs: bool,
    programs: Vec<String>,
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let mut chips: Vec<Chip> = (0..rng.usize(1..=2)).map(|_| CARDS[rng.usize(..4)]).collect();
        chips.insert(rng.usize(..=chips.len()), IGPUS[rng.usize(..2)]);
        let (count, card) = (chips.len(), *chips.iter().find(|chip| !chip.is_integrated).unwrap());
        let bus = BUSES[rng.usize(..count)];
        let save = |rule: String| format!("echo \"{rule}\" >/etc/clsteer/config.toml");
        let changes = [
            "clsteer hide integrated".into(),
            format!("clsteer hide {}:00.0", BUSES[count - 1]),
            format!("clsteer hide {bus}:00.0"),
            format!("clsteer pin {bus}:00.0"),
            "sudo clsteer doctor --fix --yes".into(),
            save(format!("order = '{bus}:00.0'")),
            save("override = ['gfx1031 as gfx1030', 'gfx110* as gfx1100']".into()),
        ];
        let own_settings = [
            String::new(),
            String::new(),
            format!("export HSA_OVERRIDE_GFX_VERSION={}", card.as_override()),
            format!(
                "export {}_VISIBLE_DEVICES={}",
                ["HIP", "CUDA"][rng.usize(..2)],
                rng.usize(..count)
            ),
        ];
        let mut programs = ["probe hip", "CUDA_VISIBLE_DEVICES=-1 probe hip", RAY, OLLAMA]
            .map(String::from)
            .to_vec();
        for (mask, program) in [
            ("HIP_VISIBLE_DEVICES", "probe hip"),
            ("ROCR_VISIBLE_DEVICES", "probe hip"),
            ("CUDA_VISIBLE_DEVICES", VLLM),
            ("GPU_DEVICE_ORDINAL", "probe devices"),
        ] {
            programs.push(format!("export {mask}={}; {program}", rng.usize(..count)));
        }
        Self {
            chips,
            own_setting: rng.choice(own_settings).unwrap(),
            change: rng.choice(changes).unwrap(),
            can_submit_jobs: rng.u8(..4) == 0,
            programs,
        }
    }

    /// The buses of the GPUs that each program gets after a login, and last those of a job on `node`.
    fn outcomes(&self, bed: &Bed, node: &Bed) -> Vec<BTreeSet<String>> {
        let lines: Vec<String> = self
            .programs
            .iter()
            .map(|program| format!("echo \"$({program})\" | paste -s"))
            .collect();
        let printed = bed.after_login(&lines.join("\n")).expect(0).stdout;
        let mut outcomes: Vec<_> = printed.lines().map(buses_in).collect();
        assert_eq!(outcomes.len(), self.programs.len(), "{printed}");
        if self.can_submit_jobs {
            // sbatch passes the environment on, and Slurm adds its own mask.
            let inherited = bed.after_login("export -p | grep -E 'VISIBLE|HSA_' || :").stdout;
            let job = inherited.replace("declare -x", "export")
                + "ROCR_VISIBLE_DEVICES=0,1,2,3 probe hip";
            outcomes.push(buses_in(&node.in_shell(&job).stdout));
        }
        outcomes
    }
}

fn buses_in(text: &str) -> BTreeSet<String> {
    text.split('@').skip(1).map(|rest| rest[..2].to_owned()).collect()
}

fn stress_never_worse_than_without_clsteer(runtime: Runtime) {
    let rounds = std::env::var("CLSTEER_TEST_ROUNDS")
        .map_or(3, |rounds| rounds.parse::<u64>().unwrap() / 100);
    let node = amd(runtime, "four-mi210").mode(Mode::Absent);
    for seed in (0..rounds).map(|round| 1000 * runtime as u64 + round) {
        let case = Case::random(&mut Rng::with_seed(seed));
        let bed = desktop_of(&case.chips, runtime, "", &case.own_setting);
        let bed = bed.env("REAL_PROBE", built("examples/probe"));
        write(&bed.path("server"), SERVER);
        if case.can_submit_jobs {
            // Debian's profile resets the PATH to directories such as this.
            write(&bed.path("system/usr/local/bin/sbatch"), "#!/bin/sh");
            set_mode(&bed.path("system/usr/local/bin/sbatch"), 0o755);
        }
        let bare = case.outcomes(&bed, &node);

        bed.in_old_session("sudo clsteer install").expect(0);
        let changed = bed.in_old_session(&case.change);
        let steered = case.outcomes(&bed, &node);
        let mut allowed = buses_in(&bed.command("probe").arg("devices").run().expect(0).stdout);
        allowed.extend(["63", "43", "e3", "c3"].map(String::from));

        let programs = case.programs.iter().map(String::as_str).chain(["sbatch"]);
        for (program, (bare, steered)) in programs.zip(bare.iter().zip(&steered)) {
            assert!(
                bare.intersection(&allowed).all(|gpu| steered.contains(gpu))
                    && steered.is_subset(bare),
                "seed {seed}: `{program}` got {bare:?} and then {steered:?}, where {allowed:?} are \
                 allowed.\n{:?}, `{}`, `{}`\n{changed:?}",
                case.chips,
                case.own_setting,
                case.change
            );
        }
    }
}
