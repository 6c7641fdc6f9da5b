//! What `scripts/package` ships: a library for every distribution, and its two-file installation.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::bed::*;

/// The desktop on AMD's runtime, whose dynamic linker searches only its built-in directories.
fn without_a_linker_cache() -> Bed {
    let bed = amd(Runtime::Trixie, "raphael-xtx").with_own_system();
    for file in ["ld.so.conf", "ld.so.cache"] {
        fs::remove_file(bed.path("system/etc").join(file)).unwrap();
    }
    bed
}

/// `scripts/test` skips by this name if it has no root with AMD's runtime.
mod rocm_trixie {
    use super::*;

    #[test]
    fn the_tarball_steers_without_ldconfig() {
        let bed = without_a_linker_cache();
        check!(bed.see("devices"), ["gfx1100@15", "gfx1100@03"]);
        bed.unpack_tarball();
        check!(bed.see("devices targets"), vec![["gfx1100@03", "gfx1036@15"]; 2]);
        // The loader opens the layer by its SONAME, which no search would find.
        let log = bed.env("CLSTEER_LOG", "debug").probe("platforms").stderr;
        assert!(log.contains("started as a layer"), "{log}");
    }

    #[test]
    fn the_shipped_vulkan_manifest_names_the_tarballs_library() {
        let bed = without_a_linker_cache();
        bed.unpack_tarball();
        let manifest = fs::read(repository().join("icd/clsteer.json")).unwrap();
        let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
        let path = manifest["layer"]["library_path"].as_str().unwrap();
        bed.command("test").args(["-f", path]).run().expect(0);
    }

    #[test]
    fn unpacking_the_tarball_again_keeps_the_config_and_the_modes_of_directories() {
        let bed = without_a_linker_cache();
        bed.unpack_tarball();
        let config = bed.path("system/etc/clsteer/config.toml");
        write(&config, "hide = 'integrated'");
        let directories = ["etc", "etc/OpenCL/vendors", "usr/local/lib", "usr/local/share/doc"]
            .map(|path| bed.path("system").join(path));
        directories.iter().for_each(|path| set_mode(path, 0o1775));

        bed.unpack_tarball();
        assert_eq!(directories.map(|path| path.metadata().unwrap().mode() & 0o7777), [0o1775; 4]);
        check!(bed.see("devices"), ["gfx1100@03"]);
        let template = bed.path("system/usr/local/share/doc/clsteer/config.toml");
        assert_eq!(fs::read_to_string(template).unwrap(), include_str!("../../config/config.toml"));
    }

    #[test]
    fn a_32_bit_build_that_is_listed_first_does_not_count_as_ahead_of_amds_driver() {
        let bed = without_a_linker_cache();
        let narrow = bed.path("lib32/libclsteer.so");
        crate::discovery::write_32_bit_library(&narrow);
        let [narrow, wide] = [narrow, library()].map(|path| format!("{}\n", path.display()));
        let amd = bed.drivers[0].clone();
        for (files, is_late) in [([&narrow, &amd, &wide], true), ([&wide, &amd, &narrow], false)] {
            write_in_order(&bed.path("system/etc/OpenCL/vendors"), &files.map(String::clone));
            let report = bed.clsteer("doctor --json").stdout;
            assert_eq!(report.contains("too-late"), is_late, "{report}");
        }
    }

    #[test]
    fn install_takes_over_from_the_tarball_and_uninstall_hands_back() {
        let bed = without_a_linker_cache();
        bed.unpack_tarball();
        for command in ["install", "uninstall"] {
            bed.clsteer(command).expect(0);
            check!(bed.see("devices"), ["gfx1100@03", "gfx1036@15"]);
        }
    }
}

/// The glibc that `scripts/test` and `scripts/package` link to.
fn old_glibc() -> std::path::PathBuf {
    assert!(
        option_env!("CLSTEER_BUILD_SYSROOT").is_some(),
        "this test needs a build with CLSTEER_BUILD_SYSROOT, as scripts/test makes"
    );
    dependency(&format!("glibc-2.17/{}-conda-linux-gnu/sysroot/lib64", std::env::consts::ARCH))
}

#[test]
#[ignore = "needs conda-forge"]
fn a_pin_holds_on_glibc_2_17() {
    // conda-forge's clinfo, loader and PoCL run on that glibc too.
    let directories = [old_glibc(), dependency("ocl-icd-2.3.4/lib"), dependency("pocl-7/lib")];
    let devices = |bed: &Bed| {
        let mut linker = bed.command(old_glibc().join("ld-2.17.so"));
        linker.arg("--library-path").arg(std::env::join_paths(&directories).unwrap());
        let list = linker.arg(dependency("clinfo/bin/clinfo")).arg("--list").run().expect(0).stdout;
        let names = list.lines().filter_map(|line| line.split_once("Device #")?.1.split_once(": "));
        names.map(|(_, name)| name.to_owned()).collect::<Vec<_>>()
    };
    let bare = devices(&real(RealDriver::Pocl7).mode(Mode::Absent));
    assert_eq!(bare.len(), 2, "{bare:?}");
    for (mode, name) in INSTALLED.into_iter().zip(bare.iter().cycle()) {
        let bed = real(RealDriver::Pocl7).mode(mode).config(format!("only = 'name=\"{name}\"'"));
        assert_eq!(devices(&bed), [name.as_str()], "{mode:?}");
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn glibc_2_17_has_every_symbol_of_the_library_and_the_stub() {
    let path = std::env::join_paths([old_glibc(), dependency("pocl-7/lib")]).unwrap();
    for file in [library(), env!("CLSTEER_STUB").into()] {
        // This is what `ldd -r` runs.
        let mut linker = Command::new(old_glibc().join("ld-2.17.so"));
        linker.arg("--library-path").arg(&path).arg(file);
        linker.envs(["LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"].map(|name| (name, "1")));
        let report = linker.run().expect(0).quiet().says(&["sysroot/lib64/libc.so.6"]).stdout;
        assert!(!report.contains("not found") && !report.contains("undefined"), "{report}");
    }
}
