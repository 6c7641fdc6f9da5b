//! Runs programs in a Debian root that `scripts/rocm-root` built, over the simulated kernel.

use std::ffi::OsString;
use std::path::PathBuf;

pub struct Sandbox {
    pub root: PathBuf,
    /// The staged machine. Apart from a private `/tmp`, only this can be written.
    pub directory: PathBuf,
    pub simulator: PathBuf,
    /// The host's files and directories that programs see, at their usual paths.
    pub shared: Vec<PathBuf>,
    /// A directory whose `etc` and `usr/local` replace the root's, and can be written.
    pub own_system: Option<PathBuf>,
    /// More of the host's paths, each with the place where it can be read and written.
    pub mounts: Vec<(PathBuf, PathBuf)>,
    /// Programs may set up the sandbox's own network, and its host is called `localhost`.
    pub has_daemons: bool,
    /// The process in whose user namespace programs run, as root. Without it there is one user.
    pub users_of: Option<u32>,
    /// The id that programs have in there, whoever runs the tests. It owns every file.
    pub user: u32,
}

pub const SYSTEM_DIRECTORIES: [&str; 2] = ["etc", "usr/local"];

impl Sandbox {
    /// The words to put before a program.
    pub fn command_line(&self) -> Vec<OsString> {
        let mut line = Vec::new();
        let mut add = |words: &[&dyn AsRef<std::ffi::OsStr>]| {
            line.extend(words.iter().map(|word| word.as_ref().to_owned()));
        };
        let user = self.user.to_string();
        match self.users_of {
            Some(id) => add(&[&"nsenter", &"--user", &"--target", &id.to_string(), &"bwrap"]),
            None => add(&[&"bwrap", &"--unshare-user", &"--uid", &user, &"--gid", &user]),
        }
        add(&[&"--unshare-pid", &"--unshare-net", &"--die-with-parent"]);
        add(&[&"--dev", &"/dev", &"--proc", &"/proc", &"--tmpfs", &"/tmp"]);
        // The runtime reads the processor's caches from the host's sysfs.
        add(&[&"--ro-bind", &"/sys/devices/system", &"/sys/devices/system"]);
        for name in ["usr", "etc"] {
            add(&[&"--ro-bind", &self.root.join(name), &format!("/{name}")]);
        }
        for name in ["bin", "sbin", "lib", "lib64"] {
            add(&[&"--symlink", &format!("usr/{name}"), &format!("/{name}")]);
        }
        if let Some(own) = &self.own_system {
            for name in SYSTEM_DIRECTORIES {
                add(&[&"--bind", &own.join(name), &format!("/{name}")]);
            }
        }
        for (on_host, inside) in &self.mounts {
            add(&[&"--bind", on_host, inside]);
        }
        if self.has_daemons {
            add(&[&"--unshare-uts", &"--hostname", &"localhost", &"--cap-add", &"ALL"]);
        } else if self.root.join("usr/bin/sbatch").exists() {
            // With no cluster, the machine is not to pass for one that can submit jobs.
            add(&[&"--ro-bind", &"/dev/null", &"/usr/bin/sbatch"]);
        }
        for path in self.shared.iter().chain([&self.simulator]) {
            // Those that bwrap makes by itself only root may enter.
            add(&[&"--dir", &path.with_file_name("")]);
            add(&[&"--ro-bind", path, path]);
        }
        add(&[&"--bind", &self.directory, &self.directory, &"--chdir", &self.directory]);
        // These are set by bwrap, so that bwrap itself does not run over the simulator.
        add(&[&"--setenv", &"LD_PRELOAD", &self.simulator]);
        add(&[&"--setenv", &"KFD_SIM_ROOT", &self.directory, &"--"]);
        line
    }
}
