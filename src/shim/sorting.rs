//! Steers the platform sort of ocl-icd 2.2, which has no layers to do it with.
//!
//! Right after asking its ICDs for platforms, and on the same thread, it counts each platform's
//! GPUs, CPUs and all devices through the table, and so through our hook. By answering those three
//! calls with a rank we keep our order, and start no device that a forked child would hang on.

use crate::cl::Handle;
use crate::cl::sys::{CL_DEVICE_TYPE_ALL, cl_device_type, cl_uint};

#[derive(Default)]
pub struct PendingSort {
    counts: Vec<(libc::pthread_t, Handle, cl_uint)>,
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: pthread_self has no preconditions.
    unsafe { libc::pthread_self() }
}

impl PendingSort {
    /// Only for a sort that is sure to come, or the host's first calls would get the ranks.
    pub fn expect(&mut self, order: &[Handle]) {
        let ranked = order.iter().rev().zip(1..);
        self.counts.extend(ranked.map(|(&platform, rank)| (this_thread(), platform, rank)));
    }

    pub fn is_pending(&self) -> bool {
        !self.counts.is_empty()
    }

    /// The count to give, if this call is the sort's.
    pub fn answer(&mut self, platform: Handle, types: cl_device_type) -> Option<cl_uint> {
        let place =
            self.counts.iter().position(|entry| (entry.0, entry.1) == (this_thread(), platform))?;
        let (.., rank) = if types == CL_DEVICE_TYPE_ALL {
            self.counts.remove(place)
        } else {
            self.counts[place]
        };
        Some(rank)
    }
}
