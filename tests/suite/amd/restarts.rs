//! A program decides when AMD's runtime starts, with which variables, and how often.

use super::desktop;
use crate::bed::*;

for_each_runtime!(
    a_variable_that_is_set_just_before_the_start_counts,
    the_runtime_starts_again_after_it_was_closed,
);

fn a_variable_that_is_set_just_before_the_start_counts(runtime: Runtime) {
    let steps = "load-hip platforms set:ROCR_VISIBLE_DEVICES=1 hip";
    let mut bed = amd(runtime, "four-mi210").config("skip-gpus = '63:00.0'");
    // AMD's OpenCL would start the runtime when its platform is listed.
    bed.drivers.clear();
    // The kernel's order is 63, 43, e3, c3.
    check!(bed.see(steps)[1], ["gfx90a:sramecc+:xnack-@43"]);
}

fn the_runtime_starts_again_after_it_was_closed(runtime: Runtime) {
    let (with_no_work, sparing) = (desktop(runtime), amd(runtime, "raphael-xtx"));
    let bare = with_no_work.see("cycle-hsa cycle-hsa cycle-hsa");
    check!(bare, [[0, 0], [0, 0], [0, 0]]);
    let steps = format!("cycle-hsa:{} cycle-hsa cycle-hsa", library().display());
    for bed in [with_no_work, sparing] {
        assert_eq!(bed.see(&steps), bare);
    }
}
