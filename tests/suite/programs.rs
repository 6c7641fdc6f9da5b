//! Unmodified programs on the pinned one of PoCL's two devices.

use crate::bed::*;

/// Runs `test` with each device pinned in turn, giving it the name of that one and of the other.
fn on_each_device(test: impl Fn(&Bed, &str, &str)) {
    let devices = real(RealDriver::Pocl3).mode(Mode::Absent).see("devices");
    let [a, b] = [0, 1].map(|nth| devices[nth].as_str().unwrap());
    for (pinned, other, mode) in [(a, b, Mode::First), (b, a, Mode::Last)] {
        test(
            &real(RealDriver::Pocl3).mode(mode).config(format!("only = 'name=\"{pinned}\"'")),
            pinned,
            other,
        );
    }
}

#[track_caller]
fn mentions_only(output: Output, pinned: &str, other: &str) {
    let text = output.stdout + &output.stderr;
    assert!(text.contains(pinned) && !text.contains(other), "{text}");
}

#[test]
fn clinfo() {
    on_each_device(|bed, pinned, other| {
        mentions_only(bed.command("clinfo").run().expect(0), pinned, other)
    });
}

#[test]
fn hashcat() {
    on_each_device(|bed, pinned, other| {
        mentions_only(bed.command("hashcat").arg("-I").run().expect(0), pinned, other)
    });
}

#[test]
fn pyopencl() {
    let script = "import numpy, pyopencl, pyopencl.array\n\
                  context = pyopencl.create_some_context(False)\n\
                  x = pyopencl.array.arange(pyopencl.CommandQueue(context), 100, dtype=numpy.int32)\n\
                  print([d.name for p in pyopencl.get_platforms() for d in p.get_devices()], (x * x).get().sum())\n";
    on_each_device(|bed, pinned, _| {
        assert_eq!(
            bed.command("python3").args(["-c", script]).run().expect(0).stdout,
            format!("['{pinned}'] 328350\n")
        );
    });
}

#[test]
fn ffmpeg() {
    let transpose = |bed: &Bed, device: &str, filter: &str| {
        let line = format!(
            "-v verbose {device}-f lavfi -i testsrc=size=64x48 -frames:v 2 -vf format=yuv420p,{filter} -f md5 -"
        );
        bed.command("ffmpeg").args(line.split(' ')).run()
    };
    let (device, filter) = (
        "-init_hw_device opencl=o -filter_hw_device o ",
        "hwupload,transpose_opencl,hwdownload,format=yuv420p",
    );
    let bare = real(RealDriver::Pocl3).mode(Mode::Absent);
    assert_ne!(transpose(&bare, device, filter).says(&["More than one matching device"]).code, 0);
    let expected = transpose(&bare, "", "transpose").expect(0).stdout;
    on_each_device(|bed, pinned, other| {
        let output = transpose(bed, device, filter).expect(0);
        assert_eq!(output.stdout, expected);
        mentions_only(output, pinned, other);
    });
}

#[test]
fn a_library_that_was_built_beside_the_command_has_none_of_its_code() {
    let symbols = std::process::Command::new("nm").arg("-C").arg(built("libclsteer.so")).run();
    let symbols = symbols.expect(0).stdout;
    assert!(symbols.contains("clsteer::opencl::"));
    assert_eq!(symbols.lines().find(|line| line.contains("clsteer::cli::")), None);
}

#[test]
fn the_library_links_no_loader_and_exports_only_its_entry_points() {
    let dynamic = std::process::Command::new("readelf").arg("-dW").arg(library()).run().expect(0);
    assert!(!dynamic.says(&["[libclsteer.so]", "NODELETE", "SYMBOLIC"]).stdout.contains("OpenCL"));
    let symbols = std::process::Command::new("nm")
        .args(["-D", "--defined-only", "-j"])
        .arg(library())
        .env("LC_ALL", "C")
        .run();
    let exported = "HSA_AMD_TOOL_PRIORITY OnLoad clGetExtensionFunctionAddress clGetLayerInfo \
                    clGetPlatformInfo clIcdGetPlatformIDsKHR clInitLayer \
                    clInitLayerWithProperties clsteer_hook_amd_runtimes clsteer_marker clsteer_negotiate_vulkan";
    assert_eq!(symbols.stdout.split_whitespace().collect::<Vec<_>>().join(" "), exported);
}
