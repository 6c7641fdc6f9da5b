//! Kernels that really run, in the simulator's interpreter.

use std::fs;

use super::{Bed, cannot_judge};

/// How the simulator's message starts when it meets an instruction that it cannot run.
const LACKS: &str = "kfd_sim lacks ";

/// The size of the grid of the probe's `saxpy` steps, and what they print if all went well.
const SAXPY_ITEMS: u32 = 320;
pub const ALL_RIGHT: &str = "320 of 320";

/// A kernel that a simulated GPU was given. The runtime's copy kernels count too.
#[derive(Debug)]
pub struct Dispatch {
    /// Its true ISA and its bus, as `gfx1100@03`.
    pub gpu: String,
    pub items: u32,
    pub faulted: bool,
}

impl Bed {
    pub fn executing(self) -> Self {
        self.env("KFD_SIM_EXECUTE", "1")
    }

    /// The simulator's own record, since the last call.
    pub fn take_dispatches(&self) -> Vec<Dispatch> {
        let path = self.path("dispatches");
        let record = fs::read_to_string(&path).unwrap_or_default();
        fs::write(path, "").unwrap();
        let parse = |line: &str| {
            let words: Vec<_> = line.split(' ').collect();
            Dispatch {
                gpu: words[0].into(),
                items: words[1].parse().unwrap(),
                faulted: words[2] == "faulted:",
            }
        };
        record.lines().map(parse).collect()
    }

    /// The GPU of each saxpy since the last call. No kernel may have faulted.
    #[track_caller]
    pub fn take_saxpy_gpus(&self) -> Vec<String> {
        let dispatches = self.take_dispatches();
        assert!(dispatches.iter().all(|dispatch| !dispatch.faulted), "{dispatches:?}");
        let saxpys = dispatches.into_iter().filter(|dispatch| dispatch.items == SAXPY_ITEMS);
        saxpys.map(|dispatch| dispatch.gpu).collect()
    }
}

/// A program that the simulator had to end shows nothing, least of all that it fails by itself.
pub fn stop_if_lacking(stderr: &str) {
    if let Some(start) = stderr.find(LACKS) {
        cannot_judge(stderr[start..].lines().next().unwrap());
    }
}
