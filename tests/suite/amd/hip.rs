//! Under `run`, HIP and OpenCL get the same GPUs in the same order.

use serde_json::Value;

use super::{IGPU, XTX, desktop};
use crate::bed::*;
use crate::command::lease::Job;

for_each_runtime!(
    run_hides_orders_and_pins,
    an_index_is_applied_once_and_a_nested_run_chooses_within,
    leases_and_ranks_give_hip_one_gpu_each,
    a_show_about_opencl_lifts_nothing_for_hip,
    the_users_own_list_keeps_its_gpus_and_their_order,
    an_index_does_not_count_a_chip_that_the_runtime_drops,
    partitions_are_told_apart,
    the_global_override_is_set_where_it_serves_all,
    an_exempt_gpu_is_shown_only_alone,
    an_nvidia_card_does_not_empty_hip,
);

/// The buses of each list of labels.
pub fn buses(lists: &Value) -> Vec<Vec<String>> {
    let bus = |label: &Value| label.as_str().unwrap().rsplit('@').next().unwrap().to_owned();
    let of_list = |list: &Value| list.as_array().unwrap().iter().map(bus).collect();
    lists.as_array().unwrap().iter().map(of_list).collect()
}

/// Both APIs list these buses, whichever of them starts first.
#[track_caller]
fn both_get(bed: &Bed, command: &str, expected: &[&str]) {
    for steps in ["hip devices", "devices hip"] {
        let seen = bed.clsteer(&format!("{command} -- PROBE {steps}")).expect(0).json();
        assert_eq!(buses(&seen), [expected, expected], "{steps}");
    }
}

fn run_hides_orders_and_pins(runtime: Runtime) {
    both_get(&desktop(runtime), "run --hide integrated", &["03"]);
    both_get(&desktop(runtime), "run --only 0", &["03"]);
    let bed = amd(runtime, "four-mi210");
    both_get(&bed, "run", &["43", "63", "c3", "e3"]);
    both_get(&bed, "run --only e3:00.0,43:00.0", &["e3", "43"]);
    let unsteered = bed.clsteer("run --apis opencl --only e3:00.0 -- PROBE devices hip");
    assert_eq!(buses(&unsteered.expect(0).json())[1], ["63", "43", "e3", "c3"]);
    bed.clsteer("run --only 44:00.0 -- true").expect(1);
}

fn an_index_is_applied_once_and_a_nested_run_chooses_within(runtime: Runtime) {
    let bed = amd(runtime, "four-mi210");
    both_get(&bed, "run --hide 0", &["63", "c3", "e3"]);
    both_get(&bed, "run --only 2,3 -- CLSTEER run --only 1", &["e3"]);
    bed.clsteer("run --only 2,3 -- CLSTEER run --only 43:00.0 -- true").expect(1);
    both_get(&bed.env("CLSTEER_ONLY", "3,1"), "run", &["e3", "63"]);
}

fn leases_and_ranks_give_hip_one_gpu_each(runtime: Runtime) {
    let bed = amd(runtime, "four-mi210").env("CLSTEER_LOCKS", "locks");
    let mut holder = Job::hold(&bed, "--lease");
    assert_eq!(holder.gpus, "0000:43:00.0");
    both_get(&bed, "run --lease", &["63"]);
    both_get(&bed, "run --hide 63:00.0 --lease=2", &["c3", "e3"]);
    holder.kill();
    both_get(&bed.env("LOCAL_RANK", "2"), "run --per-rank", &["c3"]);
}

fn a_show_about_opencl_lifts_nothing_for_hip(runtime: Runtime) {
    let bed = desktop(runtime).config("hide = 'integrated'");
    both_get(&bed, "run --show duplicate", &["03"]);
    let seen = bed.clsteer("run --show driver=rocm -- PROBE hip devices").expect(0).json();
    check!(seen, [[XTX], [XTX, IGPU]]);
}

/// What HIP lists without clsteer, and then under this command.
fn bare_and_under(bed: Bed, command: &str) -> Vec<Vec<String>> {
    let bed = bed.mode(Mode::Absent);
    let steered = bed.clsteer(&format!("{command} -- PROBE hip")).expect(0).json();
    buses(&serde_json::json!([bed.probe("hip").json(), steered]))
}

fn the_users_own_list_keeps_its_gpus_and_their_order(runtime: Runtime) {
    // The kernel's order is 63, 43, e3, c3.
    for name in ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] {
        let bed = amd(runtime, "four-mi210").env(name, "2,0,3");
        assert_eq!(bare_and_under(bed, "run"), [["e3", "63", "c3"]; 2], "{name}");
    }
    // vLLM refuses to start if these two differ, and Ray if HIP's is missing.
    let bed = amd(runtime, "four-mi210").env("CUDA_VISIBLE_DEVICES", "2,3");
    let lists = bed.clsteer("run --only c3:00.0 printenv HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES");
    assert_eq!(lists.expect(0).stdout, "0\n0\n");
    both_get(&bed, "run --only c3:00.0", &["c3"]);
}

fn an_index_does_not_count_a_chip_that_the_runtime_drops(runtime: Runtime) {
    let machine = Machine::named("four-mi210").with_chip("63", "1002:7fff", 630000);
    let bed = || machine.on(runtime).env("HIP_VISIBLE_DEVICES", "1,0");
    assert_eq!(bare_and_under(bed(), "run"), [["e3", "43"]; 2]);
    assert_eq!(bare_and_under(bed(), "run --hide 43:00.0")[1], ["e3"]);
    assert_eq!(bare_and_under(bed(), "run --hide c3:00.0")[1], ["e3", "43"]);
}

fn partitions_are_told_apart(runtime: Runtime) {
    let bed = amd(runtime, "mi300x-partitions").unset("HSA_OVERRIDE_GFX_VERSION");
    bed.clsteer("env --only 05:00.1").expect(0).says(&["export ROCR_VISIBLE_DEVICES=1"]);
    both_get(&bed, "run --only 05:00.1", &["05"]);
}

/// ollama goes by that one alone.
fn the_global_override_is_set_where_it_serves_all(runtime: Runtime) {
    let machine = Machine::named("raphael-xtx").with_chip("03", "1002:73df", 100301);
    let bed = machine.without("environment").on(runtime).config("hide = 'integrated'");
    let bed = bed.env("CLSTEER_OVERRIDE", "gfx1031 as gfx1030");
    assert_eq!(bed.clsteer("run printenv HSA_OVERRIDE_GFX_VERSION").expect(0).stdout, "10.3.0\n");
    let seen = bed.clsteer("run -- PROBE hip launch:03 devices").expect(0).json();
    check!(seen, [["gfx1030@03"], 0, ["gfx1031@03"]]);
}

fn an_exempt_gpu_is_shown_only_alone(runtime: Runtime) {
    let bed = amd(runtime, "raphael-xtx");
    let seen = |line| bed.clsteer(line).expect(0).json();
    check!(seen("run -- PROBE launch:03 hip targets"), [0, [XTX], [XTX, IGPU]]);
    check!(seen("run --only igpu -- PROBE hip launch:15"), [[IGPU], 0]);
    check!(seen("run --hide incompatible -- PROBE hip devices"), [[XTX], [XTX]]);
    bed.clsteer("list").expect(0).says(&["not in HIP beside a GPU that keeps the override"]);
}

fn an_nvidia_card_does_not_empty_hip(runtime: Runtime) {
    let card = "address = '0000:41:00.0'\naccess = 'allowed'\nuuid = '41414141-4141-4141-4141-414141414141'";
    let machine = Machine::named("raphael-xtx").without("environment");
    let bed = machine.set("nvidia", vec![card.parse::<toml::Table>().unwrap()]).on(runtime);
    // The simulator leaves /proc alone.
    let sysfs = bed.path("sys");
    let bed = bed.env("CLSTEER_SYSFS", sysfs);
    bed.clsteer("env --hide 41:00.0").expect(0).says(&["CUDA_VISIBLE_DEVICES=''"]);
    both_get(&bed, "run --hide 41:00.0", &["03", "15"]);
    both_get(&bed, "run --only 41:00.0,03:00.0", &["03"]);
    check!(bed.clsteer("run --only 41:00.0 -- PROBE hip").expect(0).json(), []);
    let unsteered = bed.clsteer("run --apis cuda --hide 41:00.0 -- PROBE hip");
    check!(unsteered.expect(0).json(), [IGPU, XTX]);

    // NVIDIA's variable for Vulkan would hide every other GPU.
    let preferring = bed.clsteer("run --order 41:00.0 env").expect(0);
    assert!(!preferring.says(&["__NV_PRIME_RENDER_OFFLOAD=1"]).stdout.contains("NVIDIA_only"));
}
