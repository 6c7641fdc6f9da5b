//! Renews a login's environment variables in the users' running systemd, which can outlast many
//! logins.
//!
//! A manager has two sets of variables: those of the generators, and over them those that a session
//! has imported. `unset-environment` removes only from the second, and `daemon-reload` never removes
//! from the first. `daemon-reexec` builds the first anew, so it is our generator that reads the
//! user's rules, and never root.

use std::ffi::OsStr;
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::config::load;
use crate::gpu::{Detail, Gpu, Hardware};
use crate::policy::env_journal;
use crate::sys::process::boot_id;
use crate::sys::{Env, EnvDiff, fs};

use crate::cli::install::layout::GENERATOR;
use crate::cli::probe::child;
use crate::cli::sys::fs::{in_memory, is_there};
use crate::cli::sys::{output, process, users};

/// How long a manager may delay an edit.
const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Renews the managers that an edited config file concerns: all for the system's file, and the
/// user's own for theirs. The edit stands even if one does not answer, so that is only a warning.
pub fn renew(edited: &Path, env: &Env) {
    let runtime_directories = if !Path::new(GENERATOR).exists() {
        Vec::new()
    } else if edited.starts_with(Path::new(load::SYSTEM_FILE).with_file_name("")) {
        fs::sorted_entries(Path::new("/run/user"))
    } else if load::user_file(env).is_some_and(|own| own == edited) {
        Vec::from_iter(env.absolute_path("XDG_RUNTIME_DIR").map(Path::to_owned))
    } else {
        Vec::new()
    };
    thread::scope(|scope| {
        for manager in runtime_directories.into_iter().filter_map(UserManager::running_in) {
            scope.spawn(move || {
                if let Err(error) = manager.renew() {
                    let user = users::user_name(manager.user).unwrap_or(manager.user.to_string());
                    output::warn(format!(
                        "the systemd of {user} may keep the old environment variables until it \
                         restarts: {error}"
                    ));
                }
            });
        }
    });
}

/// One user's systemd.
struct UserManager {
    runtime_directory: PathBuf,
    user: u32,
    deadline: Instant,
}

impl UserManager {
    /// The manager of a runtime directory. `None` if none runs, or if only root could reach it.
    fn running_in(runtime_directory: PathBuf) -> Option<Self> {
        let (user, deadline) = (runtime_directory.metadata().ok()?.uid(), Instant::now() + TIMEOUT);
        let is_in_reach = [0, user].contains(&users::own_id());
        let is_running = is_there(&runtime_directory.join("systemd/private"));
        (is_in_reach && is_running).then_some(Self { runtime_directory, user, deadline })
    }

    fn renew(&self) -> io::Result<()> {
        let before = self.environment()?;
        // Variables that the user has imported from `clsteer env` or from a job stay.
        if env_journal::has_more_than_a_login(&before, boot_id().as_deref()) {
            return Ok(());
        }
        let ours = undo(&before);
        if !ours.is_empty() {
            self.systemctl("unset-environment", ours.iter().map(|(name, _)| name))?;
        }
        self.systemctl("daemon-reexec", [""; 0])?;

        // An import may have held the only copy of a value that the user had set before ours.
        let after = self.environment_once_restarted()?;
        let own = after.with(&undo(&after));
        let lost = ours.iter().filter(|&(name, value)| own.raw(name) != value);
        for (name, value) in lost.filter_map(|(name, value)| Some((name, value?))) {
            self.systemctl("set-environment", [format!("{name}={}", value.to_string_lossy())])?;
        }
        Ok(())
    }

    fn environment(&self) -> io::Result<Env> {
        Ok(parse_environment(&self.systemctl("show-environment", [""; 0])?))
    }

    /// Waits for the new manager's socket, as `daemon-reexec` returns once the old one is closed.
    fn environment_once_restarted(&self) -> io::Result<Env> {
        loop {
            match self.environment() {
                Err(_) if Instant::now() < self.deadline => thread::sleep(POLL_INTERVAL),
                other => return other,
            }
        }
    }

    /// Runs `systemctl --user` as the manager's user, and returns its output.
    fn systemctl(
        &self,
        verb: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> io::Result<String> {
        let mut printed = in_memory()?;
        let mut command = Command::new("systemctl");
        command.args(["--user", verb, "--"]).args(arguments).current_dir("/");
        command.env_clear().env("XDG_RUNTIME_DIR", &self.runtime_directory);
        command.stdin(Stdio::null()).stdout(printed.try_clone()?).stderr(Stdio::null());
        if users::own_id() != self.user {
            child::run_as(&mut command, users::Account::for_user(self.user));
        }
        let mut child = command.spawn()?;
        let time_left = self.deadline.saturating_duration_since(Instant::now());
        let Some(status) = process::wait_at_most(&mut child, time_left)? else {
            child.kill().and_then(|()| child.wait())?;
            return Err(io::Error::other("it does not answer"));
        };
        if !status.success() {
            return Err(io::Error::other(format!("`systemctl --user {verb}` failed")));
        }
        let mut bytes = Vec::new();
        printed.rewind()?;
        printed.take(16 << 20).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// The changes that undo what we exported. A `CLSTEER_SYSFS` in `env` is ignored, as that may be
/// another user's environment.
fn undo(env: &Env) -> EnvDiff {
    let gpus = || Gpu::all(&Hardware::read(Env::default().sysfs(), Detail::Quick));
    env_journal::undo(env, boot_id().as_deref(), gpus)
}

/// Parses `systemctl show-environment`, which writes a value with special characters as `$'…'`. Its
/// JSON would need systemd 250. No value of ours has a control character, so those stay undecoded.
fn parse_environment(lines: &str) -> Env {
    let mut env = Env::default();
    for (name, value) in lines.lines().filter_map(|line| line.split_once('=')) {
        match value.strip_prefix("$'").and_then(|quoted| quoted.strip_suffix('\'')) {
            Some(quoted) => env.set(name, quoted.replace("\\'", "'").replace("\\\\", "\\")),
            None => env.set(name, value),
        }
    }
    env
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_values_are_read_as_they_were_set() {
        let read =
            parse_environment("A=0,1\nB=\nC=$'{\"to\":\"a\\\\\"b\"}'\nD=$'it\\'s \\\\\\''\n");
        let values = ["A", "B", "C", "D"].map(|name| read.get(name).unwrap());
        assert_eq!(values, ["0,1", "", r#"{"to":"a\"b"}"#, r"it's \'"]);
    }
}
