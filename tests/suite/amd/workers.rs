//! A server that hands GPUs to its workers as ollama does. It lists them in one child, and gives
//! each worker that GPU's entry of the inherited `ROCR_VISIBLE_DEVICES`, or else its position.

use super::hip::buses;
use super::{XTX, desktop};
use crate::bed::*;

for_each_runtime!(each_worker_gets_the_gpu_that_the_server_listed);

/// It prints its own list, and then each worker's.
const SERVER: &str = r#"
    listed=$("$PROBE" none hip)
    echo "$listed"
    for position in $(seq 0 $(($(echo "$listed" | tr -cd @ | wc -c) - 1))); do
        entry=$(echo "$ROCR_VISIBLE_DEVICES," | cut -d, -f$((position + 1)))
        ROCR_VISIBLE_DEVICES=${entry:-$position} "$PROBE" none hip
    done
"#;

fn each_worker_gets_the_gpu_that_the_server_listed(runtime: Runtime) {
    let serve = |bed: &Bed, start: &str| {
        write(&bed.path("server"), SERVER);
        bed.in_shell(&format!("{start} sh -e server")).json()
    };
    let desktop = desktop(runtime).config("hide = 'integrated'");
    let node = amd(runtime, "four-mi210").config("only = ['c3:00.0', '43:00.0']");
    for start in ["clsteer run", "log_in;"] {
        check!(serve(&desktop, start), [[XTX], [XTX]]);
        assert_eq!(buses(&serve(&node, start)), [&["c3", "43"][..], &["c3"], &["43"]]);
    }
    // These workers have the stub, and cards with no id are named by index.
    let twins = (1..=4).fold(Machine::named("four-mi210"), |machine, nth| {
        machine.without(&format!("kfd.{nth}.unique_id"))
    });
    let bed = twins.on(runtime).config("skip-gpus = '63:00.0'\nhide = 'e3:00.0'");
    assert_eq!(buses(&serve(&bed, "clsteer run")), [&["43", "c3"][..], &["43"], &["c3"]]);
}
