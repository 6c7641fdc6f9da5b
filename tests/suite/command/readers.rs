//! Ray, vLLM and PyTorch read the vendors' variables themselves, before any runtime starts. They
//! are too large to install for a test, so their rules are restated here.

use std::collections::BTreeMap;

use super::other_apis::mixed;
use crate::bed::*;

const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ORDINAL: &str = "GPU_DEVICE_ORDINAL";

/// A program's variables.
#[derive(Debug)]
struct Environment(BTreeMap<String, String>);

impl Environment {
    #[track_caller]
    fn under_run(bed: &Bed, flags: &str) -> Self {
        let line = format!("run {flags} -- env");
        Self::printed(bed.clsteer_command(&line.split_whitespace().collect::<Vec<_>>()).run())
    }

    #[track_caller]
    fn after_login(bed: &Bed) -> Self {
        let lines = bed.clsteer("env --login").expect(0).stdout;
        Self::printed(bed.bare_command("sh").args(["-c", &(lines + "env")]).run())
    }

    #[track_caller]
    fn printed(output: Output) -> Self {
        let text = output.expect(0).stdout;
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// An empty value has one entry, as in Python.
    fn entries(&self, name: &str) -> Option<Vec<&str>> {
        self.0.get(name).map(|list| list.split(',').collect())
    }

    /// How many of the machine's `all` AMD GPUs Ray 2.61 takes; `None` if it raises.
    fn ray(&self, all: usize) -> Option<usize> {
        match self.entries(HIP).as_deref() {
            None if self.0.contains_key(ROCR) => None,
            None => Some(all),
            Some([""]) => Some(0),
            Some(entries) => Some(entries.len().min(all)),
        }
    }

    /// Whether vLLM 0.36 for ROCm can be imported.
    fn vllm_starts(&self) -> bool {
        let filled = |name| self.0.get(name).filter(|list| !list.is_empty());
        filled(HIP).zip(filled(CUDA)).is_none_or(|(hip, cuda)| hip == cuda)
    }

    /// What PyTorch 2.16 for ROCm counts; `None` if it raises. It never looks at the entries of
    /// ROCR's list.
    fn pytorch(&self, all: usize) -> Option<usize> {
        let entries = match (self.entries(ROCR), self.entries(HIP)) {
            (Some(rocr), Some(hip)) if hip.len() > rocr.len() => return None,
            (Some(rocr), None) => return Some(rocr.len().min(all)),
            (_, hip) => hip.or(self.entries(CUDA)),
        };
        let is_gpu = |entry: &&&str| entry.parse().is_ok_and(|index: usize| index < all);
        Some(entries.map_or(all, |entries| entries.iter().take_while(is_gpu).count()))
    }

    /// What PyTorch 2.16 for CUDA counts among the two cards of [`mixed`], given UUIDs.
    fn pytorch_for_cuda(&self) -> usize {
        let is_gpu = |entry: &&&str| ["GPU-41", "GPU-42"].iter().any(|id| entry.starts_with(id));
        self.entries(CUDA).map_or(2, |entries| entries.iter().take_while(is_gpu).count())
    }

    #[track_caller]
    fn gives_each_reader(&self, count: usize, all: usize) {
        let seen = (self.ray(all), self.pytorch(all), self.vllm_starts());
        assert_eq!(seen, (Some(count), Some(count), true), "{self:?}");
    }
}

/// Four MI210s, of which c3 and e3 are the runtime's 3 and 2. These variables hold `list`.
fn node(names: &[&str], list: &str) -> Bed {
    names.iter().fold(bed("four-mi210"), |bed, name| bed.env(name, list))
}

/// The variables under a rule, given as a flag and then stored for a login with the full masks.
fn by_each_route(bed: Bed, key: &str, selectors: &str) -> [Environment; 2] {
    let under_run = Environment::under_run(&bed, &format!("--{key} {selectors}"));
    [
        under_run,
        Environment::after_login(&bed.config(format!("{key} = '{selectors}'\napis = 'all'"))),
    ]
}

#[test]
fn one_gpu_or_none_is_counted_right_whatever_was_inherited() {
    for names in [&[][..], &[ROCR], &[HIP], &[CUDA], &[HIP, CUDA]] {
        for (key, selectors, count) in [("only", "c3:00.0", 1), ("hide", "gpu", 0)] {
            for environment in by_each_route(node(names, "2,3"), key, selectors) {
                environment.gives_each_reader(count, 4);
            }
        }
    }
}

#[test]
fn among_several_gpus_ray_starts_only_with_an_inherited_list() {
    let (key, selectors) = ("only", "c3:00.0,e3:00.0");
    // HIP's variable would make a script's `CUDA_VISIBLE_DEVICES=1` take the wrong GPU silently.
    for environment in by_each_route(node(&[], ""), key, selectors) {
        assert_eq!((environment.ray(4), environment.pytorch(4)), (None, Some(2)));
        assert!(environment.vllm_starts());
    }
    for names in [&[HIP][..], &[CUDA], &[HIP, CUDA]] {
        for environment in by_each_route(node(names, "0,1,2,3"), key, selectors) {
            environment.gives_each_reader(2, 4);
        }
    }
}

#[test]
fn a_schedulers_repeated_list_is_counted_once() {
    let job = |names, list| node(names, list).env("SLURM_JOB_ID", "7");
    for names in [&[ROCR, HIP][..], &[ROCR, HIP, CUDA, ORDINAL]] {
        Environment::under_run(&job(names, "2,3"), "").gives_each_reader(2, 4);
        Environment::under_run(&job(names, "3"), "").gives_each_reader(1, 4);
    }
    let slurms = &[ROCR, CUDA, ORDINAL];
    assert_eq!(Environment::under_run(&job(slurms, "3"), "").pytorch(4), Some(1));
    Environment::under_run(&job(slurms, "2,3"), "--only c3:00.0").gives_each_reader(1, 4);
    assert_eq!(Environment::under_run(&job(slurms, "2,3"), "").pytorch(4), Some(2));
}

#[test]
fn beside_nvidias_cards_each_vendors_gpus_are_counted_apart() {
    for (bed, flags, of_amd, of_nvidia) in [
        (mixed(true), "--only 03:00.0", 1, 0),
        (mixed(true), "--only 42:00.0", 0, 1),
        (mixed(true), "--hide gpu", 0, 0),
        // HIP found none of its GPUs in this list.
        (mixed(true).env(CUDA, "GPU-41,GPU-42"), "--hide 41:00.0", 0, 1),
    ] {
        let environment = Environment::under_run(&bed, flags);
        environment.gives_each_reader(of_amd, 2);
        assert_eq!(environment.pytorch_for_cuda(), of_nvidia, "{flags}");
    }
    // With GPUs of both vendors the two lists must differ, which vLLM for ROCm refuses.
    for environment in by_each_route(mixed(true), "hide", "41:00.0") {
        assert_eq!((environment.ray(2), environment.pytorch(2)), (Some(2), Some(2)));
        assert_eq!((environment.pytorch_for_cuda(), environment.vllm_starts()), (1, false));
    }
}
