use super::HOSTILE;
use crate::bed::*;

/// The ids of the problems are these, and the text has these parts.
#[track_caller]
pub fn finds(bed: &Bed, ids: &[&str], parts: &[&str]) -> Output {
    let report = bed.clsteer("doctor --json").expect(i32::from(!ids.is_empty())).json();
    let findings = report["findings"].as_array().unwrap();
    assert!(
        findings.iter().all(|finding| finding["cause"] != "" && finding["fix"][0].is_string()),
        "{report:#}"
    );
    let problems = findings.iter().filter(|finding| finding["severity"] == "problem");
    assert_eq!(
        problems.map(|finding| finding["id"].as_str().unwrap()).collect::<Vec<_>>(),
        ids,
        "{report:#}"
    );
    bed.clsteer("doctor").expect(i32::from(!ids.is_empty())).quiet().says(parts)
}

/// What `doctor` printed, without what depends on the machine that runs the tests.
fn screen(output: Output) -> String {
    let text = output.stdout.replace(built("clsteer").to_str().unwrap(), "clsteer");
    let vulkan_row = text.find("Vulkan ").unwrap()..text.find("OpenGL ").unwrap();
    text.replace(&text[vulkan_row], "").replace("Inside:  a container\n", "")
}

/// Pastes the fix of every problem into a shell in which `sudo` only runs its command.
fn paste_fixes(bed: &Bed) {
    let report = bed.clsteer("doctor --json").expect(1).json();
    let problems = report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|finding| finding["severity"] == "problem");
    let lines = problems.flat_map(|finding| finding["fix"].as_array().unwrap());
    let script: Vec<&str> = lines.map(|line| line.as_str().unwrap()).collect();
    bed.bare_command("sh")
        .args(["-ec", &format!("sudo() {{ \"$@\"; }}\n{}", script.join("\n"))])
        .run()
        .expect(0);
}

fn with_driver(text: &str) -> Bed {
    let mut bed = bed("two-xtx");
    bed.drivers.push(text.into());
    bed
}

#[test]
fn a_healthy_machine_has_no_problem_installed_or_not() {
    insta::assert_snapshot!("doctor_healthy", screen(finds(&bed("two-xtx"), &[], &[])));
    finds(&bed("two-xtx").mode(Mode::Exclusive), &[], &["No problem found"]);
    finds(&bed("two-xtx").mode(Mode::Absent), &[], &["Note: clsteer is not installed"]);
    finds(
        &bed("two-xtx").mode(Mode::Absent).config("hide = '03:00.0'"),
        &["not-installed"],
        &["clsteer install"],
    );
    finds(&Machine::default().bed(), &["no-driver"], &["apt install"]);
}

#[test]
fn an_igpu_that_must_keep_the_override_is_to_be_hidden_and_never_given_its_own_variable() {
    let bed = bed("xtx-raphael");
    insta::assert_snapshot!(
        "doctor_override",
        screen(finds(&bed, &["incompatible-override"], &[]))
    );
    // With the iGPU's own ISA in sight, HIP would fail on the card too.
    assert!(!bed.clsteer("doctor").expect(1).stdout.contains("HSA_OVERRIDE_GFX_VERSION_"));
    // OpenCL's programs need no more than the library.
    finds(&bed.config("apis = 'opencl'"), &[], &[]).gives("OpenCL", &["(03:00.0)"]);
}

#[test]
fn variables_that_silently_leave_no_device_are_named() {
    let empty =
        || Machine::named("xtx-raphael").without("platform.0.device").without("environment").bed();
    for (value, fix) in [
        ("", "unset HSA_OVERRIDE_GFX_VERSION"),
        ("11.0", "VERSION=11.0.0"),
        ("gfx1100", "VERSION=11.0.0"),
        // Spelt rightly, it would fit no GPU here.
        ("gfx90a", "unset HSA_OVERRIDE_GFX_VERSION"),
    ] {
        finds(
            &empty().env("HSA_OVERRIDE_GFX_VERSION", value),
            &["malformed-override"],
            &["three decimal numbers", fix],
        );
    }
    finds(
        &empty().env("ROCR_VISIBLE_DEVICES", "1").env("GPU_DEVICE_ORDINAL", "1"),
        &["clashing-filters"],
        &["unset GPU_DEVICE_ORDINAL"],
    );
    finds(
        &empty().env("ROCR_VISIBLE_DEVICES", ""),
        &["variable-hides-gpus"],
        &["unset ROCR_VISIBLE_DEVICES"],
    );
}

#[test]
fn a_gpu_that_no_driver_shows_is_named() {
    let machine = Machine::named("two-xtx").without("platform.0.device.0");
    finds(
        &machine.bed(),
        &["gpu-without-driver"],
        &["(c3:00.0), and no OpenCL driver shows it", "RUSTICL_ENABLE=radeonsi"],
    );
    finds(&machine.bed().env("ROCR_VISIBLE_DEVICES", "1"), &[], &["ROCR_VISIBLE_DEVICES is set"]);
    let without_intels = Machine::named("intel-and-nvidia").without("platform.0");
    finds(
        &without_intels.without("platform.0.device").without("pci.2").without("pci.1").bed(),
        &["gpu-without-driver"],
        &["intel"],
    );
}

#[test]
fn a_report_of_a_real_runtime_shows_each_api() {
    let bed = Machine::default().bed().env("CLSTEER_HIDE", "integrated");
    write(&bed.path("report"), include_str!("../../released/machine-0.3.toml"));
    let output = bed.clsteer("doctor --machine report").expect(1).quiet();
    let text = output.stdout.replace(built("clsteer").to_str().unwrap(), "clsteer");
    insta::assert_snapshot!("doctor_report", text);
}

#[test]
fn twins_with_no_address_get_their_candidates() {
    finds(&bed("impossible-topology"), &[], &["is 0000:05:00.0 or 0000:06:00.0"]);
}

#[test]
fn a_user_outside_the_render_group_is_told() {
    let bed = Machine::named("two-xtx").without("platform.0.device").bed();
    let nodes = ["dev/kfd", "dev/dri/renderD128", "dev/dri/renderD129"].map(|node| bed.path(node));
    nodes.iter().for_each(|node| write(node, ""));
    let line = bed.clsteer_line("doctor");
    // That user may not be able to reach the library in the build directory.
    std::fs::copy(library(), bed.path("libclsteer.so")).unwrap();
    write(&bed.path("vendors/vendor0.icd"), bed.path("libclsteer.so").to_str().unwrap());
    let mut doctor = bed.unprivileged(&line);
    nodes.iter().zip([0o666, 0o666, 0]).for_each(|(node, mode)| set_mode(node, mode));
    doctor.run().expect(1).says(&[
        "may not open /dev/dri/renderD129",
        "sudo usermod -aG",
        "1 problem.",
    ]);
    std::fs::remove_dir_all(bed.path("dev/dri")).unwrap();
    finds(&bed, &["missing-device-node"], &["--device /dev/dri/renderD128"]);
}

#[test]
fn libraries_that_do_not_load_get_their_cause() {
    finds(
        &with_driver("/opt/gone/libamdocl64.so"),
        &["missing-library"],
        &["/opt/gone/libamdocl64.so", "sudo mv"],
    );
    finds(&with_driver("libm.so.6"), &["useless-icd"], &["not an OpenCL driver"]);
    finds(&with_driver("\n"), &["useless-icd"], &["names no library"]);

    // A driver built against a libstdc++ with a newer symbol version than the machine's.
    let bed = with_driver("./libdriver.so");
    write(&bed.path("newer.map"), "GLIBCXX_9.9.99 { global: newer; };");
    write(&bed.path("newer.c"), "void newer(void) {}");
    write(&bed.path("driver.c"), "void newer(void); void use(void) { newer(); }");
    let build = |soname: &str| {
        let cc = |line: &str| {
            bed.command("cc").args(["-shared", "-fPIC"]).args(line.split(' ')).run().expect(0)
        };
        cc(&format!("newer.c -o newer -Wl,--version-script=newer.map,-soname,{soname}"));
        cc("driver.c newer -o libdriver.so");
    };
    build("libstdc++.so.6");
    finds(&bed, &["old-libstdc++"], &["GLIBCXX_9.9.99", "needs a newer libstdc++"]);
    build("libneeded.so.3");
    finds(&bed, &["missing-dependency"], &["apt-file search libneeded.so.3"]);

    crate::discovery::write_32_bit_library(&bed.path("libdriver.so"));
    finds(&bed, &[], &[]);
}

#[test]
fn stale_doubled_and_malformed_files_are_fixed_by_pasting_the_fixes() {
    let bed = bed("twins-and-raven2");
    let vendors = bed.path(HOSTILE);
    let files = [
        ("a", bed.drivers[0].replace('\n', "\r\n")),
        ("b", bed.drivers[1].clone()),
        ("c", bed.drivers[1].replace("/lib/", "/lib/./")),
    ];
    for (name, text) in files
        .into_iter()
        .chain([("d", HOSTILE.replace(" #", "")), ("e", library().display().to_string())])
    {
        write(&vendors.join(format!("{name}.icd")), text);
    }
    let bed = bed.env("OCL_ICD_VENDORS", vendors).config("hide = 'duplicate'");
    finds(&bed, &["malformed-icd", "doubled-icd", "missing-library"], &["a CR", "listed twice"]);
    paste_fixes(&bed);
    finds(&bed, &[], &[]);
    assert!(!bed.path("harmed").exists());
}

#[test]
fn a_driver_that_crashes_or_hangs_is_named_until_it_is_kept_out() {
    let crashing = || Machine::named("clover-and-rocm").faulty(0, "aborts-on-load").bed();
    finds(
        &crashing(),
        &["driver-crashes"],
        &["libMesaOpenCL.so.1", "SIGABRT", "--skip-drivers clover", "clsteer install --exclusive"],
    );
    finds(&crashing().config("skip-drivers = 'clover'"), &["driver-crashes"], &[]);
    finds(
        &crashing().config("skip-drivers = 'clover'").mode(Mode::Exclusive),
        &[],
        &["It is skipped"],
    );
    let hanging = Machine::named("clover-and-rocm")
        .faulty(0, "hangs")
        .bed()
        .env("CLSTEER_PROBE_TIMEOUT", "3");
    hanging.clsteer("doctor").expect(1).says(&["libMesaOpenCL.so.1", "hangs when it starts"]);
}

#[test]
fn a_driver_that_crashes_only_beside_another_is_found_with_that_one() {
    let mut machine =
        Machine::named("clover-and-rocm").set("platform.0.fake.crashes_beside", "libamdocl64");
    machine.list("platform").extend(Machine::named("intel-and-nvidia").list("platform").clone());
    let bed = machine.bed();
    finds(
        &bed,
        &["driver-conflict"],
        &["libMesaOpenCL.so.1", "libamdocl64.so", "fail in one process", "--skip-drivers clover"],
    );
    assert!(!bed.clsteer("doctor").expect(1).stdout.contains("libigdrcl"));
}

#[test]
fn a_broken_config_and_an_idle_rule_are_found() {
    finds(
        &bed("two-xtx").config("\nhid = 1"),
        &["broken-config"],
        &["config.toml:2", "did you mean `hide`?", "+2 "],
    );
    finds(
        &bed("two-xtx").config("hide = 'igpu'"),
        &["rule-matches-nothing"],
        &["hide `integrated`", "config.toml:1"],
    );
    finds(
        &bed("two-xtx").env("CLSTEER_ONLY", "cpu"),
        &["rule-matches-nothing"],
        &["unset CLSTEER_ONLY"],
    );
    finds(&bed("two-xtx").config("hide = 'gpu'"), &["all-hidden"], &[]);
}

#[test]
#[ignore = "needs conda-forge"]
fn a_loader_without_layers_is_a_problem_only_with_platforms_to_order() {
    for loader in [Loader::OclIcd22, Loader::Nvidia] {
        let under_loader = |machine| {
            bed(machine)
                .env("LD_LIBRARY_PATH", std::path::Path::new(&loader.path()).parent().unwrap())
        };
        finds(&under_loader("two-xtx"), &[], &["has no layers"]);
        let bed = under_loader("intel-and-nvidia");
        finds(&bed, &["loader-without-layers"], &["has no layers", "clsteer install --exclusive"]);
        finds(&bed.mode(Mode::Exclusive), &[], &[]);
    }
}

#[test]
fn a_conda_environment_needs_its_own_install() {
    let bed = bed("two-xtx");
    let prefix = bed.path("conda");
    write(&prefix.join("lib/libOpenCL.so.1"), "");
    let bed = bed.env("CONDA_PREFIX", prefix);
    finds(
        &bed,
        &["conda-not-reached"],
        &["a system install of clsteer does not reach", "clsteer install --prefix"],
    );
    bed.clsteer("install --prefix conda").expect(0);
    finds(&bed, &[], &[]);
}

#[test]
fn with_only_a_wheels_hip_the_igpu_that_it_takes_first_is_the_problem() {
    let bed = Machine::named("raphael-xtx").without("platform").without("environment").bed();
    // The advice names packages of the host's distribution, so this screen has no snapshot.
    finds(&bed, &["igpu-first"], &["HIP takes the iGPU first", "hide --apis all integrated"]);
    bed.clsteer("hide --apis all integrated").expect(0);
    let mut shell = bed.command("sh");
    shell.args(["-c", r#"eval "$("$0" env --login)"; "$0" doctor"#]).arg(built("clsteer"));
    shell
        .run()
        .expect(0)
        .gives("HIP", &["(03:00.0)", "no HIP is installed)"])
        .says(&["Note: No OpenCL driver is installed"]);
}
