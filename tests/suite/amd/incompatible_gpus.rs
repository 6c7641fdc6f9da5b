//! A GPU that cannot be exempted from an override which is incompatible with it.

use super::{IGPU, XTX};
use crate::bed::*;

for_each_runtime!(
    it_is_hidden_if_hip_has_started_first,
    it_stays_if_the_user_asks_for_it_or_it_is_the_last,
);

fn it_is_hidden_if_hip_has_started_first(runtime: Runtime) {
    for mode in INSTALLED {
        check!(amd(runtime, "raphael-xtx").mode(mode).see("hip reachable")[1], [XTX]);
    }
    let bed = amd(runtime, "raphael-xtx").executing();
    let seen = bed.probe("hip saxpy:15 saxpy").json();
    check!(seen[1], null);
    check!(seen[2], ALL_RIGHT);
    assert_eq!(bed.take_saxpy_gpus(), [XTX]);
    bed.env("CLSTEER_LOG", "info").probe("hip devices").says(&["its ISA override is incompatible"]);
}

fn it_stays_if_the_user_asks_for_it_or_it_is_the_last(runtime: Runtime) {
    for (config, expected) in [
        ("show = 'integrated'", &[XTX, IGPU][..]),
        ("only = ['discrete', 'integrated']", &[XTX, IGPU]),
        ("override = 'keep'", &[XTX, IGPU]),
        ("hide = 'discrete'", &[IGPU]),
        ("show = 'discrete'\norder = 'integrated'", &[XTX]),
    ] {
        let seen = amd(runtime, "raphael-xtx").config(config).probe("hip devices").json();
        assert_eq!(seen[1], serde_json::json!(expected), "{config}");
    }
}
