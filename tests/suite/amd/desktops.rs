//! Desktops with any GPUs, whose user has start-up files, logs in and calls sudo.

use std::fs;

use toml::{Table, Value};

use crate::bed::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chip {
    pub id: &'static str,
    pub isa: &'static str,
    version: i64,
    pub is_integrated: bool,
}

const fn chip(id: &'static str, isa: &'static str, version: i64, is_integrated: bool) -> Chip {
    Chip { id, isa, version, is_integrated }
}

impl Chip {
    /// The override that names its own ISA.
    pub fn as_override(self) -> String {
        format!("{}.{}.{}", self.version / 10000, self.version / 100 % 100, self.version % 100)
    }
}

pub const RX_7900: Chip = chip("1002:744c", "gfx1100", 110000, false);
pub const RX_7800: Chip = chip("1002:747e", "gfx1101", 110001, false);
pub const RX_6700: Chip = chip("1002:73df", "gfx1031", 100301, false);
pub const RX_580: Chip = chip("1002:67df", "gfx803", 80003, false);
pub const MI210: Chip = chip("1002:740f", "gfx90a", 90010, false);
pub const RAPHAEL: Chip = chip("1002:164e", "gfx1036", 100306, true);
pub const RADEON_780M: Chip = chip("1002:15bf", "gfx1103", 110003, true);
pub const RENOIR: Chip = chip("1002:1636", "gfx90c", 90012, true);
/// The kernel gives it no ISA, and every runtime aborts on that.
pub const UNKNOWN_IGPU: Chip = chip("1002:7fff", "none", 0, true);

/// The buses of a machine's GPUs, in the kernel's order.
pub const BUSES: [&str; 3] = ["15", "03", "0a"];

/// It keeps only what the simulator needs, and its own process has the caller's variables.
const SUDO: &str = r#"#!/bin/sh
env -i PATH="$PATH" LD_PRELOAD="$LD_PRELOAD" KFD_SIM_ROOT="$KFD_SIM_ROOT" HOME=/tmp SUDO_USER=user "$@"
exit
"#;

pub fn machine_of(chips: &[Chip]) -> Machine {
    let (mut kfd, mut pci) = (vec![Value::from(toml::toml! { node = 0 })], Vec::new());
    for ((node, chip), bus) in (1_i64..).zip(chips).zip(BUSES) {
        let Chip { id, version, is_integrated, .. } = *chip;
        let (address, render_minor) = (format!("0000:{bus}:00.0"), 127 + node);
        let units = if is_integrated { 2 } else { 40 };
        let mut own: Table = toml::toml! {
            node = node
            address = (address.clone())
            id = id
            gfx_target_version = version
            compute_units = units
            render_minor = render_minor
        };
        own.extend((!is_integrated).then(|| ("unique_id".into(), bus.repeat(8).into())));
        kfd.push(own.into());
        pci.push(Value::from(toml::toml! {
            address = address
            id = id
            vram = 8589934592_i64
            integrated = is_integrated
        }));
    }
    Machine::default().set("kfd", kfd).set("pci", pci)
}

/// clsteer is not installed. The site's profile runs before a login's export, and `~/.bashrc` after.
pub fn desktop_of(chips: &[Chip], runtime: Runtime, site: &str, bashrc: &str) -> Bed {
    let bed = machine_of(chips).on(runtime).with_own_system();
    write(&bed.path("system/etc/profile.d/site.sh"), site);
    write(&bed.path("home/.bashrc"), bashrc);
    let passwd = bed.path("system/etc/passwd");
    let account = format!("user:x:1000:1000::{}:/bin/sh\n", bed.path("home").display());
    write(&passwd, fs::read_to_string(&passwd).unwrap() + &account);

    let probe =
        format!("#!/bin/sh\nexec '{}' libOpenCL.so.1 \"$@\"", built("examples/probe").display());
    for (name, script) in [("sudo", SUDO), ("probe", &probe)] {
        let path = bed.path("system/usr/local/sbin").join(name);
        write(&path, script);
        set_mode(&path, 0o755);
    }
    std::os::unix::fs::symlink(built("clsteer"), bed.path("system/usr/local/sbin/clsteer"))
        .unwrap();
    bed.env("PATH", "/usr/local/sbin:/usr/bin:/bin")
}

/// The file names of Debian's rocBLAS 6.4.4, which has code for gfx1030 and none for gfx1031.
pub const ROCBLAS_FILES: &str = include_str!("../../rocblas/debian-6.4.4.txt");

impl Bed {
    /// Puts empty files of those names where a rocBLAS in this directory of the bed has its code.
    pub fn add_rocblas(&self, directory: &str) {
        let library = self.path(directory).join("rocblas/library");
        ROCBLAS_FILES.lines().for_each(|name| write(&library.join(name), ""));
    }

    /// In a shell that has read the user's files, and has none of a login's exports.
    #[track_caller]
    pub fn in_old_session(&self, script: &str) -> Output {
        let script = format!(". /etc/profile.d/site.sh; . ~/.bashrc\n{script}");
        self.command("bash").args(["-c", &script]).run()
    }

    #[track_caller]
    pub fn after_login(&self, script: &str) -> Output {
        self.command("bash").args(["-lc", &format!(". ~/.bashrc\n{script}")]).run()
    }
}
