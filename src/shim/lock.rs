//! The lock around the library's state, made to fit a host that forks and cancels threads.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::ReentrantMutex;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

pub struct Lock<T> {
    /// Reentrant, so that a driver which calls back into us is noticed and does not deadlock.
    state: ReentrantMutex<RefCell<T>>,
    /// The process in which it was last taken.
    process: AtomicU32,
}

impl<T> Lock<T> {
    pub const fn new(state: T) -> Self {
        Self { state: ReentrantMutex::new(RefCell::new(state)), process: AtomicU32::new(0) }
    }

    /// Runs `action` under the lock, or gives `None` if this thread is already doing that.
    ///
    /// # Panics
    /// If the holder is a thread that a fork left behind. An error beats waiting for ever.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _uncancellable = NoCancellation::new();
        let process = std::process::id();
        let is_held_by_other = self.state.is_locked() && !self.state.is_owned_by_current_thread();
        assert!(
            !is_held_by_other || self.process.load(Ordering::SeqCst) == process,
            "this process was forked while another thread was starting OpenCL"
        );
        self.process.store(process, Ordering::SeqCst);
        let held = self.state.lock();
        Some(action(&mut *held.try_borrow_mut().ok()?))
    }
}

/// Cancellation unwinds the stack, and meeting our panic guard would make it abort the process.
struct NoCancellation {
    before: c_int,
}

impl NoCancellation {
    fn new() -> Self {
        let mut before = 0;
        // SAFETY: only this thread's state changes.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
        Self { before }
    }
}

impl Drop for NoCancellation {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { pthread_setcancelstate(self.before, &mut 0) };
    }
}
