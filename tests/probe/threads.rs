//! Steps in which a second thread, or a fork, gets in the way of the first call.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::api::Api;
use crate::host::view;

/// Runs `action` while another thread is held inside the fake driver, in its first call. Gives
/// that thread's view.
fn while_the_driver_starts(api: &Api, action: impl FnOnce()) -> Value {
    // SAFETY: alarm has no preconditions. It turns a deadlock into a failure.
    unsafe { libc::alarm(30) };
    std::thread::scope(|scope| {
        let first_caller = scope.spawn(|| view(api));
        while !std::path::Path::new("driver-is-starting").exists() {
            std::thread::yield_now();
        }
        action();
        std::fs::write("host-is-done", "").unwrap();
        json!(first_caller.join().unwrap())
    })
}

/// The child prints its view first.
pub fn fork_during_start(api: &Api) -> Value {
    // SAFETY: the child makes its calls and exits, and the parent only waits.
    while_the_driver_starts(api, || unsafe {
        if libc::fork() == 0 {
            libc::alarm(30);
            println!("{}", json!(view(api)));
            libc::_exit(0);
        }
        libc::wait(std::ptr::null_mut());
    })
}

pub fn look_up_during_start(api: &Api) -> Value {
    while_the_driver_starts(api, || assert_ne!(api.extension(None, "clFakeAMD"), 0))
}

pub fn load_during_start(api: &Api, plug_in: &str) -> Value {
    // SAFETY: the plug-in is the test's own.
    while_the_driver_starts(api, || drop(unsafe { libloading::Library::new(plug_in) }.unwrap()))
}

/// Runs `action` while another thread sets and unsets a variable.
pub fn while_the_environment_changes<T>(action: impl FnOnce() -> T) -> T {
    let (has_begun, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                // SAFETY: these are C strings. That other threads survive the change is the test.
                unsafe {
                    libc::setenv(c"CHURN".as_ptr(), c"1".as_ptr(), 1);
                    libc::unsetenv(c"CHURN".as_ptr());
                }
                has_begun.store(true, Ordering::Relaxed);
            }
        });
        while !has_begun.load(Ordering::Relaxed) {
            std::thread::yield_now();
        }
        let result = action();
        is_done.store(true, Ordering::Relaxed);
        result
    })
}

/// The view, from a first call on a stack of this many KiB.
pub fn on_small_stack(api: &Api, kib: usize) -> Value {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(kib * 1024);
        json!(thread.spawn_scoped(scope, || view(api)).unwrap().join().unwrap())
    })
}

/// Ends the main thread. Another then prints the view, and ends the process.
pub fn outlive_main(loader: String) -> ! {
    std::thread::spawn(move || {
        while std::fs::read_link("/proc/self/exe").is_ok() {
            std::thread::yield_now();
        }
        println!("{}", json!(view(&Api::open(&loader))));
        std::process::exit(0)
    });
    // SAFETY: this ends only the calling thread, and the other borrows nothing of it.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!()
}
