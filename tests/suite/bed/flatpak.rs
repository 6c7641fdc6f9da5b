//! A desktop with the host's real Flatpak, in a throwaway root.
//!
//! Its runtime has Debian 13's C library and freedesktop's extension point. Its apps borrow the loader
//! and AMD's runtime from the Debian root, and run over the simulator. Outside them is the fake driver.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::{Bed, Machine, Output, Run, built, dependency, write};
use crate::stage::stage_for_runtime;

pub const DARKTABLE: &str = "org.darktable.Darktable";
pub const EXTENSION: &str = "var/lib/flatpak/extension/org.freedesktop.Platform.GL.host/x86_64/1.4";
const LIBRARIES: &str = "lib/x86_64-linux-gnu";

const RUNTIME: &str = "\
[Runtime]
name=org.example.Platform

[Extension org.freedesktop.Platform.GL]
directory=lib/x86_64-linux-gnu/GL
versions=1;1.4
subdirectories=true
no-autodownload=true
add-ld-path=lib
merge-dirs=vulkan/icd.d;OpenCL/vendors;vulkan/implicit_layer.d
enable-if=active-gl-driver
";

pub struct Desktop(Bed);

impl Desktop {
    /// darktable is installed for all users.
    pub fn new(machine: &str) -> Self {
        let machine = Machine::named(machine);
        let desktop = Self(machine.bed().unset("CLSTEER_CONFIG"));
        for (nth, driver) in desktop.0.drivers.iter().enumerate() {
            write(&desktop.path(&format!("etc/OpenCL/vendors/driver{nth}.icd")), driver);
        }
        write(&desktop.path("etc/passwd"), "root:x:0:0::/root:/bin/sh\n");
        write(&desktop.path("etc/group"), "root:x:0:\n");
        fs::copy("/etc/ld.so.cache", desktop.path("etc/ld.so.cache")).unwrap();
        fs::create_dir(desktop.path("local")).unwrap();

        let staged = stage_for_runtime(&machine.0, &debian(), &desktop.path("kernel"));
        let mesa = "var/lib/flatpak/extension/org.freedesktop.Platform.GL.default/x86_64/1";
        let driver = format!("{}\n", staged.libraries[0].display());
        write(&desktop.path(mesa).join("OpenCL/vendors/amd.icd"), driver);
        desktop.lay_out_runtime();
        desktop.shell("flatpak build-export --runtime repository runtime 1").expect(0);
        desktop.install_app("--system", DARKTABLE);
        desktop
    }

    fn lay_out_runtime(&self) {
        let (from, to) = (debian().join("usr"), self.path("runtime/usr"));
        write(&self.path("runtime/metadata"), RUNTIME);
        fs::create_dir(self.path("runtime/files")).unwrap();
        for directory in ["bin", "lib64", "etc/OpenCL", &format!("{LIBRARIES}/GL")] {
            fs::create_dir_all(to.join(directory)).unwrap();
        }
        let libc = format!("{LIBRARIES}/libc.so.6");
        for (original, copy) in [
            ("sbin/ldconfig", "bin/ldconfig"),
            (&format!("{LIBRARIES}/ld-linux-x86-64.so.2"), "lib64/ld-linux-x86-64.so.2"),
            (&libc, &libc),
        ] {
            fs::copy(from.join(original), to.join(copy)).unwrap();
        }
        // freedesktop's loaders are built to read these directories.
        let vendors = format!("/usr/{LIBRARIES}/GL/OpenCL/vendors");
        std::os::unix::fs::symlink(vendors, to.join("etc/OpenCL/vendors")).unwrap();
        let of_vulkan = format!("/usr/{LIBRARIES}/GL/vulkan");
        std::os::unix::fs::symlink(of_vulkan, to.join("etc/vulkan")).unwrap();
    }

    /// Its command is the probe. `installation` is `--system` or `--user`.
    pub fn install_app(&self, installation: &str, id: &str) {
        let (kernel, output, root) = (self.path("kernel"), built(""), debian());
        let [kernel, output, root] = [&kernel, &output, &root].map(|path| path.display());
        let metadata = format!(
            "[Application]\nname={id}\nruntime=org.example.Platform/x86_64/1\n\
             command={output}/examples/probe\n\
             [Context]\nfilesystems={kernel};{output}:ro;{root}:ro;\n\
             [Environment]\nLD_LIBRARY_PATH={root}/usr/{LIBRARIES}\nLD_PRELOAD={}\n\
             KFD_SIM_ROOT={kernel}\nCLSTEER_SYSFS=\n",
            super::runtime::SIMULATOR.display()
        );
        write(&self.path(id).join("metadata"), metadata);
        self.shell(&format!(
            "mkdir {id}/files {id}/export && flatpak build-export repository {id} && \
             flatpak remote-add {installation} --if-not-exists --no-gpg-verify here repository && \
             flatpak install {installation} --noninteractive here {id}"
        ))
        .expect(0);
    }

    /// The bed's `etc` and `var` are the desktop's, and its `home` is the user's.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path(relative)
    }

    /// Runs as the root of its own namespaces, with `clsteer` on the `PATH`.
    pub fn shell(&self, script: &str) -> Output {
        // Flatpak cannot mount a `/proc` under bwrap's, which has parts covered.
        let mut command = self.0.bare_command("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "--pid",
            "--kill-child",
            "--mount-proc",
            "bwrap",
        ]);
        command.args([
            "--bind", "/proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--tmpfs", "/run",
        ]);
        for path in ["/usr".into(), "/sys".into(), built(""), debian()] {
            mount(&mut command, "--ro-bind", &path, &path);
        }
        for name in ["bin", "lib", "lib64"] {
            command.args(["--symlink", &format!("usr/{name}"), name]);
        }
        for (name, place) in [("etc", "/etc"), ("var", "/var"), ("local", "/usr/local")] {
            mount(&mut command, "--bind", &self.path(name), place.as_ref());
        }
        mount(&mut command, "--bind", &self.path(""), &self.path(""));
        command.env("PATH", format!("{}:/usr/bin", built("").display()));
        command.args(["sh", "-ec", script]).run()
    }

    /// The probe's result in an app.
    #[track_caller]
    pub fn see(&self, id: &str, step: &str) -> Value {
        self.shell(&format!("flatpak run {id} libOpenCL.so.1 {step}")).expect(0).json()
    }
}

fn mount(bwrap: &mut Command, flag: &str, from: &Path, to: &Path) {
    bwrap.arg(flag).arg(from).arg(to);
}

fn debian() -> PathBuf {
    dependency("rocm-trixie").canonicalize().unwrap()
}
