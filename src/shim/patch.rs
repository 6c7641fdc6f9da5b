//! Writes slots of a driver's table, which may be read-only: all of them, or none.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::cl::Table;
use crate::host::image::Image;

/// Stores each function in the slot of its index, in the order given.
///
/// # Safety
/// The table has these slots, and each function is of its slot's type and never unloaded.
pub unsafe fn write_slots(table: Table, slots: &[(usize, *mut c_void)]) -> io::Result<()> {
    let mut opened = Vec::new();
    for &(index, _) in slots {
        let address = table.slot_address(index);
        // SAFETY: the slot exists.
        if let Err(error) = unsafe { try_write(address.cast()) } {
            let page = OpenedPage::around(address.addr())?;
            // Any other error means that the test was refused, and the page may hold live data.
            if error.raw_os_error() == Some(libc::EFAULT) {
                opened.push(page)
            } else {
                std::mem::forget(page)
            }
        }
    }
    for &(index, function) in slots {
        // SAFETY: the slot exists and is writable now. The store is atomic, as other threads
        // may be calling through the table.
        unsafe { AtomicPtr::from_ptr(table.slot_address(index)) }
            .store(function, Ordering::Release);
    }
    Ok(())
}

/// Has the kernel OR zero into the word. That changes nothing, needs no `/proc`, and gives an
/// error where a store of ours would fault.
///
/// # Safety
/// `word` is aligned.
unsafe fn try_write(word: *mut u32) -> io::Result<()> {
    let nobody_waits = 0_u32;
    let or_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks both addresses, and no thread waits on either.
    let result = unsafe {
        libc::syscall(
            libc::SYS_futex,
            &raw const nobody_waits,
            operation,
            0_usize,
            0_usize,
            word,
            or_zero,
        )
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A read-only page that is writable until this is dropped.
struct OpenedPage {
    start: *mut c_void,
    size: usize,
    protection: c_int,
}

impl OpenedPage {
    fn around(address: usize) -> io::Result<Self> {
        // SAFETY: sysconf has no preconditions.
        let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let has_code =
            Image::containing(address).is_some_and(|image| image.is_executable_at(address));
        let protection = libc::PROT_READ | if has_code { libc::PROT_EXEC } else { 0 };
        let start = (address - address % size) as *mut c_void;
        // SAFETY: this only adds a right.
        if unsafe { libc::mprotect(start, size, protection | libc::PROT_WRITE) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start, size, protection })
    }
}

impl Drop for OpenedPage {
    fn drop(&mut self) {
        // SAFETY: this gives the page the rights that it had.
        unsafe { libc::mprotect(self.start, self.size, self.protection) };
    }
}
