//! A server that hands GPUs to its workers as ollama does.

use super::hip::buses;
use super::{IGPU, XTX, desktop};
use crate::bed::*;

for_each_runtime!(each_worker_gets_the_gpu_that_the_server_listed);

/// Prints the server's list of GPUs, and then each worker's.
///
/// A worker gets its GPU's entry of the inherited `ROCR_VISIBLE_DEVICES`, or else its position.
/// With `VALIDATES` set, as from ollama 0.30 on, each GPU is first tested under its position alone,
/// and gets no worker unless that names the same GPU.
pub const SERVER: &str = r#"
    listed=$("$PROBE" none hip)
    echo "$listed"
    position=0
    for gpu in $(echo "$listed" | tr '[,]' ' '); do
        entry=$(echo "$ROCR_VISIBLE_DEVICES," | cut -d, -f$((position + 1)))
        if [ -z "$VALIDATES" ] || [ "$(ROCR_VISIBLE_DEVICES=$position "$PROBE" none hip)" = "[$gpu]" ]; then
            ROCR_VISIBLE_DEVICES=${entry:-$position} "$PROBE" none hip
        fi
        position=$((position + 1))
    done
"#;

fn each_worker_gets_the_gpu_that_the_server_listed(runtime: Runtime) {
    let serve = |bed: &Bed, start: &str| {
        write(&bed.path("server"), SERVER);
        bed.in_shell(&format!("{start} sh -e server")).json()
    };
    let desktop = desktop(runtime).config("hide = 'integrated'");
    let node = amd(runtime, "four-mi210").config("only = ['c3:00.0', '43:00.0']");
    check!(serve(&desktop, "clsteer run"), [[XTX], [XTX]]);
    assert_eq!(buses(&serve(&node, "clsteer run")), [&["c3", "43"][..], &["c3"], &["43"]]);

    // No mask that renumbers passes the validation, so a login exports none.
    check!(serve(&desktop, "VALIDATES=1 clsteer run"), [XTX]);
    check!(serve(&desktop, "log_in; VALIDATES=1"), [[IGPU, XTX], [IGPU], [XTX]]);
    let card_first = amd(runtime, "xtx-raphael").config("hide = 'integrated'");
    check!(serve(&card_first, "log_in; VALIDATES=1"), [[XTX], [XTX]]);

    // These workers have the stub, and cards with no id are named by index.
    let twins = (1..=4).fold(Machine::named("four-mi210"), |machine, nth| {
        machine.without(&format!("kfd.{nth}.unique_id"))
    });
    let bed = twins.on(runtime).config("skip-gpus = '63:00.0'\nhide = 'e3:00.0'");
    assert_eq!(buses(&serve(&bed, "clsteer run")), [&["43", "c3"][..], &["43"], &["c3"]]);
}
