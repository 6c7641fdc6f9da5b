//! Steps in which a fork meets another thread that is inside clsteer.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::api::{Api, call};
use crate::host::view;
use crate::routes::reachable;
use crate::threads;

/// Whether a forked child gets through `action`.
fn child_survives(action: impl FnOnce()) -> bool {
    let mut status = 0;
    // SAFETY: the child acts and exits, and the parent only waits. The alarm ends a deadlock.
    unsafe {
        if libc::fork() == 0 {
            libc::alarm(20);
            action();
            libc::_exit(0);
        }
        libc::wait(&mut status);
    }
    status == 0
}

/// Forks with a handler that is older than clsteer's, and so runs after it. The handler waits for
/// a thread's OpenCL calls, as one does that takes a mutex of the host's.
pub fn with_waiting_handler(loader: &str) -> Value {
    static API: OnceLock<Api> = OnceLock::new();
    extern "C" fn wait_for_calls() {
        let api = API.get().unwrap();
        let calls = || (api.extension(None, "clFakeAMD"), api.context(&[], 4), reachable(api));
        drop(std::thread::scope(|scope| scope.spawn(calls).join().unwrap()));
    }
    // SAFETY: the handler takes nothing and stays loaded. The alarm ends a deadlock.
    unsafe {
        libc::alarm(20);
        libc::pthread_atfork(Some(wait_for_calls), None, None);
    }
    view(API.get_or_init(|| Api::open(loader)));
    json!(child_survives(|| ()))
}

/// Forks again and again while another thread changes the environment, and so mostly holds the C
/// library's lock on it. Each child makes the first call, and prints its view. Gives whether all
/// got through.
pub fn during_setenv(api: &Api) -> Value {
    let child_prints = |_| child_survives(|| println!("{}", json!(view(api))));
    json!(threads::while_the_environment_changes(|| (0..20).all(child_prints)))
}

/// Forks while another thread is stuck in a message, as nobody reads standard error. The child
/// prints its view.
pub fn during_a_message(api: &Api) -> Value {
    let redirect = |to: &dyn AsRawFd| {
        // SAFETY: only this process's standard error changes.
        unsafe { libc::dup2(to.as_raw_fd(), 2) };
    };
    let nowhere = std::fs::File::create("/dev/null").unwrap();
    let (reader, writer) = std::os::unix::net::UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while std::io::Write::write(&mut &writer, &[0; 512]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    redirect(&writer);
    std::thread::scope(|scope| {
        scope.spawn(|| view(api));
        while !another_thread_is_writing() {
            std::thread::yield_now();
        }
        let survives = child_survives(|| {
            redirect(&nowhere);
            println!("{}", json!(view(api)));
        });
        redirect(&nowhere);
        drop(reader);
        json!(survives)
    })
}

fn another_thread_is_writing() -> bool {
    let writing_to_2 = format!("{} 0x2 ", libc::SYS_write);
    std::fs::read_dir("/proc/self/task").unwrap().any(|task| {
        let call = std::fs::read_to_string(task.unwrap().path().join("syscall"));
        call.is_ok_and(|call| call.starts_with(&writing_to_2))
    })
}

/// Forks again and again while another thread makes clsteer look through the loaded libraries.
/// Gives whether every child can do that too. `clsteer` is our library in the place of a loader.
pub fn during_a_walk_of_the_libraries(clsteer: &Api) -> Value {
    extern "C" fn stop(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        1
    }
    let ask = || call!(clsteer, "clIcdGetPlatformIDsKHR", 0, 0, &mut 0_u32 as *mut u32);
    let walk = || {
        // SAFETY: `stop` reads none of its arguments.
        unsafe { libc::dl_iterate_phdr(Some(stop), null_mut()) };
    };
    ask();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                ask();
            }
        });
        let all_survive = (0..2000).all(|_| child_survives(walk));
        is_done.store(true, Ordering::Relaxed);
        json!(all_survive)
    })
}
