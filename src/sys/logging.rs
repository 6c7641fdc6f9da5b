//! Sends our log to the host's standard error, whatever state that is in.
//!
//! Nothing here takes a lock, as a forked child would inherit it from a thread that was writing.

use std::io::{self, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use once_cell::race::OnceBox;

use super::env::Env;
use super::text::{printable, quoted};

/// The filter of `CLSTEER_LOG`. `env_logger` only chooses the records, as its own writer takes a
/// mutex.
static FILTER: OnceBox<env_logger::Logger> = OnceBox::new();

/// Starts logging warnings and panics. The library has its own copies of `log` and std, so a Rust
/// host's logger and panic hook are not disturbed.
pub fn init() {
    start_log();
    std::panic::set_hook(Box::new(|panic| {
        write_line(&format!("internal error; the call fails: {panic}"));
    }));
}

/// Starts the command's log if `CLSTEER_LOG` asks for one. The command words its own warnings.
pub fn init_for_command(env: &Env) {
    if env.text("CLSTEER_LOG").is_some() {
        start_log();
        set_filter(env);
    }
}

fn start_log() {
    // It fails only if it was started before.
    let _ = log::set_logger(&StderrLogger);
    log::set_max_level(LevelFilter::Warn);
}

/// Applies `CLSTEER_LOG`, unless that has been done already.
pub fn set_filter(env: &Env) {
    let mut builder = env_logger::Builder::new();
    builder.filter_level(LevelFilter::Warn);
    // env_logger would print its complaint about a filter itself, with no care for SIGPIPE.
    let filter = env.text("CLSTEER_LOG").unwrap_or_default();
    let is_valid = env_filter::Builder::new().try_parse(&filter).is_ok();
    if is_valid {
        builder.parse_filters(&filter);
    }
    log::set_max_level(FILTER.get_or_init(|| Box::new(builder.build())).filter());
    if !is_valid {
        log::warn!("CLSTEER_LOG: {} is not a filter; try `info`", quoted(&filter));
    }
}

struct StderrLogger;

impl Log for StderrLogger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        FILTER.get().is_none_or(|filter| filter.enabled(metadata))
    }

    fn log(&self, record: &Record) {
        if FILTER.get().is_none_or(|filter| filter.matches(record)) {
            let label = if record.level() <= Level::Warn { "warning: " } else { "" };
            write_line(&format!("{label}{}", printable(&record.args().to_string())));
        }
    }

    fn flush(&self) {}
}

/// Writes one line to standard error. A failed write is dropped, and raises no `SIGPIPE`.
fn write_line(text: &str) {
    // SAFETY: zeroes are an empty set of signals.
    let [mut pipe, mut before, mut pending] = unsafe { std::mem::zeroed::<[libc::sigset_t; 3]>() };
    // SAFETY: the sets are ours, and only this thread's mask changes, until the write ends.
    let host_has_one_pending = unsafe {
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        libc::sigpending(&mut pending);
        libc::sigismember(&pending, libc::SIGPIPE) == 1
    };
    let result = RawStderr.write_all(format!("clsteer: {text}\n").as_bytes());
    let has_raised_one = result.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    let now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: as above. The signal that is taken can only be the one that our write raised.
    unsafe {
        if has_raised_one && !host_has_one_pending {
            libc::sigtimedwait(&pipe, std::ptr::null_mut(), &now);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}

/// Standard error, without the lock that std has around it.
struct RawStderr;

impl Write for RawStderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(nix::unistd::write(io::stderr(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
