//! Which GPU unmodified programs take, and what they compute. Only trixie's root has them.

use std::fs;

use crate::amd::{IGPU, XTX, desktop};
use crate::bed::*;

/// Runs a program without clsteer, with it, and with the iGPU hidden. `gpus` picks the GPUs that it
/// names out of each output.
fn three_ways(line: &[&str], gpus: impl Fn(&str) -> Vec<String>) -> serde_json::Value {
    three_ways_on(|| desktop(Runtime::Trixie), line, gpus)
}

fn three_ways_on(
    bed: impl Fn() -> Bed,
    line: &[&str],
    gpus: impl Fn(&str) -> Vec<String>,
) -> serde_json::Value {
    let beds = [bed().mode(Mode::Absent), bed(), bed().config("hide = 'integrated'")];
    let outputs = beds.map(|bed| bed.command(line[0]).args(&line[1..]).run().expect(0));
    serde_json::json!(outputs.map(|output| gpus(&(output.stdout + &output.stderr))))
}

/// The rest of each line that has this label.
fn after(label: &str, text: &str) -> Vec<String> {
    text.lines().filter_map(|line| Some(line.split_once(label)?.1.trim().to_owned())).collect()
}

#[test]
fn clinfo() {
    let addresses = |text: &str| after("Device Topology (AMD)", text);
    let (igpu, xtx) = ("PCI-E, 0000:15:00.0", "PCI-E, 0000:03:00.0");
    check!(three_ways(&["clinfo"], addresses), [[igpu, xtx], [xtx, igpu], [xtx]]);
}

#[test]
fn pyopencl() {
    let script = "import pyopencl\n\
                  for device in pyopencl.create_some_context(False).devices:\n    \
                      print('takes', device.name)";
    let taken = three_ways(&["python3", "-c", script], |text| after("takes", text));
    check!(taken, [["gfx1036"], ["gfx1100"], ["gfx1100"]]);
}

#[test]
fn pyopencl_computes_the_right_numbers_only_with_clsteer() {
    let script = r#"
import numpy, pyopencl as cl
context = cl.create_some_context(False)
queue = cl.CommandQueue(context)
program = cl.Program(context, """kernel void saxpy(global const float *x, global float *y, float a) {
    int i = get_global_id(0);
    y[i] = a * x[i] + y[i];
}""").build()
x = numpy.arange(1, 321, dtype=numpy.float32)
y = 1000 - x
buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in (x, y)]
program.saxpy(queue, x.shape, (64,), *buffers, numpy.float32(3))
result = numpy.empty_like(y)
cl.enqueue_copy(queue, result, buffers[1])
print(sum(result == 3 * x + y), "of", len(result))
"#;
    let run = |bed: &Bed| bed.command("python3").args(["-c", script]).run();
    let faults = |bed: &Bed| {
        run(bed).expect(128 + libc::SIGABRT);
        let last = bed.take_dispatches().pop().unwrap();
        assert!(last.faulted && last.gpu == IGPU, "{last:?}");
    };
    let computes_on = |bed: &Bed, gpu: &str| {
        assert_eq!(run(bed).expect(0).stdout.trim(), ALL_RIGHT);
        assert_eq!(bed.take_saxpy_gpus(), [gpu]);
    };
    let bed = amd(Runtime::Trixie, "raphael-xtx").executing().mode(Mode::Absent);
    faults(&bed);
    let bed = bed.mode(Mode::First);
    computes_on(&bed, XTX);
    let bed = bed.config("only = 'integrated'");
    computes_on(&bed, IGPU);
    faults(&bed.env("CLSTEER_DISABLE", "1"));
}

/// One cache serves the iGPU without clsteer, with its name repaired, and then with its native ISA.
#[test]
fn pyopencl_never_loads_a_kernel_that_was_cached_under_the_override() {
    let script = r#"
import pyopencl as cl, re
igpu = next(d for d in cl.get_platforms()[0].get_devices() if d.max_compute_units == 1)
program = cl.Program(cl.Context([igpu]), "kernel void k() {}").build(cache_dir="cache")
target = re.search(rb"amdhsa--(gfx\d+)", program.binaries[0])[1].decode()
print(target, "cached" if program._build_duration_info[1] else "built")
"#;
    let build = |bed: &Bed| bed.command("python3").args(["-c", script]).run().expect(0).stdout;
    let bed = amd(Runtime::Trixie, "raphael-xtx").mode(Mode::Absent);
    assert_eq!([build(&bed), build(&bed)], ["gfx1100 built\n", "gfx1100 cached\n"]);
    let bed = bed.mode(Mode::First).config("override = 'keep'");
    assert_eq!(build(&bed), "gfx1100 built\n");
    let bed = bed.config("");
    assert_eq!([build(&bed), build(&bed)], ["gfx1036 built\n", "gfx1036 cached\n"]);
}

#[test]
fn ffmpeg() {
    let line = |device| {
        format!("-v verbose -init_hw_device {device} -f lavfi -i nullsrc -frames:v 1 -f null -")
    };
    let first = format!("ffmpeg {}", line("opencl=o:0.0"));
    let label = format!("0.0: {AMD} /");
    let taken = three_ways(&first.split(' ').collect::<Vec<_>>(), |text| after(&label, text));
    check!(taken, [["gfx1036"], ["gfx1100"], ["gfx1100"]]);

    // With no device named, it refuses to choose between two.
    let any = |bed: Bed| bed.command("ffmpeg").args(line("opencl=o").split(' ')).run();
    let refused = any(desktop(Runtime::Trixie).mode(Mode::Absent));
    assert_ne!(refused.says(&["More than one matching device"]).code, 0);
    any(desktop(Runtime::Trixie).config("hide = 'integrated'")).expect(0).says(&["/ gfx1100"]);
}

#[test]
fn hashcat() {
    let listed = three_ways(&["hashcat", "-I"], |text| after("PCI.Addr.BDF...:", text));
    check!(listed, [["15:00.0", "03:00.0"], ["03:00.0", "15:00.0"], ["03:00.0"]]);
}

/// It looks for HIP under the name that only the development package has.
#[test]
fn hashcat_reaches_no_other_gpu_through_hip() {
    let bed = desktop(Runtime::Trixie).config("hide = 'integrated'\napis = 'all'");
    let link = "ln -s /usr/lib/*/libamdhip64.so.5 libamdhip64.so";
    bed.bare_command("sh").args(["-c", link]).run().expect(0);
    let directory = bed.path("");
    let bed = bed.env("LD_LIBRARY_PATH", directory);
    let listed = |start: &str| {
        let output =
            bed.in_shell(&format!("{start} hashcat -I")).says(&["HIP Info", "OpenCL Info"]);
        [after("PCI.Addr.BDFe..:", &output.stdout), after("PCI.Addr.BDF...:", &output.stdout)]
    };
    assert_eq!(listed("")[0], ["0000:15:00.0", "0000:03:00.0"]);
    for start in ["clsteer run", "clsteer run --only 0", "log_in;"] {
        assert_eq!(listed(start), [["0000:03:00.0"], ["03:00.0"]], "{start}");
    }
}

const DARKTABLES_PROGRAMS: &str = "/usr/share/darktable/kernels/programs.conf";

/// It tries each GPU in turn. Its list of programs is emptied, as they take long to build.
#[test]
fn darktable() {
    let bed = || {
        let bed = desktop(Runtime::Trixie);
        let empty = bed.path("programs.conf");
        write(&empty, "");
        bed.with_mounts(vec![(empty, DARKTABLES_PROGRAMS.into())])
    };
    let tried = |text: &str| after("CANONICAL NAME:", text);
    let [igpu, xtx] =
        ["gfx1036", "gfx1100"].map(|name| format!("amdacceleratedparallelprocessing{name}"));
    check!(three_ways_on(bed, &["darktable-cltest"], tried), [[igpu, xtx], [xtx, igpu], [xtx]]);
}

#[test]
fn darktables_kernels_all_build_for_the_igpus_native_isa() {
    let bed = amd(Runtime::Trixie, "raphael-xtx").config("only = 'integrated'");
    bed.command("darktable-cltest").run().expect(0).says(&["is AVAILABLE and ENABLED"]);

    let list = bed.command("cat").arg(DARKTABLES_PROGRAMS).run().expect(0).stdout;
    let programs: Vec<_> = list.split_whitespace().filter(|word| word.ends_with(".cl")).collect();
    assert!(programs.len() > 30, "{list}");
    let mut caches = bed.path("home/.cache/darktable").read_dir().unwrap().flatten();
    let cache = caches.find(|entry| entry.file_name().to_string_lossy().contains("kernels"));
    let cache = cache.unwrap().path();
    for program in programs {
        let code = fs::read(cache.join(format!("{program}.bin"))).unwrap();
        assert!(memchr::memmem::find(&code, b"amdhsa--gfx1036").is_some(), "{program}");
    }
}
