//! No harm to the host program, whatever it does. The stress tests are here in a short form;
//! `scripts/stress` runs them for longer.

use std::collections::BTreeSet;

use serde_json::json;

use crate::bed::*;

const STEERED: [&str; 2] = ["gfx1100@03", "gfx1036@15"];

fn the_environment_is_as_it_was(loader: Loader) {
    let machines = [
        Machine::named("xtx-raphael"),
        Machine::named("xtx-raphael").faulty(0, "no-platform"),
        Machine::default(),
    ];
    for (machine, mode) in machines.iter().flat_map(|machine| INSTALLED.map(|mode| (machine, mode)))
    {
        for layers in [None, Some(""), Some("/missing/a.so:/missing/b.so"), Some("libclsteer.so")] {
            let bed = machine.kept_bed().under(loader, mode);
            let mut probe = bed.probe_command("environment platforms environment");
            let seen = probe
                .envs(layers.map(|value| ("OPENCL_LAYERS", value)))
                .run()
                .expect(0)
                .quiet()
                .json();
            assert_eq!(seen[0], seen[2], "{mode:?} {layers:?}");
            assert!(!loader.has_layers() || !seen[1].to_string().contains("clsteer"));
        }
    }
}

fn what_a_driver_sets_meanwhile_is_kept(loader: Loader) {
    for mode in INSTALLED {
        let bed = Machine::named("xtx-raphael")
            .faulty(0, "sets-variables")
            .kept_bed()
            .under(loader, mode);
        let seen = bed.see("environment devices environment");
        let set =
            |nth: usize| -> BTreeSet<String> { serde_json::from_value(seen[nth].clone()).unwrap() };
        let added = (0..200).map(|nth| format!("FAKE_DRIVER_{nth}=1"));
        assert_eq!(set(2), set(0).into_iter().chain(added).collect());
    }
}

fn a_child_forked_after_the_platform_list_still_computes(loader: Loader) {
    for mode in INSTALLED {
        let bed = real(RealDriver::Pocl3)
            .under(loader, mode)
            .config("[[rename]]\ndevice = 'all'\nname = 'x'")
            .env("POCL_DEVICES", "pthread");
        let seen = bed.see("platforms status:Threads fork compute");
        check!(seen[1], 1);
        check!(seen[2], ["x", true]);
    }
}

fn a_child_forked_while_another_thread_sets_a_variable_gets_its_devices(loader: Loader) {
    for mode in INSTALLED {
        let bed = kept_bed("xtx-raphael").under(loader, mode).config("hide = 'igpu'");
        // Each child prints its view, and then the parent whether all got through.
        let expected = [vec![json!(["gfx1100@03"]); 20], vec![json!(true)]].concat();
        check!(bed.see("fork-during-setenv"), expected);
    }
}

fn calls_from_atexit_work(loader: Loader) {
    for mode in INSTALLED {
        let bed = kept_bed("xtx-raphael").under(loader, mode);
        check!(bed.see("at-exit"), STEERED);
        check!(bed.see("at-exit devices"), [STEERED, STEERED]);
    }
}

fn rounds() -> usize {
    std::env::var("CLSTEER_TEST_ROUNDS").map_or(12, |rounds| rounds.parse().unwrap())
}

fn stress_threads_race_the_first_call(loader: Loader) {
    let other = if loader == Loader::Wheel { Loader::Debian } else { Loader::Wheel }.path();
    let beds = [0, 1, 2, 3, 4, 5].map(|nth| {
        let mut bed = kept_bed("raphael-xtx-rocm61").under(loader, INSTALLED[nth % 3]);
        if nth >= 3 {
            std::fs::copy(library(), bed.path("lib/libcopy.so")).unwrap();
            bed.drivers.push(bed.path("lib/libcopy.so").display().to_string());
        }
        bed
    });
    for round in 0..rounds() {
        let second =
            if round / beds.len() % 2 == 1 { format!(" open:{other}") } else { String::new() };
        let seen =
            beds[round % beds.len()].see(&format!("environment open{second} race environment"));
        check!(seen[1], [STEERED]);
        assert_eq!(seen[0], seen[2]);
    }
}

fn stress_a_pin_holds_while_another_thread_changes_the_environment(loader: Loader) {
    let beds = INSTALLED.map(|mode| kept_bed("raphael-xtx-rocm61").under(loader, mode));
    let beds = beds.map(|bed| bed.config("only = 'dgpu'"));
    for round in 0..2 * rounds() {
        check!(beds[round % beds.len()].see("open churn"), ["gfx1100@03"]);
    }
}

fn stress_the_loader_is_opened_and_closed_a_thousand_times(loader: Loader) {
    for mode in INSTALLED {
        check!(kept_bed("xtx-raphael").under(loader, mode).see("reload:1000"), [STEERED]);
    }
}

fn valgrind_finds_no_error_and_no_growing_leak(loader: Loader) {
    for mode in [Mode::First, Mode::Exclusive] {
        let bed = Machine::named("raphael-xtx-rocm61")
            .faulty(0, "has-sub-devices")
            .kept_bed()
            .under(loader, mode)
            .config("hide = 'igpu'");
        let in_use = |steps: &str| {
            let mut valgrind = bed.command("valgrind");
            valgrind.arg("--error-exitcode=9").arg(format!(
                "--suppressions={}",
                repository().join("tests/valgrind.supp").display()
            ));
            let output = valgrind
                .arg(built("examples/probe"))
                .arg(loader.path())
                .args(steps.split(' '))
                .run()
                .expect(0);
            output
                .stderr
                .split("in use at exit: ")
                .nth(1)
                .unwrap()
                .lines()
                .next()
                .unwrap()
                .to_owned()
        };
        // The fake driver never frees a context, so only the first run makes any.
        in_use("reachable sub-devices");
        let steps = "platforms details gl peers vendor-function:clFakeAMD reload:3";
        assert_eq!(in_use(steps), in_use(&[steps; 5].join(" ")));
    }
}

for_each_loader!(
    the_environment_is_as_it_was,
    what_a_driver_sets_meanwhile_is_kept,
    a_child_forked_after_the_platform_list_still_computes,
    a_child_forked_while_another_thread_sets_a_variable_gets_its_devices,
    calls_from_atexit_work,
    stress_threads_race_the_first_call,
    stress_a_pin_holds_while_another_thread_changes_the_environment,
    stress_the_loader_is_opened_and_closed_a_thousand_times,
    valgrind_finds_no_error_and_no_growing_leak,
);

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build can be made to panic")]
fn a_panic_becomes_an_opencl_error() {
    let mut bed = kept_bed("xtx-raphael").env("CLSTEER_TEST_PANIC", "1");
    bed.library = built("libclsteer.so");
    let output = bed.probe("ids null-context context platforms");
    check!(output.says(&["clsteer: internal error"]).json(), [[-6], -6, [-6], [AMD]]);
}

#[test]
fn a_warning_survives_a_closed_or_broken_standard_error() {
    for how in ["closed", "pipe"] {
        let bed = kept_bed("xtx-raphael").config("hid = 1").env("CLSTEER_LOG", "info,a=b=c");
        check!(bed.see(&format!("break-stderr:{how} devices")), STEERED);
    }
}

#[test]
fn a_warning_leaves_the_hosts_own_sigpipe_pending() {
    let bed = kept_bed("xtx-raphael").config("hid = 1");
    check!(bed.see("break-stderr:pending devices has-sigpipe"), [STEERED, true]);
}

#[test]
fn an_environment_that_another_thread_is_reading_is_never_freed() {
    let bed = kept_bed("xtx-raphael");
    let mut valgrind = bed.command("valgrind");
    // After the first step the array is on the heap, where `setenv` would move it.
    valgrind.arg("--error-exitcode=9").arg(built("examples/probe")).args([
        "libOpenCL.so.1",
        "set:A=1",
        "slow-getenv",
    ]);
    check!(valgrind.run().expect(0).json(), true);
}

#[test]
fn a_missing_home_directory_is_no_mistake() {
    check!(kept_bed("xtx-raphael").unset("CLSTEER_CONFIG").unset("HOME").see("devices"), STEERED);
    check!(
        kept_bed("xtx-raphael").unset("CLSTEER_CONFIG").env("HOME", "/dev/null").see("devices"),
        STEERED
    );
}

#[test]
fn the_library_writes_no_file_and_starts_no_thread_or_signal_handler() {
    let calls = |mode| {
        let bed = kept_bed("xtx-raphael").mode(mode).config("hide = 'name=610'");
        let mut strace = bed.command("strace");
        let output = strace
            .arg("-f")
            .arg(built("examples/probe"))
            .args(["libOpenCL.so.1", "reachable"])
            .run()
            .expect(0);
        ["O_WRONLY", "O_RDWR", "O_CREAT", "mkdir(", "clone(", "clone3(", "rt_sigaction(", "write("]
            .map(|call| output.stderr.matches(call).count())
    };
    assert_eq!(calls(Mode::First), calls(Mode::Absent));
}

#[test]
fn the_constructor_touches_no_file() {
    let bed = kept_bed("xtx-raphael");
    let mut strace = bed.command("strace");
    strace.args(["-e", "trace=%file"]).arg(built("examples/probe"));
    let calls = strace.arg("none").arg(format!("load:{}", library().display())).run().expect(0);
    let (_, after_loading) =
        calls.stderr.split_once(&format!("AT_FDCWD, {:?}", library())).unwrap();
    // The dynamic linker itself asks for the size of the file that it has open.
    let is_by_name = |call: &&str| call.contains('"') && !call.contains("\"\"");
    // It also loads the parts of the C library that glibc 2.17 had apart.
    let parts = ["/etc/ld.so.cache", "/libdl.so", "/libpthread.so", "/librt.so", "/libutil.so"];
    let is_ours = |call: &&str| !parts.iter().any(|part| call.contains(part));
    assert_eq!(after_loading.lines().skip(1).filter(is_ours).find(is_by_name), None);
}

fn starting_slowly() -> Bed {
    Machine::named("xtx-raphael").faulty(0, "waits-for-host").kept_bed()
}

#[test]
fn nothing_waits_for_a_thread_that_is_starting_the_devices() {
    check!(starting_slowly().see("platforms look-up-during-start"), [[AMD], STEERED]);
    check!(starting_slowly().see("platforms fork-during-start"), [[AMD], STEERED, STEERED]);
}

#[test]
fn after_start_up_no_call_waits_for_a_fork() {
    for mode in INSTALLED {
        check!(kept_bed("xtx-raphael").mode(mode).see("fork-with-handler"), true);
    }
}

#[test]
fn a_child_inherits_no_lock_from_a_thread_that_is_writing_a_message() {
    let bed = kept_bed("xtx-raphael").env("CLSTEER_LOG", "debug");
    check!(bed.probe("platforms fork-during-message").json(), [[AMD], STEERED, true]);
}

#[test]
fn a_child_inherits_no_lock_from_a_thread_that_is_looking_for_a_library() {
    let steps = format!("platforms open:{} fork-during-walk", library().display());
    check!(kept_bed("xtx-raphael").see(&steps), [[AMD], true]);
}

#[test]
fn a_plug_ins_constructor_can_ask_for_devices_while_another_thread_logs() {
    let plug_in = compiled("plug_in.c", "plug_in.so", &["-shared", "-lOpenCL"]);
    let steps = format!("platforms load-during-start:{}", plug_in.display());
    let logging = starting_slowly().env("CLSTEER_LOG", "info").probe(&steps);
    check!(logging.says(&["name repaired"]).json(), [[AMD], 2, STEERED]);
    let warning = starting_slowly().config("only = 'cpu'").probe(&steps);
    check!(warning.warns(&["matches no visible device"]).json(), [[AMD], 0, []]);
}

#[test]
fn the_hosts_dlerror_is_not_cleared() {
    let bed = kept_bed("xtx-raphael").env("CLSTEER_LOG", "info");
    check!(bed.probe("dlerror-after-devices").says(&["name repaired"]).json(), true);
    check!(bed.see(&format!("open:{} dlerror-after-exports", library().display())), true);
}

#[test]
fn a_deeply_nested_config_is_refused_even_on_a_small_stack() {
    let nested = |depth: usize| format!("hide = {}1{}", "{a.b=".repeat(depth), "}".repeat(depth));
    let dotted =
        format!("x = {}1{}", format!("{{{}a=", "a.".repeat(70)).repeat(70), "}".repeat(70));
    for text in [nested(9), nested(79), dotted] {
        let output = kept_bed("xtx-raphael").config(text).probe("open small-stack:64");
        check!(output.warns(&["config.toml:1", "deeper than 8 levels"]).json(), STEERED);
    }
    // The deepest that we do parse fits too.
    let deepest = format!("hide = {}1{}", "{a.a.a.a.a.a.a.a=".repeat(8), "}".repeat(8));
    let output = kept_bed("xtx-raphael").config(deepest).probe("open small-stack:64");
    check!(output.warns(&["takes text in quotes"]).json(), STEERED);
}

#[test]
fn a_thread_can_be_cancelled_during_its_first_call() {
    let host = compiled("cancelled_thread.c", "cancelled_thread", &["-lOpenCL"]);
    kept_bed("xtx-raphael").command(&host).run().expect(2);
    kept_bed("xtx-raphael").command(&host).arg("during a fork").run().expect(2);
}

#[test]
fn a_host_whose_stack_cannot_be_unwound_is_steered() {
    let host = compiled("unwalkable_stack.c", "unwalkable_stack", &["-lOpenCL"]);
    kept_bed("xtx-raphael").config("hide = 'integrated'").command(&host).run().expect(1);
}

#[test]
fn the_debug_log_tells_of_the_loader_the_mode_and_each_step_of_the_join() {
    bed("impossible-topology").env("CLSTEER_LOG", "debug").probe("devices").says(&[
        "is ocl-icd, by its strings; layers: true",
        "mode: as a layer",
        "2 GPUs match what it reports",
        "1 are left by compute units",
        "its address is 0000:05:00.0 or 0000:06:00.0",
    ]);
}
