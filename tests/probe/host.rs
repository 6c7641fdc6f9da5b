//! Steps that do what awkward host programs do.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, OnceLock};

use serde_json::{Value, json};

use crate::api::Api;

fn view(api: &Api) -> Vec<String> {
    api.labels(&api.all_devices())
}

/// Runs the remaining steps in a child, and exits as it does.
pub fn fork() {
    let mut status = 0;
    // SAFETY: the parent only waits and exits.
    unsafe {
        if libc::fork() == 0 {
            libc::alarm(60);
            return;
        }
        libc::wait(&mut status);
        libc::_exit(i32::from(status != 0));
    }
}

/// Prints the devices once more, when the process is already exiting.
pub fn at_exit(loader: &str) {
    static API: OnceLock<Api> = OnceLock::new();
    extern "C" fn print() {
        println!("{}", json!(view(API.get().unwrap())));
    }
    API.get_or_init(|| Api::open(loader));
    // SAFETY: the function takes nothing and stays loaded.
    unsafe { libc::atexit(print) };
}

/// 64 threads make the first call at once, through these loaders in turn, while four more read
/// the environment. Gives every distinct view.
pub fn race(apis: &[Api]) -> Value {
    let (start, done) = (Barrier::new(64), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    // SAFETY: the names are C strings; that the result stays valid is the test.
                    unsafe {
                        assert!(libc::getenv(c"NOT_SET_ANYWHERE".as_ptr()).is_null());
                        assert!(!CStr::from_ptr(libc::getenv(c"PATH".as_ptr())).is_empty());
                    }
                    std::thread::yield_now();
                }
            });
        }
        let racer = |api| {
            let start = &start;
            scope.spawn(move || {
                start.wait();
                view(api)
            })
        };
        let racers: Vec<_> = apis.iter().cycle().take(64).map(racer).collect();
        let views: Vec<_> = racers.into_iter().map(|racer| racer.join()).collect();
        done.store(true, Ordering::Relaxed);
        json!(views.into_iter().map(Result::unwrap).collect::<BTreeSet<_>>())
    })
}

/// Opens and closes the loader again and again. Gives every distinct view.
pub fn reload(loader: &str, times: usize) -> Value {
    json!((0..times).map(|_| view(&Api::open(loader))).collect::<BTreeSet<_>>())
}

pub fn environment() -> Value {
    std::env::vars().map(|(name, value)| format!("{name}={value}")).collect()
}

/// Leaves standard error closed, or a pipe that nobody reads with `SIGPIPE` fatal as in C.
pub fn break_stderr(how: &str) {
    let mut ends = [0; 2];
    // SAFETY: these calls only change this process's descriptors and signal handling.
    unsafe {
        libc::close(2);
        if how == "pipe" {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::pipe(ends.as_mut_ptr());
            libc::close(ends[0]);
            libc::dup2(ends[1], 2);
        }
    }
}

/// A figure from `/proc/self/status`, such as `VmRSS` or `Threads`.
pub fn own_status(field: &str) -> Value {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    json!(line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap())
}

/// The rights of the page that holds a platform's table.
pub fn table_rights(platform: usize) -> Value {
    // SAFETY: a platform starts with the address of its table.
    let table = unsafe { *(platform as *const usize) };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let rights = maps.lines().find_map(|line| {
        let mut fields = line.split([' ', '-']);
        let mut address = || usize::from_str_radix(fields.next().unwrap(), 16).unwrap();
        (address()..address()).contains(&table).then(|| line.split(' ').nth(1).unwrap().to_owned())
    });
    json!(rights)
}
