//! A dispatch table. None states its length, so we only ever touch single slots.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::Handle;
use super::sys::{self, CL_ICD2_TAG_KHR, cl_icd_dispatch};

/// The place of a function of type `F` in every table.
#[derive(Clone, Copy)]
pub struct Slot<F> {
    pub index: usize,
    pub name: &'static CStr,
    function: PhantomData<F>,
}

/// The [`Slot`] of a field of `cl_icd_dispatch`.
macro_rules! slot {
    ($name:ident) => {
        const {
            $crate::cl::Slot::new(
                std::mem::offset_of!($crate::cl::sys::cl_icd_dispatch, $name),
                concat!(stringify!($name), "\0"),
                |table| table.$name,
            )
        }
    };
}
pub(crate) use slot;

impl<F> Slot<F> {
    /// Only for [`slot!`]. `_field` ties `F` to the bindings.
    pub const fn new(
        offset: usize,
        name: &'static str,
        _field: fn(&cl_icd_dispatch) -> Option<F>,
    ) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a name ends in NUL")
        };
        Self { index: offset / size_of::<usize>(), name, function: PhantomData }
    }

    /// The slot's index and a function for it, checked for type and ready to be written.
    pub fn holding(self, function: F) -> (usize, *mut c_void) {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: `F` is a function pointer.
        (self.index, unsafe { std::mem::transmute_copy(&function) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Table(NonNull<*mut c_void>);

// SAFETY: tables are shared by all threads by design.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    /// # Safety
    /// `table` is NULL, or a dispatch table that outlives the result.
    pub unsafe fn at(table: *const cl_icd_dispatch) -> Option<Self> {
        NonNull::new(table.cast_mut().cast()).map(Self)
    }

    /// # Safety
    /// `object` is NULL, or a driver's object that outlives the result.
    pub unsafe fn of(object: Handle) -> Option<Self> {
        // SAFETY: every object starts with a pointer to its table.
        unsafe { Self::at(*object.0.cast::<*const cl_icd_dispatch>().as_ref()?) }
    }

    /// A table of our own that is never freed, with these functions and otherwise NULL.
    pub fn leak(length: usize, functions: impl IntoIterator<Item = (usize, *mut c_void)>) -> Self {
        let slots = vec![std::ptr::null_mut(); length].leak();
        for (index, function) in functions {
            slots[index] = function;
        }
        Self(NonNull::from(slots).cast())
    }

    pub fn as_ptr(self) -> *const cl_icd_dispatch {
        self.0.as_ptr().cast()
    }

    pub fn slot_address(self, index: usize) -> *mut *mut c_void {
        self.0.as_ptr().wrapping_add(index)
    }

    /// # Safety
    /// The table is long enough. Every table has OpenCL 1.0's slots.
    pub unsafe fn raw(self, index: usize) -> *mut c_void {
        // SAFETY: the caller's promise. A relaxed load is sound on read-only memory too.
        unsafe { AtomicPtr::from_ptr(self.slot_address(index)) }.load(Ordering::Relaxed)
    }

    /// # Safety
    /// As [`Self::raw`], and the slot does not hold the ICD 2.0 tag.
    pub unsafe fn get<F: Copy>(self, slot: Slot<F>) -> Option<F> {
        // SAFETY: the caller's promise, and a slot holds NULL or its own kind of function.
        unsafe { sys::function(self.raw(slot.index)) }
    }

    /// Whether a loader that knows ICD 2.0 bypasses this table for one of its own.
    pub fn is_tagged(self) -> bool {
        // SAFETY: every table has its first slot.
        unsafe { self.raw(0) }.addr() as u64 == CL_ICD2_TAG_KHR
    }
}
