//! Synchronisation that survives a host which forks, cancels threads and loads plug-ins: the
//! library's one lock ([`Locked`]), a value that is read with no lock ([`Latest`]), and a guard
//! against re-entry and cancellation ([`unless_reentered`]).
//!
//! The lock is held only for moments. Under it we call no driver, write no message, and open or
//! look up nothing with the dynamic linker: another thread may hold the linker's lock for that, in
//! a constructor that waits for ours.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;

static MUTEX: RawMutex = RawMutex::INIT;

/// A value that only the holder of the lock can reach.
pub struct Locked<T>(UnsafeCell<T>);

// SAFETY: `with` hands the value to one thread at a time.
unsafe impl<T: Send> Sync for Locked<T> {}

impl<T> Locked<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// Runs `action` under the lock. All values share that one lock, so `action` must not lock
    /// another.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        lock();
        let _guard = LockGuard;
        // SAFETY: this thread holds the lock, which is not reentrant.
        action(unsafe { &mut *self.0.get() })
    }
}

struct LockGuard;

impl Drop for LockGuard {
    fn drop(&mut self) {
        // SAFETY: a `LockGuard` exists only after `lock`.
        unsafe { unlock() }
    }
}

/// Takes the lock by polling. A thread that waited in the mutex's queue could be handed the lock in
/// a forked child, where that thread no longer exists.
extern "C" fn lock() {
    while !MUTEX.try_lock() {
        let pause = libc::timespec { tv_sec: 0, tv_nsec: 20_000 };
        // The C library's own sleep is a point at which the thread could be cancelled.
        // SAFETY: the kernel only reads `pause`.
        unsafe {
            libc::syscall(libc::SYS_nanosleep, &pause, std::ptr::null_mut::<libc::timespec>())
        };
    }
}

/// # Safety
/// This thread holds the lock.
unsafe extern "C" fn unlock() {
    // SAFETY: this thread holds the lock.
    unsafe { MUTEX.unlock() }
}

/// Makes `fork` wait for the lock, so that a child never finds a half-made change. Only the
/// constructor calls this.
pub(crate) fn hold_across_forks() {
    // SAFETY: the forking thread locks first, and then unlocks in each of the two processes.
    unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
}

/// A replaceable reference that is read with no lock. Earlier values are never freed, as another
/// thread may still be using one.
pub struct Latest<T: 'static> {
    value: AtomicPtr<T>,
    shares: PhantomData<&'static T>,
}

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Latest<T> {
    pub const fn new() -> Self {
        Self { value: AtomicPtr::new(null_mut()), shares: PhantomData }
    }

    pub fn set(&self, value: &'static T) {
        self.value.store(std::ptr::from_ref(value).cast_mut(), Ordering::Release);
    }

    pub fn clear(&self) {
        self.value.store(null_mut(), Ordering::Release);
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is NULL, or the `&'static` that `set` stored.
        unsafe { self.value.load(Ordering::Acquire).as_ref() }
    }
}

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

thread_local! {
    static IS_WORKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs slow `work`, such as calling drivers, reading files and logging, or gives `None` if this
/// thread is already inside such work. That happens when a driver which we are querying calls its
/// own dispatch table or a loader, and it then needs its own answers.
///
/// The thread cannot be cancelled meanwhile. Cancellation unwinds the stack, and would abort the
/// process when it met our panic guard.
pub fn unless_reentered<T>(work: impl FnOnce() -> T) -> Option<T> {
    if IS_WORKING.replace(true) {
        return None;
    }
    let _guard = ReentryGuard { cancel_state: set_cancel_state(PTHREAD_CANCEL_DISABLE) };
    Some(work())
}

struct ReentryGuard {
    /// The thread's state from before the work.
    cancel_state: c_int,
}

impl Drop for ReentryGuard {
    fn drop(&mut self) {
        IS_WORKING.set(false);
        set_cancel_state(self.cancel_state);
    }
}

/// Sets this thread's cancelability, and returns the previous state.
fn set_cancel_state(state: c_int) -> c_int {
    let mut before = 0;
    // SAFETY: only this thread's state changes, and `before` is writable.
    unsafe { pthread_setcancelstate(state, &mut before) };
    before
}

/// Runs `work` with cancellation disabled, even if this thread is inside [`unless_reentered`].
pub fn protected<T>(work: impl Fn() -> T) -> T {
    unless_reentered(&work).unwrap_or_else(&work)
}
